"""Timing and profiling real steps, and reading the times of whole runs."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from speedy_cifar.data.sets import Data
from speedy_cifar.messages import counted
from speedy_cifar.recipes.phases import phases_of
from speedy_cifar.runs.assembly import new_run
from speedy_cifar.runs.device import PRECISIONS, now
from speedy_cifar.runs.train import train
from speedy_cifar.scripts import Hyp, script_of
from speedy_cifar.speed.tuned import Tuned

USUAL_RECIPES = ["speedy", "fast"]  # between them they use every piece


def ready(data: Data, h: Hyp, precision: str, compile: bool = False, script: Any = None) -> Any:
    run = new_run(script_of(script), data, h, PRECISIONS[precision], compile=compile)
    if isinstance(run, Tuned):
        run.warm_up()
    run.start(0)
    return run


def endless(run: Any, steps: list[int]) -> Iterator[Any]:
    """Real steps of one phase, for ever. Each epoch's planning falls on one of them."""
    while True:
        run.step = steps[0]
        yield from itertools.islice(run.epoch(), len(steps))


def time_steps(runs: dict[Any, Any], rounds: int, settle: bool = True) -> dict[Any, list[float]]:
    """For each run and round, the seconds that all its steps would take at that round's pace.

    Every round visits every run, so that a machine that speeds up or slows down favours none.
    With `settle`, an untimed step precedes each timed one: a step that follows one of another size
    can be slower, and in a run few do.
    """
    timers = [(name, run, phase) for name, run in runs.items() for phase in phases_of(run)]
    # The heap grows during an untimed round. Its page faults would count against the larger steps.
    for _, run, phase in counted(timers, "Warming up"):
        next(endless(run, phase))
    totals = {name: [0.0] * rounds for name in runs}
    for turn in counted(range(rounds), "Timing"):
        for name, run, phase in timers[:: -1 if turn % 2 else 1]:
            if settle:
                next(endless(run, phase))
            burst = 20 if run.device.type == "cuda" else 1  # a GPU's queue has to fill
            steps, started = endless(run, phase), now(run.device)
            for _ in range(burst):
                next(steps)
            totals[name][turn] += (now(run.device) - started) / burst * len(phase)
    return totals


def ratio(slower: list[float], faster: list[float]) -> str:
    """Of two runs' seconds, round by round: the median and the range."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def profile(run: Any, path: Path) -> None:
    steps = endless(run, max(phases_of(run), key=len))
    next(steps)
    with torch.profiler.profile() as profiler:
        for _ in range(2):
            next(steps)
        now(run.device)
    order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=40))
    profiler.export_chrome_trace(str(path))
    print(f"Open {path} at https://ui.perfetto.dev")


def whole_run(data: Data, recipe: str, seed: int, **how: Any) -> dict[str, Any]:
    return train(data, recipe, seed=seed, eval_every=0, verbose=False, **how)[1]


def seconds(run: dict[str, Any]) -> float:
    """Of training and TTA, which is how airbench times itself."""
    return run.get("seconds") or run["train_seconds"] + run["eval_seconds"]


def accuracies(runs: list[dict[str, Any]]) -> str:
    return " ".join(f"{run['accuracy']:.2%}" for run in runs)
