"""Time whole runs, ours and airbench's, on one clock: training and TTA."""

from collections.abc import Callable
from typing import Any

import torch

import main
from lab import peers

Racer = Callable[[int], dict[str, Any]]  # from a seed to that run's figures


def ours(data: main.Data, recipe: str, **how: Any) -> Racer:
    """`train` warms up by itself."""
    quiet: Any = {"eval_every": 0, "verbose": False}
    return lambda seed: main.train(data, recipe, seed=seed, **quiet | how)[1]


def airbench(data: main.Data, device: torch.device) -> Racer:
    facts = {"data": data.name, "device": main.prepare(device), "precision": "fp16"}
    run = peers.airbench_runner(data, device)
    run(0)  # its warm-up

    def timed(seed: int) -> dict[str, Any]:
        seconds, accuracy = run(seed)
        return facts | {"seed": seed, "seconds": seconds, "accuracy": accuracy}

    return timed


def seconds(run: dict[str, Any]) -> float:
    return run.get("seconds") or run["train_seconds"] + run["eval_seconds"]


def accuracies(runs: list[dict[str, Any]]) -> str:
    return " ".join(f"{run['accuracy']:.2%}" for run in runs)
