"""Timing and profiling real steps, and reading the times of whole runs."""

import statistics
from pathlib import Path
from typing import Any

import torch

from lab.shared.stepper import Stepper
from speedy_cifar.data.sets import Data
from speedy_cifar.messages import counted, show
from speedy_cifar.runs.device import now
from speedy_cifar.runs.scaling import for_script
from speedy_cifar.runs.train import train
from speedy_cifar.scripts import script_for

USUAL_RECIPES = ["speedy", "fast"]  # one for each script
_BATCHES_LOADED = 8  # to time the loading, in each round


def on_device(data: Data, device: torch.device) -> Any:
    """As a script takes it. Both have the same `Data`."""
    return for_script(script_for(None)[1], data, device)[0]


def time_steps(runs: dict[Any, Any], rounds: int, settle: bool = True) -> dict[Any, list[float]]:
    """For each run and round, the seconds that all its steps would take at that round's pace.

    Every round visits every run, so that a machine that speeds up or slows down favours none.
    With `settle`, an untimed step precedes each timed one: a step that follows one of another size
    can be slower, and in a run few do.
    """
    timers = [(name, run, steps) for name, run in runs.items() for steps in run.phases.values()]
    # The heap grows during an untimed round. Its page faults would count against the larger steps.
    for _, run, steps in counted(timers, "Warming up"):
        run.take(steps[0])
    totals = {name: [0.0] * rounds for name in runs}
    for turn in counted(range(rounds), "Timing"):
        for name, run, steps in timers[:: -1 if turn % 2 else 1]:
            if settle:
                run.take(steps[0])
            burst = 20 if run.device.type == "cuda" else 1  # a GPU's queue has to fill
            started = now(run.device)
            for place in range(burst):
                run.take(steps[place % len(steps)])
            totals[name][turn] += (now(run.device) - started) / burst * len(steps)
        for name, run in runs.items():
            started, images = now(run.device), run.load(_BATCHES_LOADED)
            totals[name][turn] += (now(run.device) - started) / images * run.images
    return totals


def ratio(slower: list[float], faster: list[float]) -> str:
    """Of two runs' seconds, round by round: the median and the range."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def profile(run: Stepper, path: Path) -> None:
    """Of the commonest shape of step."""
    step = max(run.phases.values(), key=len)[0]
    run.take(step)
    with torch.profiler.profile() as profiler:
        for _ in range(2):
            run.take(step)
        now(run.device)
    order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=40))
    profiler.export_chrome_trace(str(path))
    show(f"Open {path} at https://ui.perfetto.dev")


def whole_run(data: Data, recipe: str, seed: int, **how: Any) -> dict[str, Any]:
    return train(data, recipe, seed=seed, eval_every=0, verbose=False, **how)[1]


def seconds(run: dict[str, Any]) -> float:
    """Of training and TTA, which is how airbench times itself."""
    return run.get("seconds") or run["train_seconds"] + run["eval_seconds"]


def accuracies(runs: list[dict[str, Any]]) -> str:
    return " ".join(f"{run['accuracy']:.2%}" for run in runs)
