"""Our recipes' steps beside other speedruns' steps, on one device and in one process."""

import importlib.util
import statistics
from typing import Any

import torch

from speedy_cifar import BadInput
from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import full_settings
from speedy_cifar.lab import common, peers, timing
from speedy_cifar.messages import escaped, say
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import prepare
from speedy_cifar.scripts import Script, script_for

RECIPES = ["fast", "speedy", "95"]
ROUNDS = 3


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return prepare(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def _peers(data: Any, precision: str) -> dict[str, Any]:
    """They run as stock PyTorch, without our kernels and without compiling."""
    if not importlib.util.find_spec("airbench"):
        say("To time airbench94 and airbench95 too: pip install airbench")
        return {}
    return {f"airbench{n}": peers.airbench_training(n, data, precision) for n in ("94", "95")}


def race(
    data: Data,
    device: torch.device,
    precision: str,
    scripts: dict[str, Script],
    changes: Hyp,
    rounds: int = ROUNDS,
    compile: bool = False,
) -> dict[str, Any]:
    """The line to store. `changes` and `compile` apply to our recipes only."""
    if data.train_images.shape[1:] != (3, 32, 32) or len(data.classes) > 10:
        problem = "the peers' nets take only 32x32 colour images of at most 10 classes"
        raise BadInput(f"{problem}; leave out --data, to time them on CIFAR-10")
    name, scaled = device_name(device), timing.on_device(data, device)
    runs = {}
    for recipe, script in scripts.items():
        h = full_settings(recipe, script, changes) | {"precision": precision}
        runs[recipe] = timing.Training(script, scaled, h, compile)
    runs |= _peers(scaled, precision)
    seconds = timing.time_runs(runs, rounds)
    notes = [note for recipe in scripts for note in runs[recipe].speed.facts(device)["notes"]]
    return {
        "format": common.FORMAT,
        "data": data.name,
        "train_examples": len(data.train_images),
        "device": name,
        "precision": precision,
        "torch": str(torch.__version__),
        "source_hash": scripts.get("fast", script_for("fast")[1]).source_hash,
        "changes": changes,
        "compiled": compile,
        "notes": notes,
        "steps": {name: run.steps for name, run in runs.items()},
        "step_seconds": seconds,
    }


def as_text(line: dict[str, Any]) -> str:
    seconds = line["step_seconds"]
    ours = [name for name in seconds if not name.startswith("airbench")]
    rows = [["system", "steps", "s a run", *(f"over {name} (range)" for name in ours)]]
    for name, times in seconds.items():
        ratios = (timing.ratio(times, seconds[recipe]) for recipe in ours)
        rows.append([name, str(line["steps"][name]), f"{statistics.median(times):.2f}", *ratios])
    heading = f"{line['data']} | {line['device']} | {line['precision']} | torch {line['torch']}"
    method = f"Training steps only: medians of {len(seconds[ours[0]])} interleaved rounds"
    return "\n".join([escaped(heading), method, common.as_text(rows)])
