"""Answers that allow for noise: compare, ablate, exchange and search. See docs/lab.md."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common
from speedy_cifar import BadInput, Diverged
from speedy_cifar.command import Parser
from speedy_cifar.messages import escaped
from speedy_cifar.recipes.numbers import TARGETS
from speedy_cifar.runs.records import digest
from speedy_cifar.runs.train import describe
from speedy_cifar.scripts import Hyp

with common.lab_extra():
    from lab.shared import stats, tables
    from lab.shared.runner import Runner, outcome
    from lab.shared.search import parse_space, search
    from lab.shared.store import database_errors

TRICKS: dict[str, Hyp] = {  # how each is switched off; the first key tells whether it is on
    "whitening": {"whiten": False},
    "both-signs": {"both_signs": False},
    "dirac": {"dirac": False},
    "silu": {"activation": "gelu"},
    "residual": {"residual": False},
    "p-norm": {"pnorm": False},
    "translate": {"translate": 0},
    "mirror": {"mirror": False},
    "alternate-mirror": {"alternate_mirror": False},
    "cutmix": {"cutmix": 0},
    "brightness": {"brightness": 0.0},
    "contrast": {"contrast": 0.0},
    "resizing": {"start_scale": 1.0},
    "smaller-batches": {"sample_share": 1.0},
    "hard-examples": {"hard_examples": False},
    "smoothing": {"label_smoothing": 0.0},
    "warm-up": {"warmup": 0.0},
    "muon": {"muon": False, "unit_head": False},
    "ema": {"ema_epochs": 0.0},
    "tta": {"tta": 1},
}


def by_seed(a: dict[str, Any], b: dict[str, Any], arms: int = 1) -> dict[str, Any]:
    if a["diverged"] or b["diverged"]:
        return {"verdict": f"not compared: {a['diverged'] + b['diverged']} runs diverged"}
    return stats.paired(a["accuracies"], b["accuracies"], arms)


def measure(runner: Runner, args: argparse.Namespace, arms: list[Hyp]) -> list[Any]:
    runs = runner.many("Runs", arms, range(args.seed, args.seed + args.runs))
    return [{"settings": s, **outcome(records)} for s, records in zip(arms, runs, strict=True)]


def parse_side(words: list[str], shared: Any = None) -> Hyp:
    """KEY=VALUE pairs, and at most one FILE.py: an edited copy, whose keys they then are."""
    files = [word for word in words if word.endswith(".py")]
    if len(files) > 1:
        raise BadInput(f"one setting has one script; to compare it, give --arm {files[1]}")
    if not files:
        return common.parse_settings(words, shared)
    path = files[0].removeprefix("script=")
    words = [word for word in words if word != files[0]]
    return {"script": path} | common.parse_settings(words, path)


def arms_of(args: argparse.Namespace) -> list[list[str]]:
    return [args.a, *[args.b] * bool(args.b), *args.arm]


def compare(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    first, *others = arms = [parse_side(arm, runner.arm({})[0]) for arm in arms_of(args)]
    runner.refuse_idle(arms)
    for side in arms:
        runner.refuse_lost_edits(side)
        if runner.scored_images(side) != runner.scored_images(first):
            way_out = "give validation to both, with --set"
            if runner.arm(side)[2] != runner.arm(first)[2]:
                way_out = "a script reads the set otherwise, so change only what a run does with it"
            raise BadInput(f"the two sides would be scored on different images; {way_out}")
    for a, b in itertools.combinations(arms, 2):
        if runner.key(a, 0) == runner.key(b, 0):
            problem = (
                f"the arms '{describe(a)}' and '{describe(b)}' have the same code and settings"
            )
            raise BadInput(f"{problem}; change one, or leave it out")
    sides = measure(runner, args, arms)
    pairs = [by_seed(sides[0], side, len(others)) for side in sides[1:]]
    return {"sides": sides, "paired": pairs, **pairs[0]}


def ablate(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    h = runner.hyp({})
    runner.refuse_idle([{}])
    switches = {name: next(iter(off.items())) for name, off in TRICKS.items()}
    on = [name for name, (key, off) in switches.items() if h.get(key, off) != off]
    if idle := [name for name in args.tricks or () if name not in on]:
        raise BadInput(f"{idle[0]} is not a trick in use; choose from {', '.join(on)}")
    names = args.tricks or on
    # The learning rate and the head that go with Muon would wreck SGD, so speedy's come back.
    for_sgd = {key: runner.arm({})[0].hyp[key] for key in ("lr", "loss_scale", "logit_scale")}
    arms = [TRICKS[name] | (for_sgd if name == "muon" else {}) for name in names]
    base, *rest = measure(runner, args, [{}, *arms])
    pairs = [by_seed(off, base) for off in rest]
    rows = [{"trick": n, **off, **pair} for n, off, pair in zip(names, rest, pairs, strict=True)]
    return {"base": base, "tricks": rows, "paired": pairs}


def exchange(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    if len(set(args.epochs)) < 3:
        raise BadInput("--epochs needs three different values or more, to fit a curve")
    runner.refuse_idle([{}])
    points = measure(runner, args, [{"epochs": epochs} for epochs in sorted(set(args.epochs))])
    if lost := [point["settings"] for point in points if point["diverged"]]:
        raise Diverged(f"runs with {describe(lost[0])} diverged; --set a lower rate")
    epochs = [point["settings"]["epochs"] for point in points for _ in point["accuracies"]]
    scores = [score for point in points for score in point["accuracies"]]
    goal = {"target": args.target, "pass_rate": args.pass_rate}
    return {"points": points, **goal, **stats.exchange_rate(epochs, scores, **goal)}


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be between 0 and 1")
    return float(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    runs, trials = (common.at_least(least, common.MOST_RUNS) for least in (2, 1))

    def command(function: Any, text: str) -> Any:
        sub = commands.add_parser(function.__name__, help=text, description=text)
        common.add_run_options(sub, scripts=True)
        sub.set_defaults(function=function, a=[], b=[], arm=[], space=[])
        sub.add_argument("--runs", type=runs, default=5, help="seeds a setting")
        common.add_study_options(sub)
        return sub.add_argument

    add = command(compare, "Are the other settings better than the first?")
    side = "KEY=VALUE|FILE.py"  # the file is an edited copy of main.py
    add("--a", **common.ADDS_UP, metavar=side, help="the first; by default, as --set")
    add("--b", **common.ADDS_UP, metavar=side, help="the second")
    add("--arm", nargs="+", action="append", metavar=side, help="one more; give it for each")
    add = command(ablate, "What is each trick worth?")
    add("--tricks", nargs="+", metavar="NAME", help="by default, all that are on")
    add = command(exchange, "What does an epoch buy?")
    add("--epochs", nargs="+", type=float, required=True)
    add("--target", type=share, default=TARGETS["speedy"], help="the accuracy wanted")
    add("--pass-rate", type=share, default=0.95, help="the share of runs that should reach it")
    add = command(search, "Which values are best?")
    ranges = "LOW:HIGH[:log] or A,B,C"
    add("--space", **common.ADDS_UP, required=True, metavar="KEY=RANGE", help=ranges)
    add("--trials", type=trials, default=50)
    add("--sampler", choices=["tpe", "genetic"], default="tpe")
    add("--population", type=common.at_least(2), default=10, help="of the genetic sampler")
    trade = "trade accuracy against FLOPs, or seconds: measured on CUDA, else an A100's, estimated"
    add("--front", nargs="?", const=True, default=False, choices=["seconds"], help=trade)
    add("--finalists", type=common.at_least(1), default=3)
    args = parser.parse_args(argv)
    if args.command == "compare" and not (args.b or args.arm):
        parser.error("compare needs --b")
    return args


def save(runner: Runner, args: argparse.Namespace, answer: dict[str, Any]) -> Path:
    name = [runner.key({}, args.seed), args.a, args.b, args.space]
    name += [getattr(args, key, None) for key in ("tricks", "sampler", "front", "target")]
    name += args.arm
    if "seconds_label" in answer:
        name.append(answer["seconds_label"])
    rest = [getattr(args, key, None) for key in ("pass_rate", "population", "finalists")]
    rest.append(sorted(set(getattr(args, "epochs", ()))))
    rest += [runner.key(side["settings"], args.seed) for side in answer.get("sides", ())]
    size = [args.runs, getattr(args, "trials", 0)]
    asked = {"question": digest([name, rest]), "size": size}
    return common.save_answer(args.out, args.command, digest(name)[:8], answer | asked)


def sweep(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    base: Hyp = {"validation": 0.1} | parse_side(args.set)
    shared = base.get("script")
    for arm in arms_of(args):  # a misspelt key stops us before any loading
        parse_side(arm, shared)
    parse_space(args.space, shared)
    with database_errors():
        runner = Runner(args, base)
        runner.refuse_lost_edits(base)
        try:
            answer = args.function(runner, args)
        finally:
            runner.publish()
        ours = {runner.arm({"script": path})[0].source_hash for path in (None, *runner.kept)}
        if any(record.get("source_hash") not in ours for record in runner.store.records()):
            runner.note("This study also has runs of other code. They stay, but do not count.")
    answer |= {"scripts": runner.kept} if runner.kept else {}
    rows, conclusion = tables.TABLES[args.command](answer)
    setting = escaped(
        f"{runner.data.name}, {describe(base)}, {runner.precision}, {args.runs} seeds"
    )
    path = save(runner, args, {"setting": setting, **answer, "notes": runner.notes})
    kept = [f"{script} is kept as {args.out / name}" for script, name in runner.kept.items()]
    print(setting, common.as_text(rows), conclusion, *runner.notes, *kept, sep="\n")
    print(f"Saved as {path}")


if __name__ == "__main__":
    common.run_command(sweep)
