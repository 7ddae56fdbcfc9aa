"""Answers that allow for noise: compare, ablate, exchange and search."""

import argparse
import math
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

from speedy_cifar import BadInput
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import describe
from speedy_cifar.lab import common
from speedy_cifar.lab.arms import parse_arms, winner_named, words_of_arms
from speedy_cifar.messages import escaped, show
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.records import digest

with common.lab_extra():
    from speedy_cifar.lab import stats, tables
    from speedy_cifar.lab.exchange import costs_to_reach
    from speedy_cifar.lab.runner import Runner, outcome
    from speedy_cifar.lab.search import parse_space, search
    from speedy_cifar.lab.store import database_errors

TRICKS: dict[str, Hyp] = {  # how each is switched off; the first key tells whether it is on
    "whitening": {"whiten": False},
    "both-signs": {"both_signs": False},
    "dirac": {"dirac": False},
    "silu": {"activation": "gelu"},
    "residual": {"residual": False},
    "third-conv": {"third_conv": False},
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
    "muon": {"muon": False},
    "ema": {"ema_from": 1.0},
    "tta": {"tta": 1},
}


_AFTER_ANY_SEARCH = 3_000_000  # a search's trials, finalists and winner have the seeds below this


def by_seed(a: dict[str, Any], b: dict[str, Any], arms: int = 1, score: str = "accuracy") -> Any:
    if a["diverged"] or b["diverged"]:
        return {"verdict": f"not compared: {a['diverged'] + b['diverged']} runs diverged"}
    if score == "loss":  # its gap is a fall, so that more is better here too
        return stats.paired(b["losses"], a["losses"], arms, limit=math.inf)
    return stats.paired(a["accuracies"], b["accuracies"], arms)


def measure(runner: Runner, args: argparse.Namespace, arms: list[Hyp]) -> list[Any]:
    runs = runner.many("Runs", arms, range(args.seed, args.seed + args.runs))
    return [{"settings": s, **outcome(records)} for s, records in zip(arms, runs, strict=True)]


def prepare_arms(runner: Runner, args: argparse.Namespace, lengths: Sequence[Hyp] = ({},)) -> None:
    """Name them, and refuse those that cannot be compared. Each will run at these lengths."""
    first, *_ = arms = args.arms
    winners = [winner_named(words) for words in words_of_arms(args)]
    if any(winners):  # they were chosen by their luck on the search's seeds
        args.seed += 2 * args.seed + _AFTER_ANY_SEARCH
    names = args.names or [name and Path(name).stem for name in winners]
    runner.names = {digest(arm): name for arm, name in zip(arms, names, strict=True) if name}
    for arm, length in product(arms, lengths) if arms[1:] else ():
        name = ", ".join([runner.name(arm), *[describe(length)] * bool(length)])
        runner.names[digest(arm | length)] = name
    runner.refuse_idle(arms)
    for arm in arms:
        runner.refuse_lost_edits(arm)
        if runner.scored_images(arm) != runner.scored_images(first):
            way_out = "give validation to both, with --set"
            if runner.arm(arm).data_id != runner.arm(first).data_id:
                way_out = "a script reads the set otherwise, so change only what a run does with it"
            raise BadInput(f"the two sides would be scored on different images; {way_out}")
    pairs = [(a, b, f"'{runner.name(a)}' and '{runner.name(b)}'") for a, b in combinations(arms, 2)]
    for a, b, both in pairs:
        if runner.key(a, 0) == runner.key(b, 0):
            raise BadInput(f"the arms {both} have the same code and settings; change one")
    for a, b, both in pairs:
        if runner.have_same_outcome(a | lengths[0], b | lengths[0]):
            problem = f"the arms {both} train the very same weights, so the change has no effect"
            raise BadInput(f"{problem}; check that the script reads it")


def compare(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    prepare_arms(runner, args)
    sides = measure(runner, args, args.arms)
    for side in sides:
        side["name"] = runner.name(side["settings"])
    results = [by_seed(sides[0], side, len(sides) - 1, args.score) for side in sides[1:]]
    return {"sides": sides, "score": args.score, "paired": results, **results[0]}


def ablate(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    h = runner.hyp({})
    runner.refuse_idle([{}])
    switches = {name: next(iter(off.items())) for name, off in TRICKS.items()}
    on = [name for name, (key, off) in switches.items() if h.get(key, off) != off]
    if idle := [name for name in args.tricks or () if name not in on]:
        raise BadInput(f"{idle[0]} is not a trick in use; choose from {', '.join(on)}")
    names = args.tricks or on
    base, *rest = measure(runner, args, [{}, *(TRICKS[name] for name in names)])
    pairs = [by_seed(off, base) for off in rest]
    for off, pair in zip(rest, pairs, strict=True):
        if runner.have_same_outcome({}, off["settings"]):
            pair |= {"low": 0.0, "high": 0.0, "verdict": "the very same: the trick has no effect"}
    rows = [{"trick": n, **off, **pair} for n, off, pair in zip(names, rest, pairs, strict=True)]
    return {"base": base, "tricks": rows, "paired": pairs}


def exchange(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    if len(set(args.epochs)) < 3:
        raise BadInput("--epochs needs three different values or more, to fit a curve")
    if any(word.startswith("epochs=") for words in words_of_arms(args) for word in words):
        raise BadInput("every arm runs at each of --epochs; leave epochs= out of the arms")
    lengths = sorted(set(args.epochs))
    prepare_arms(runner, args, [{"epochs": epochs} for epochs in lengths])
    return costs_to_reach(runner, args.arms, lengths, target=args.target, pass_rate=args.pass_rate)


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
        sub.set_defaults(function=function, a=[], b=[], arm=[], space=[], names=None)
        sub.add_argument("--runs", type=runs, default=5, help="seeds for each setting (5)")
        every = "epochs between scores, for the learning curves; by default, none"
        sub.add_argument(
            "--eval-every", type=common.at_least(0), default=0, metavar="N", help=every
        )
        if function in (compare, search):
            smoother = "what decides: the accuracy, or the loss at its best temperature"
            sub.add_argument(
                "--score", choices=["accuracy", "loss"], default="accuracy", help=smoother
            )
        common.add_study_options(sub)
        return sub.add_argument

    def with_arms(add: Any) -> Any:
        side = "KEY=VALUE|FILE.py|winner=NAME"  # an edited script, or the winner of a search
        add("--a", **common.ADDS_UP, metavar=side, help="the first; by default, as --set")
        add("--b", **common.ADDS_UP, metavar=side, help="the second")
        add("--arm", nargs="+", action="append", metavar=side, help="one more; give it for each")
        add("--names", nargs="+", metavar="NAME", help="one for each arm, for tables and figures")
        return add

    with_arms(command(compare, "Are the other settings better than the first?"))
    add = command(ablate, "What is each trick worth?")
    add("--tricks", nargs="+", metavar="NAME", help="by default, all that are on")
    add = with_arms(command(exchange, "What does each setting cost to reach an accuracy?"))
    add("--epochs", nargs="+", type=float, required=True, help="three or more, around the target")
    add("--target", type=share, default=RECIPES["speedy"].target, help="the accuracy wanted (0.94)")
    add(
        "--pass-rate",
        type=share,
        default=0.95,
        help="the share of runs that should reach it (0.95)",
    )
    kinds = "seconds, measured on a GPU and otherwise simulated (the default), or flops"
    add("--cost", choices=["seconds", "flops"], default="seconds", help=kinds)
    add = command(search, "Which values are best?")
    ranges = "LOW:HIGH[:log] or A,B,C"
    add("--space", **common.ADDS_UP, required=True, metavar="KEY=RANGE", help=ranges)
    add("--name", help="by which `compare` finds this search's winner")
    add("--trials", type=trials, default=50)
    add("--sampler", choices=["tpe", "genetic"], default="tpe")
    add("--population", type=common.at_least(2), default=10, help="of the genetic sampler")
    trade = "trade accuracy against FLOPs, or seconds: measured on CUDA, else on the simulated A100"
    add("--front", nargs="?", const=True, default=False, choices=["seconds"], help=trade)
    add("--finalists", type=common.at_least(1), default=3)
    args = parser.parse_args(argv)
    if args.command == "compare" and not (args.b or args.arm):
        parser.error("compare needs --b")
    if args.names and not len(args.names) == len({*args.names}) == len(words_of_arms(args)):
        parser.error(f"--names needs {len(words_of_arms(args))} different names, one for each arm")
    return args


def save(runner: Runner, args: argparse.Namespace, answer: dict[str, Any]) -> Path:
    name = [runner.key(args.arms[0], args.seed), args.a, args.b, args.space]
    name += [getattr(args, key, None) for key in ("tricks", "sampler", "front", "target")]
    name += [*args.arm, *filter(None, [getattr(args, "name", None)])]
    name += ["loss"] * (answer.get("score") == "loss")
    name += [answer[key] for key in ("seconds_label", "unit") if key in answer]
    rest = [getattr(args, key, None) for key in ("pass_rate", "population", "finalists")]
    rest.append(sorted(set(getattr(args, "epochs", ()))))
    rest += [runner.key(side["settings"], args.seed) for side in answer.get("sides", ())]
    rest += [runner.key(arm, args.seed) for arm in args.arms[1:]] * ("arms" in answer)
    size = [args.runs, getattr(args, "trials", 0)]
    asked = {"question": digest([name, rest]), "size": size}
    return common.save_answer(args.out, args.command, digest(name)[:8], answer | asked)


def sweep(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    base, args.arms = parse_arms(args)  # a misspelt key stops us before any loading
    parse_space(args.space, base)
    with database_errors():
        runner = Runner(args, base)
        if args.command not in ("compare", "exchange"):
            runner.refuse_lost_edits({})
        try:
            answer = args.function(runner, args)
        finally:
            runner.publish()
        ours = {script.source_hash for script in runner.sets}
        if any(record.get("source_hash") not in ours for record in runner.store.records()):
            runner.note("This study also has runs of other code. They stay, but do not count.")
    answer |= {"scripts": runner.kept} if runner.kept else {}
    answer["run_keys"] = sorted({key for key, _ in runner.used})
    rows, conclusion = tables.TABLES[args.command](answer)
    setting = escaped(
        f"{runner.data.name}, {describe(base)}, {runner.precision}, {args.runs} seeds"
    )
    path = save(runner, args, {"setting": setting, **answer, "notes": runner.notes})
    kept = [f"{script} is kept as {args.out / name}" for script, name in runner.kept.items()]
    show(setting, common.as_text(rows), conclusion, *runner.notes, *kept)
    show(f"Saved as {path}. For figures and tables: speedy-cifar report {args.out}")


if __name__ == "__main__":
    common.run_command(sweep)
