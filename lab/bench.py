"""Time the tuned step beside the plain one or the peers', and count what it would cost an A100."""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common, cost, host, peers, race, timing
from lab.shared.stepper import Stepper
from speedy_cifar import load_data, settings
from speedy_cifar.command import Parser
from speedy_cifar.data.sets import Data
from speedy_cifar.messages import escaped, say, show
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.device import choose_device, prepare
from speedy_cifar.runs.records import append_result
from speedy_cifar.runs.series import check_writable
from speedy_cifar.scripts import script_for

Paths = dict[tuple[str, str], tuple[Hyp, Any]]  # by recipe and name: its settings and its script


def print_counts(paths: Paths) -> None:
    rows = [["recipe", "path", "steps", "GFLOP", "operations", "launches", "GB moved", "live GiB"]]
    for name, (h, script) in paths.items():
        c = cost.count(script, h)
        step = c["flops"] / 1e9, c["operations"], c["launches"]
        memory = f"{c['bytes'] / c['steps'] / 1e9:.2f}", f"{c['peak'] / 2**30:.2f}"
        rows.append([*name, str(c["steps"]), *(f"{n / c['steps']:.0f}" for n in step), *memory])
    print("Counted for an fp16 step on CIFAR-10, on a GPU", common.as_text(rows), sep="\n")


def print_times(runs: dict[tuple[str, str], Any], rounds: int) -> None:
    totals = timing.time_steps(runs, rounds)
    rows = [["recipe", "path", "ms a step", "s a run", "speed-up (range)"]]
    for name, run in runs.items():
        first = next(times for (recipe, _), times in totals.items() if recipe == name[0])
        spread = timing.ratio(first, totals[name])
        seconds = statistics.median(totals[name])
        rows.append([*name, f"{1e3 * seconds / run.steps:.1f}", f"{seconds:.2f}", spread])
    print(f"Measured: medians of {rounds} interleaved rounds, against each recipe's first row")
    print(common.as_text(rows))


def print_whole_runs(args: argparse.Namespace, data: Data, device: Any, changes: Hyp) -> None:
    how: Any = changes | {"device": str(device), "precision": args.precision}
    racers: dict[str, Any] = {
        recipe + " --compile" * on: functools.partial(
            timing.whole_run, data, recipe, compile=on, **how
        )
        for recipe in args.recipes
        for on in sorted({False, args.compile})
    }
    as_cifar10 = data.train_images.shape == (50_000, 3, 32, 32) and len(data.classes) == 10
    if device.type == "cuda" and as_cifar10:
        try:
            racers["airbench94"] = peers.airbench_runner(data, device)
        except ImportError:
            say("To time airbench too: pip install airbench")
    seeds = range(args.seed, args.seed + args.runs)
    laps = [{name: run(seed) for name, run in racers.items()} for seed in seeds]
    rows = [["whole runs", "mean s (training and TTA)", "accuracies"]]
    for name in racers:
        runs = [lap[name] for lap in laps]
        mean = statistics.mean(map(timing.seconds, runs))
        rows.append([name, f"{mean:.3f}", timing.accuracies(runs)])
    print("", common.as_text(rows), sep="\n")


def race_peers(args: argparse.Namespace, changes: Hyp) -> None:
    device, precision = choose_device(args.device, args.precision)
    check_writable("--out", path := args.out / "peers.jsonl")
    data = load_data(args.data, args.image_size, labels=args.labels)
    line = race.race(data, device, precision, args.recipes, changes, args.rounds, args.compile)
    print(race.as_text(line))
    append_result(path, line)
    show(f"Saved in {path}")


def print_host_times(args: argparse.Namespace) -> None:
    ours = Path(__file__).resolve().parents[1]
    checkouts = [args.against.resolve(), ours] if args.against else [ours]
    times = host.time_checkouts(checkouts, args.recipes, args.rounds)
    rows = [["recipe", "checkout", "ms a step", "speed-up (range)"]]
    for recipe, checkout in itertools.product(args.recipes, checkouts):
        seconds = times[checkout, recipe]
        spread = timing.ratio(times[checkouts[0], recipe], seconds)
        rows.append([recipe, checkout.name, f"{1e3 * statistics.median(seconds):.2f}", spread])
    print(f"The host's time, with a GPU's work mocked out: medians of {args.rounds} rounds")
    print(common.as_text(rows))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    common.add_run_options(parser)
    add = parser.add_argument
    add("--recipes", nargs="+", choices=RECIPES, help="speedy and fast, and with --peers 95 too")
    add("--rounds", type=common.at_least(0), help="of timing: 5, or with --peers 3; 0 only counts")
    add("--runs", type=common.at_least(0), help="whole runs of each; by default 5 on CUDA, else 0")
    traces = "also give the time by operation, and write traces"
    add("--profile", type=Path, nargs="?", const=Path("runs/profile"), metavar="DIR", help=traces)
    other = "only compare with another version of a script; with --host, another checkout"
    add("--against", type=Path, metavar="PATH", help=other)
    add("--host", action="store_true", help="only time the Python of a step on a GPU")
    add("--peers", action="store_true", help="only compare with airbench and the record")
    add("--out", type=Path, metavar="DIR", help="for the figures of --peers (runs/bench)")
    args = parser.parse_args(argv)
    if args.peers and (args.against or args.profile or args.runs or args.rounds == 0):
        parser.error("--peers does not go with --against, --profile, --runs or --rounds 0")
    if args.host and (args.peers or args.set or args.compile or args.profile or args.rounds == 0):
        parser.error("--host does not go with --peers, --set, --compile, --profile or --rounds 0")
    if args.out and not args.peers:
        parser.error("--out needs --peers")
    args.out = args.out or Path("runs/bench")
    usual = race.RECIPES if args.peers else timing.USUAL_RECIPES
    named = dict(map(common.split_pair, args.set)).get("recipe")
    if named or (args.against and not args.recipes and not args.host):
        args.recipes = [script_for(named, args.against)[0]]
    args.recipes = args.recipes or usual
    if args.rounds is None:
        args.rounds = race.ROUNDS if args.peers else 5
    return args


def bench(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.host:
        return print_host_times(args)
    changes = common.shared_settings(args.set, args.recipes)
    if args.peers:
        return race_peers(args, changes)
    device, precision = choose_device(args.device, args.precision)
    other: Any = ("plain", peers.STOCK_EAGER, None)
    if args.against:
        other = (args.against.name, {}, args.against)
    paths: Paths = {
        (recipe, name): (
            settings(recipe, script, **changes | switches),
            script_for(recipe, script)[1],
        )
        for recipe in args.recipes
        for name, switches, script in (other, ("tuned", {}, None))
    }
    print_counts(paths)
    if not args.rounds:
        return
    data = load_data(args.data, args.image_size, labels=args.labels)
    print(f"\n{escaped(data.name)} | {prepare(device)} | {precision} | torch {torch.__version__}")
    if args.compile:
        paths |= {(recipe, "compiled"): paths[recipe, "tuned"] for recipe in args.recipes}
    on_device, runs = timing.on_device(data, device), {}
    for name, (h, script) in paths.items():
        runs[name] = Stepper(script, on_device, h, precision, name[1] == "compiled")
        if name[1] == "compiled":
            show(f"Compiling {name[0]} took {runs[name].loop.tuning.compile_seconds:.1f} s.")
    print_times(runs, args.rounds)
    for (recipe, path), run in runs.items():
        if args.profile and path != other[0]:
            args.profile.mkdir(parents=True, exist_ok=True)
            timing.profile(run, args.profile / f"{recipe}-{path}.json")
    args.runs = 5 * (device.type == "cuda") if args.runs is None else args.runs
    if args.runs and not args.against:
        print_whole_runs(args, data, device, changes)


if __name__ == "__main__":
    common.run_command(bench)
