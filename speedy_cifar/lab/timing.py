"""Timing and profiling a script's own loop, and reading the times of whole runs."""

import contextlib
import copy
import statistics
from pathlib import Path
from typing import Any

import torch

from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import package_settings
from speedy_cifar.messages import counted, show
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.allocator import can_keep_memory, keeping_freed_memory
from speedy_cifar.runs.device import now
from speedy_cifar.runs.scaling import for_script
from speedy_cifar.runs.speed import Speed
from speedy_cifar.runs.train import train
from speedy_cifar.scripts import Script, around, script_for

USUAL_RECIPES = ["speedy", "fast"]  # one for each script
FEW_STEPS = 12  # enough to take each shape of step about as often as a whole run does


def on_device(data: Data, device: torch.device) -> Any:
    """As a script takes it. Both have the same `Data`."""
    return for_script(script_for(None)[1], data, device)[0]


class Training:
    """A script's own `train_steps`, which a smaller set cuts short without changing its shapes."""

    def __init__(
        self, script: Script, data: Any, h: Hyp, compile: bool = False, net: Any = None
    ) -> None:
        """`data` is the script's, `h` has the precision, and `net` replaces the script's net."""
        script.require_trainable()
        switches = package_settings(h, script)
        self.script, self.data, self.speed = script, data, Speed(script, switches, compile)
        self.device = data.train_images.device
        with script.set_to(h) as self.h:
            self.net = script.make_net(data, self.h) if net is None else net
        if not switches["channels_last"]:
            self.net.to(memory_format=torch.contiguous_format)
        self.per_epoch, self.steps = script.schedule(data, self.h)

    def seconds(self, is_short: bool) -> float:
        """What all of the run's steps would take, at the pace of those that it takes now."""
        h, batches = dict(self.h), self.per_epoch
        if is_short:
            batches = min(batches, max(1, round(FEW_STEPS / h["epochs"])))
        if "stem_bias_steps" in h:  # the one time that is not a fraction of the run
            h["stem_bias_steps"] = round(h["stem_bias_steps"] * batches / self.per_epoch)
        few = self.data._replace(train_images=self.data.train_images[: batches * h["batch_size"]])
        net = copy.deepcopy(self.net)
        switched = around(self.script.names, self.speed, "accelerated")
        keeps = self.device.type == "cpu" and can_keep_memory()
        torch.backends.cudnn.benchmark = True  # as in a run
        with self.script.set_to(h), self.script.defining(**switched):
            with keeping_freed_memory() if keeps else contextlib.nullcontext():
                started = now(self.device)
                taken = len(list(self.script.train_steps(net, few, h)))
                return (now(self.device) - started) / taken * self.steps


def time_runs(runs: dict[Any, Any], rounds: int) -> dict[Any, list[float]]:
    """For each run and round, the seconds of all its steps. A CPU takes only a few of them.

    Every round visits every run, so that a machine that speeds up or slows down favours none.
    """
    totals: dict[Any, list[float]] = {name: [] for name in runs}
    for turn in counted(range(1 + rounds), "Timing"):
        for name, run in list(runs.items())[:: -1 if turn % 2 else 1]:
            if run.device.type == "cuda":  # other architectures may have taken its graphs' place
                run.seconds(is_short=not turn)
            totals[name].append(run.seconds(is_short=run.device.type == "cpu"))
    # The first round pays for compiling, and for the page faults of a growing heap.
    return {name: seconds[1:] for name, seconds in totals.items()}


def ratio(slower: list[float], faster: list[float]) -> str:
    """Of two runs' seconds, round by round: the median and the range."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def profile(run: Training, path: Path) -> None:
    run.seconds(is_short=True)
    with torch.profiler.profile() as profiler:
        run.seconds(is_short=True)
    order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=40))
    profiler.export_chrome_trace(str(path))
    show(f"Open {path} at https://ui.perfetto.dev")


def whole_run(data: Data, recipe: str, seed: int, **how: Any) -> dict[str, Any]:
    return train(data, recipe, seed=seed, eval_every=0, verbose=False, **how)[1]


def seconds(run: dict[str, Any]) -> float:
    """Of training and TTA, which is how airbench times itself."""
    return run.get("seconds") or run["train_seconds"] + run["eval_seconds"]


def mean_and_spread(values: list[float], form: str) -> str:
    if len(values) < 2:
        return "".join(format(value, form) for value in values)
    spread = f"std {statistics.stdev(values):{form}}, {len(values)} runs"
    return f"{statistics.mean(values):{form}} ({spread})"


def accuracies(runs: list[dict[str, Any]]) -> str:
    return " ".join(f"{run['accuracy']:.2%}" for run in runs)
