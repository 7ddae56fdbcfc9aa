"""Time the tuned step beside the plain one, and count what a step would cost an A100."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common, cost, peers, whole_runs
from lab.scripts import load

airbench_runner = peers.airbench_runner  # the first release had it here
PLAIN = dict.fromkeys(["channels_last", "trim", "fold", "mask_pool", "graphs", "fused"], False)
USUAL_RECIPES = ["speedy", "fast"]  # they use every piece, and every release of main.py has them
VARIANTS: dict[str, main.Hyp] = {
    "plain": PLAIN,
    "plain-channels-last": PLAIN | {"channels_last": True},
    "tuned": {},
    "compiled": {},
}


def _ready(
    script: ModuleType, data: main.Data, h: main.Hyp, precision: str, compile: bool, seed: int
) -> main.Run:
    net = script.SpeedyResNet(h, data.train_images.shape[1], len(data.classes))
    run = script.Run(net, data, h, main.PRECISIONS[precision])
    run.warm_up(compile)
    run.start(seed)
    return run


def endless(run: main.Run, first: int, length: int) -> Iterator[None]:
    """Real steps of one phase, for ever. Each epoch's planning falls on one of them."""
    while True:
        run.step = first
        yield from itertools.islice(run.epoch(), length)


def time_steps(runs: dict[Any, main.Run], rounds: int) -> dict[Any, list[float]]:
    """For each run and round, the seconds that all its steps would take at that round's pace.

    Every round visits every run, so that a machine that speeds up or slows down favours none.
    """
    timers = []
    for name, run in runs.items():
        for phase, first in cost.first_steps(run).items():
            timers.append((name, run, first, run.phases[phase]))
    totals = {name: [0.0] * rounds for name in runs}
    for turn in main.counted(range(rounds), "Timing"):
        for name, run, first, length in timers[:: -1 if turn % 2 else 1]:
            # Untimed: a step that follows one of another size can be slower, and in a run few do.
            next(endless(run, first, length))
            burst = 20 if run.device.type == "cuda" else 1  # a GPU's queue has to fill
            steps, started = endless(run, first, length), main.now(run.device)
            for _ in range(burst):
                next(steps)
            totals[name][turn] += (main.now(run.device) - started) / burst * length
    return totals


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_times(runs: dict[Any, main.Run], rounds: int) -> None:
    totals = time_steps(runs, rounds)
    rows = [["recipe", "path", "ms a step", "s a run", "speed-up (range)", "live GiB, counted"]]
    for (recipe, variant), run in runs.items():
        ratios = [
            a / b for a, b in zip(next(iter(totals.values())), totals[recipe, variant], strict=True)
        ]
        seconds = statistics.median(totals[recipe, variant])
        h = run.h if run.device.type == "cpu" else cost.on_a_gpu(run.h)
        peak = cost.count(h, run.dtype, kernel=bool(main.KERNEL_PASSED))["peak"]
        times = f"{1e3 * seconds / run.schedule.steps:.1f}", f"{seconds:.2f}"
        memory = "" if run.compiled else f"{peak / 2**30:.2f}"
        rows.append([recipe, variant, *times, _spread(ratios), memory])
    print(f"\nMeasured: medians of {rounds} interleaved rounds, against the first row")
    print(common.as_text(rows))


def print_counts(settings: dict[tuple[str, str], main.Hyp], detail: bool) -> None:
    rows = [["recipe", "path", "steps", "GFLOP", "operations", "GB moved", "live GiB"]]
    rows[0] += ["run PFLOP", "arithmetic bound s", "eager bound s"]
    details = []
    for (recipe, variant), h in settings.items():
        c = cost.count(cost.on_a_gpu(h))
        steps, moved = c["steps"], c["bytes"].total()
        step = f"{c['flops'] / steps / 1e9:.0f}", f"{c['operations'] / steps:.0f}"
        memory = f"{moved / steps / 1e9:.2f}", f"{c['peak'] / 2**30:.2f}"
        bounds = f"{c['flops'] / cost.A100_FLOPS:.2f}", f"{c['seconds']:.2f}"
        work = f"{c['flops'] / 1e15:.3f}"
        rows.append([recipe, variant, str(steps), *step, *memory, work, *bounds])
        shares = ", ".join(f"{name} {n / moved:.0%}" for name, n in c["bytes"].most_common(12))
        details.append(f"Bytes of {recipe}, {variant}: {shares}")
    print("Counted for an fp16 step on CIFAR-10. The A100 times are bounds, not measurements.")
    print(common.as_text(rows))
    if detail:
        print(*details, sep="\n")


def _print_against(args: argparse.Namespace, changes: main.Hyp) -> None:
    """This main.py beside another version of it, at equal switches."""
    scripts = {args.against.name: load(args.against, "--against"), "this one": main}
    with main.blame(f"--against {args.against}"):
        for recipe in args.recipes:
            scripts[args.against.name].settings(recipe, **changes)
    rows = [["recipe", "trim", "script", "GFLOP", "operations", "GB moved"]]
    for recipe, trim, name in itertools.product(args.recipes, ("on", "off"), scripts):
        h = scripts[name].settings(recipe, **changes | {"trim": trim == "on"})
        c = cost.count(h, script=scripts[name])
        step = c["flops"] / 1e9, c["operations"], c["bytes"].total() / 1e9
        flops, operations, moved = (total / c["steps"] for total in step)
        rows.append([recipe, trim, name, f"{flops:.0f}", f"{operations:.0f}", f"{moved:.2f}"])
    print("Counted for an fp16 step on CIFAR-10", common.as_text(rows), sep="\n")
    if not args.rounds:
        return
    device, precision = main.choose_device(args.device, args.precision)
    data, runs = common.load_data(args).to(device), {}
    print(f"\n{data.name} | {main.prepare(device)} | {precision} | torch {torch.__version__}")
    for recipe, (name, script) in itertools.product(args.recipes, scripts.items()):
        h = script.settings(recipe, **changes)
        runs[recipe, name] = _ready(script, data, h, precision, args.compile, args.seed)
    totals = time_steps(runs, args.rounds)
    rows = [["recipe", *(f"ms a step, {name}" for name in scripts), "this one's time (range)"]]
    for recipe in args.recipes:
        theirs, ours = (
            [total / runs[recipe, name].schedule.steps for total in totals[recipe, name]]
            for name in scripts
        )
        medians = (f"{1e3 * statistics.median(times):.1f}" for times in (theirs, ours))
        rows.append([recipe, *medians, _spread([a / b for a, b in zip(ours, theirs, strict=True)])])
    print(f"Measured: medians of {args.rounds} interleaved rounds", common.as_text(rows), sep="\n")


def profile(run: main.Run, path: Path) -> None:
    phase, _ = run.phases.most_common(1)[0]
    steps = endless(run, cost.first_steps(run)[phase], run.phases[phase])
    next(steps)
    with torch.profiler.profile() as profiler:
        for _ in range(2):
            next(steps)
        main.now(run.device)
    order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=40))
    profiler.export_chrome_trace(str(path))
    print(f"Open {path} at https://ui.perfetto.dev")


def print_whole_runs(args: argparse.Namespace, data: main.Data, device: torch.device) -> None:
    changes = common.parse_settings(args.set)
    changes.pop("recipe", None)  # it is in `args.recipes`
    how: Any = changes | {"device": str(device), "precision": args.precision}
    modes = {"": False, " --compile": True} if args.compile else {"": False}
    racers = {
        recipe + flag: whole_runs.ours(data, recipe, compile=on, **how)
        for recipe in args.recipes
        for flag, on in modes.items()
    }
    as_cifar10 = data.train_images.shape == (50_000, 3, 32, 32) and len(data.classes) == 10
    if device.type == "cuda" and as_cifar10:
        try:
            racers["airbench94"] = whole_runs.airbench(data, device)
        except ImportError:
            main.say("To time airbench too: pip install airbench")
    seeds = range(args.seed, args.seed + args.runs)
    laps = [{name: run(seed) for name, run in racers.items()} for seed in seeds]
    rows = [["whole runs", "mean s (training and TTA)", "accuracies"]]
    for name in racers:
        runs = [lap[name] for lap in laps]
        mean = statistics.mean(map(whole_runs.seconds, runs))
        rows.append([name, f"{mean:.3f}", whole_runs.accuracies(runs)])
    print("", common.as_text(rows), sep="\n")


def bench(argv: Sequence[str] | None = None) -> None:
    parser = main.Parser(description=__doc__)
    common.add_run_options(parser)
    add = parser.add_argument
    add("--recipes", nargs="+", choices=main.RECIPES, default=USUAL_RECIPES)
    add("--rounds", type=common.at_least(0), default=5, help="of timing; 0 only counts")
    add("--runs", type=common.at_least(0), help="whole runs of each; by default 5 on CUDA, else 0")
    traces = "also give the time by operation, and write traces"
    add("--profile", type=Path, nargs="?", const=Path("runs/profile"), metavar="DIR", help=traces)
    add("--against", type=Path, metavar="FILE", help="only compare with another version of main.py")
    args = parser.parse_args(argv)
    changes = common.parse_settings(args.set)
    if "recipe" in changes:
        args.recipes = [changes.pop("recipe")]
    if args.against:
        return _print_against(args, changes)
    device, precision = main.choose_device(args.device, args.precision)
    settings = {  # the first recipe shows what the tuning is worth; the others run tuned
        (recipe, variant): main.settings(recipe, **changes | switches)
        for recipe in args.recipes
        for variant, switches in VARIANTS.items()
        if recipe == args.recipes[0] or not switches
    }
    eager = {key: h for key, h in settings.items() if key[1] != "compiled"}
    print_counts(eager, detail=bool(args.profile))
    if not args.rounds:
        return
    loaded, runs = common.load_data(args), {}
    data, name = loaded.to(device), main.prepare(device)
    print(f"\n{data.name} | {name} | {precision} | torch {torch.__version__}")
    for key, h in (settings if args.compile else eager).items():
        runs[key] = run = _ready(main, data, h, precision, key[1] == "compiled", args.seed)
        if run.compiled:
            print(f"Compiling {key[0]} took {run.compile_seconds:.1f} s.")
    print_times(runs, args.rounds)
    for (recipe, variant), run in runs.items():
        if args.profile and not VARIANTS[variant]:
            args.profile.mkdir(parents=True, exist_ok=True)
            profile(run, args.profile / f"{recipe}-{variant}.json")
    args.runs = 5 * (device.type == "cuda") if args.runs is None else args.runs
    if args.runs:
        print_whole_runs(args, loaded, device)


if __name__ == "__main__":
    common.run_command(bench)
