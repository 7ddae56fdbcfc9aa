"""Time a script's steps beside its plain ones, another script's or airbench's."""

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from speedy_cifar import load_data
from speedy_cifar.command import Parser
from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import full_settings
from speedy_cifar.lab import common, peers, race, timing
from speedy_cifar.messages import escaped, say, show
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.device import choose_device, prepare
from speedy_cifar.runs.records import append_result
from speedy_cifar.runs.series import check_writable
from speedy_cifar.scripts import script_for


def print_times(runs: dict[tuple[str, str], Any], rounds: int) -> None:
    totals = timing.time_runs(runs, rounds)
    rows = [["recipe", "path", "ms a step", "s a run", "speed-up (range)"]]
    for name, run in runs.items():
        first = next(times for (recipe, _), times in totals.items() if recipe == name[0])
        spread = timing.ratio(first, totals[name])
        seconds = statistics.median(totals[name])
        rows.append([*name, f"{1e3 * seconds / run.steps:.1f}", f"{seconds:.2f}", spread])
    print(f"Measured: medians of {rounds} interleaved rounds, against each recipe's first row")
    print(common.as_text(rows))


def print_whole_runs(args: argparse.Namespace, data: Data, device: Any) -> None:
    how: Any = args.changes | {"device": str(device), "precision": args.precision}
    racers: dict[str, Any] = {
        recipe + " --compile" * on: functools.partial(
            timing.whole_run, data, recipe, script=script, compile=on, **how
        )
        for recipe, script in args.scripts.items()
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


def race_peers(args: argparse.Namespace) -> None:
    device, precision = choose_device(args.device, args.precision)
    check_writable("--out", path := args.out / "peers.jsonl")
    data = load_data(args.data, args.image_size, labels=args.labels)
    line = race.race(data, device, precision, args.scripts, args.changes, args.rounds, args.compile)
    print(race.as_text(line))
    append_result(path, line)
    show(f"Saved in {path}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    common.add_run_options(parser, scripts=True)
    add = parser.add_argument
    add("--recipes", nargs="+", choices=RECIPES, help="speedy and fast, and with --peers 95 too")
    add("--rounds", type=common.at_least(0), help="of timing: 3, or 0 for only a --profile")
    add("--runs", type=common.at_least(0), help="whole runs of each; by default 5 on CUDA, else 0")
    traces = "also give the time by operation, and write traces"
    add("--profile", type=Path, nargs="?", const=Path("runs/profile"), metavar="DIR", help=traces)
    add("--against", type=Path, metavar="FILE", help="only compare with another script")
    add("--peers", action="store_true", help="only compare with airbench")
    add("--out", type=Path, metavar="DIR", help="for the figures of --peers (runs/bench)")
    args = parser.parse_args(argv)
    if args.peers and (args.against or args.profile or args.runs or args.rounds == 0):
        parser.error("--peers does not go with --against, --profile, --runs or --rounds 0")
    if args.rounds == 0 and not args.profile:
        parser.error("--rounds 0 needs --profile; speedy-cifar estimate counts a run's work")
    if args.out and not args.peers:
        parser.error("--out needs --peers")
    args.out = args.out or Path("runs/bench")
    args.rounds = race.ROUNDS if args.rounds is None else args.rounds
    usual = race.RECIPES if args.peers else timing.USUAL_RECIPES
    usual = [script_for(None, args.against)[0]] if args.against else usual
    args.scripts, args.changes = common.scripts_and_changes(args.set, args.recipes, usual)
    return args


def trainings(args: argparse.Namespace, data: Any, precision: str) -> dict[tuple[str, str], Any]:
    """By recipe and name. Each recipe's first is the one that the others are compared with."""
    runs = {}
    for recipe, script in args.scripts.items():
        ways: dict[str, Any] = {"plain": (script, peers.STOCK_EAGER)}
        if args.against:
            ways = {args.against.name: (script_for(recipe, args.against)[1], {})}
        ways |= {name: (script, {}) for name in ["tuned", *["compiled"] * args.compile]}
        for name, (its_script, switches) in ways.items():
            h = full_settings(recipe, its_script, args.changes | switches)
            h |= {"precision": precision}
            runs[recipe, name] = timing.Training(its_script, data, h, name == "compiled")
    return runs


def bench(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.peers:
        return race_peers(args)
    device, precision = choose_device(args.device, args.precision)
    data = load_data(args.data, args.image_size, labels=args.labels)
    print(f"{escaped(data.name)} | {prepare(device)} | {precision} | torch {torch.__version__}")
    runs = trainings(args, timing.on_device(data, device), precision)
    if args.rounds:
        print_times(runs, args.rounds)
    for (recipe, name), run in runs.items():
        if args.profile and name != "plain":
            args.profile.mkdir(parents=True, exist_ok=True)
            timing.profile(run, args.profile / f"{recipe}-{name}.json")
    args.runs = 5 * (device.type == "cuda") if args.runs is None else args.runs
    if args.runs and args.rounds and not args.against:
        print_whole_runs(args, data, device)


if __name__ == "__main__":
    common.run_command(bench)
