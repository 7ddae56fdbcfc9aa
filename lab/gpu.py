"""All that only a GPU can show, in under ten minutes: the CUDA tests, whole runs and a profile.

It needs no network, and only requirements.txt, Triton and pytest. See docs/gpu.md.
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common, cost, peers, race, timing
from lab.shared.stepper import Stepper
from speedy_cifar import BadInput, load_data, settings
from speedy_cifar.command import Parser
from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.sets import Data
from speedy_cifar.messages import escaped, say
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.device import PRECISIONS, choose_device, prepare
from speedy_cifar.runs.records import append_result, read_results
from speedy_cifar.runs.series import check_writable
from speedy_cifar.scripts import script_for

_TESTS = Path(__file__).resolve().parents[1] / "tests/test_cuda.py"
_MODES: dict[str, Hyp] = {
    "eager": {"graphs": False},
    "graphed": {},  # and fused, as by default
    "unfused": {"fused": False},
}

# Generous guesses, in seconds. A part that needs less leaves the rest to those after it.
_TO_START = 30  # Python, a CUDA context and the data
_TO_BUILD = 30  # the Triton kernels, once
_FOR_A_SHAPE = 15  # cuDNN's search, the start-up check and two captures
_TO_COMPILE_A_SHAPE = 40
_SHAPES_OF_PEERS = 10  # the record has four, and each of airbench's three has two


class _Job(NamedTuple):
    """What a part's process is given."""

    name: str
    args: argparse.Namespace
    data_file: Path
    asked_at: float  # when it would have been typed at a prompt, to load the data and start

    def data(self) -> Data:
        return Data(*torch.load(self.data_file, weights_only=True)).noting(in_order=True)

    def race(self, racer: Callable[[int], dict[str, Any]], runs: int = 0) -> None:
        for seed in range(self.args.seed, self.args.seed + (runs or self.args.runs)):
            figures = racer(seed)
            if seed == self.args.seed:
                figures["prompt_seconds"] = time.time() - self.asked_at
            self.save(figures)

    def save(self, figures: dict[str, Any]) -> None:
        line = {"format": common.FORMAT, "part": self.name} | figures
        append_result(self.args.out / "figures.jsonl", line)


class _Part(NamedTuple):
    name: str
    weight: float  # about the seconds that it may need; an estimate
    work: Callable[[_Job], None]


def _tests(job: _Job) -> None:
    import pytest

    # The whole runs do the job of the tests on the real data, and of those that build most.
    sys.exit(pytest.main([str(_TESTS), "-v", "-m", "not cifar and not slow"]))


def _whole_runs(recipe: str, options: Hyp, job: _Job, runs: int) -> None:
    how: Any = {"device": job.args.device, "precision": job.args.precision}
    how |= common.shared_settings(job.args.set, [recipe]) | options
    job.race(functools.partial(timing.whole_run, job.data(), recipe, **how), runs)


def _alone(recipe: str, job: _Job) -> None:
    """The script's own `speedrun`, with nothing of the package's in it."""
    args, (_, script) = job.args, script_for(recipe)
    device, precision = choose_device(args.device, args.precision)
    name, data = prepare(device), timing.on_device(job.data(), device)
    h = settings(recipe, **common.shared_settings(args.set, [recipe]))

    def racer(seed: int) -> dict[str, Any]:
        with script.set_to(h | {"precision": precision, "eval_every": 0}):
            result = script.speedrun(data, seed)
        figures = dict(seed=seed, accuracy=result.accuracy, eval_seconds=result.eval_seconds)
        figures |= dict(train_seconds=result.history[-1]["train_seconds"])
        return figures | dict(recipe=recipe, device=name, precision=precision)

    job.race(racer)


def _airbench(job: _Job) -> None:
    job.race(peers.airbench_runner(job.data(), choose_device(job.args.device)[0]))


def _peers(recipes: list[str], job: _Job) -> None:
    device, precision = choose_device(job.args.device, job.args.precision)
    line = race.race(
        job.data(), device, precision, recipes, common.shared_settings(job.args.set, recipes)
    )
    print(race.as_text(line))
    job.save(line)


def _profile(job: _Job) -> None:
    """Of the eager step, in which each kernel has its operation's name."""
    args = job.args
    device, precision = choose_device(args.device, args.precision)
    prepare(device)
    for recipe in args.recipes:
        h = settings(recipe, **common.shared_settings(args.set, [recipe]) | _MODES["eager"])
        run = Stepper(script_for(recipe)[1], timing.on_device(job.data(), device), h, precision)
        table = args.out / f"profile-{recipe}.txt"
        with table.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            timing.profile(run, table.with_suffix(".json"))
        print(table.read_text(encoding="utf-8"))


@functools.cache
def _cost_of(recipe: str) -> Any:
    return cost.count(script_for(recipe)[1], settings(recipe))


def _runs_part(name: str, recipe: str, options: Hyp, runs: int, more: float = 0) -> _Part:
    """Its time is that of setting up each shape of step and of evaluation, and of the runs."""
    shapes, seconds = _cost_of(recipe)["shapes"], _cost_of(recipe)["estimate"]
    setting_up = _TO_START + _FOR_A_SHAPE * (shapes + 2)
    setting_up += _TO_COMPILE_A_SHAPE * shapes if options.get("compile") else 0
    work = functools.partial(_whole_runs, recipe, options, runs=runs)
    return _Part(f"{recipe} {name}", setting_up + more + 4 * seconds * runs, work)


def _peers_part(recipes: list[str]) -> _Part:
    shapes = sum(_cost_of(recipe)["shapes"] + 2 for recipe in recipes) + _SHAPES_OF_PEERS
    return _Part("peers", _TO_START + _FOR_A_SHAPE * shapes, functools.partial(_peers, recipes))


def _parts(recipes: list[str], runs: int) -> list[_Part]:
    """One run of each recipe comes first, so that even a few minutes on a card give figures.

    Compiling comes late, where it gets the time that the rest did not need.
    """
    first, *others = race.RECIPES if recipes is timing.USUAL_RECIPES else recipes
    parts = [_runs_part("first", first, {}, runs=1, more=_TO_BUILD)]
    parts += [_runs_part("first", recipe, {}, runs=1) for recipe in others]
    parts += [_Part("tests", 180, _tests), _peers_part([first, *others])]
    for recipe in recipes:
        parts += [_runs_part(mode, recipe, options, runs) for mode, options in _MODES.items()]
        parts += [
            parts[-1]._replace(name=f"{recipe} alone", work=functools.partial(_alone, recipe))
        ]
    if importlib.util.find_spec("airbench"):
        parts += [_Part("airbench94", _TO_START + 15 * runs, _airbench)]
    else:
        say("To time airbench too: pip install airbench")
    parts += [_runs_part("compiled", recipe, {"compile": True}, runs) for recipe in recipes]
    return [*parts, _Part("profile", 90, _profile)]


def _attempt(part: _Part, job: _Job, seconds: float) -> str:
    """In a process of its own, since a CUDA error spoils its process and a hang never ends."""
    process = multiprocessing.get_context("spawn").Process(target=part.work, args=(job,))
    process.start()
    try:
        process.join(seconds)
        return {None: "out of time", 0: "done"}.get(process.exitcode, "failed")
    finally:
        process.kill()
        process.join()


def _load(path: str | None) -> Data:
    try:
        return load_data(path)
    except BadInput as error:
        if path:
            raise
        say(f"Timing on noise of CIFAR-10's size, so accuracies mean nothing: {error}")
    images = torch.randint(256, (60_000, 32, 32, 3), dtype=torch.uint8)
    labels = torch.arange(60_000) % 10
    arrays = images[:50_000], labels[:50_000], images[50_000:], labels[50_000:]
    return make_data(*arrays, name="noise (not CIFAR-10)")


def _get_ready(args: argparse.Namespace, data_file: Path) -> tuple[str, float]:
    """Check the device and save the data. Returns the heading, and the seconds of loading."""
    device, precision = choose_device(args.device, args.precision)
    started = time.time()
    data = _load(args.data)
    loading = time.time() - started
    torch.save(tuple(data), data_file)
    return f"{data.name} | {prepare(device)} | {precision} | torch {torch.__version__}", loading


def _table(lines: list[dict[str, Any]]) -> list[list[str]]:
    rows = [["part", "outcome", "s (training and TTA)", "accuracies", "prompt to result", "notes"]]
    for end in (line for line in lines if "outcome" in line):
        runs = [line for line in lines if line["part"] == end["part"] and "accuracy" in line]
        times = " ".join(f"{timing.seconds(run):.3f}" for run in runs)
        scores = timing.accuracies(runs)
        prompt = " ".join(f"{r['prompt_seconds']:.1f} s" for r in runs if "prompt_seconds" in r)
        notes = " ".join({note: None for run in runs for note in run.get("notes", ())})
        rows.append([end["part"], end["outcome"], times, scores, prompt, notes])
    return rows


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    usual = os.environ.get("CIFAR10_DIR") or None
    add("--data", default=usual, metavar="PATH", help="as for main.py")
    add("--device", default="cuda", help="as for main.py")
    add("--precision", default="auto", choices=["auto", *PRECISIONS])
    add("--recipes", nargs="+", choices=RECIPES, default=timing.USUAL_RECIPES)
    add("--set", **common.ADDS_UP, metavar="KEY=VALUE", help="keys of hyp")
    add("--seed", type=common.at_least(0, common.LAST_SEED), default=0, help="the first seed")
    add("--runs", type=common.at_least(1), default=3, help="whole runs of each")
    add("--only", nargs="+", metavar="WORD", help="only the parts whose names have one of these")
    add("--seconds", type=common.at_least(1), default=550, help="for all the parts together")
    add("--out", type=Path, default=Path("runs/gpu"), metavar="DIR")
    args = parser.parse_args(argv)
    if "recipe" in dict(map(common.split_pair, args.set)):
        parser.error("choose recipes with --recipes")
    return args


def gpu(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    parts = _parts(args.recipes, args.runs)
    parts = [p for p in parts if any(word in p.name for word in args.only or [""])]
    if not parts:
        raise BadInput("--only matches no part; try tests, peers, graphed, compiled or profile")
    check_writable("--out", figures := args.out / "figures.jsonl")
    earlier = len(read_results(figures))
    with tempfile.TemporaryDirectory() as folder:
        data_file = Path(folder, "data.pt")
        # A card in exclusive mode would let no part in if this process had a CUDA context.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            heading, loading = child.submit(_get_ready, args, data_file).result()
        deadline = time.monotonic() + args.seconds
        for i, part in enumerate(parts):
            share = part.weight / sum(later.weight for later in parts[i:])
            left = max(0, deadline - time.monotonic())
            seconds = min(left, max(part.weight, share * left))  # if time is short, the last go
            print(f"== {part.name}, in at most {seconds:.0f} s", flush=True)
            job = _Job(part.name, args, data_file, asked_at=time.time() - loading)
            job.save({"outcome": _attempt(part, job, seconds)})
    lines = read_results(figures)[earlier:]
    print("", escaped(heading), common.as_text(_table(lines)), f"Saved in {figures}", sep="\n")
    if lost := [line["part"] for line in lines if line.get("outcome", "done") != "done"]:
        raise OSError(f"{', '.join(lost)} did not finish; see above, and repeat with --only")


if __name__ == "__main__":
    common.run_command(gpu)
