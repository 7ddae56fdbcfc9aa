"""Refusing a run that cannot be made. Linux would let it start, and then kill it."""

import contextlib
import math

import torch

from speedy_cifar.data.sets import SMALLEST, Data, ram
from speedy_cifar.messages import BadInput
from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script

_MOST_STEPS = 10_000_000


def _require_room(what: str, need: float, way_out: str) -> None:
    if need > ram():
        problem = f"{what} needs {need / 2**30:.1f} GiB of memory"
        raise BadInput(f"{problem}, and there are {ram() / 2**30:.1f}; {way_out}")


def check_size(script: Script, data: Data, h: Hyp, own_model: bool, cpu_dtype: object) -> None:
    """`cpu_dtype` is the run's precision if it is on a CPU."""
    count, channels, *sides = data.train_images.shape
    batch = min(h["batch_size"], count)
    if (steps := round(h["epochs"] * (count // batch))) > _MOST_STEPS:
        problem = f"that makes {steps:,} steps, and {_MOST_STEPS:,} is the most"
        raise BadInput(f"{problem}; lower --epochs, or raise --batch-size")
    scored, classes = len(data.test_labels), len(data.classes)
    table = f"scoring {scored:,} images in {classes:,} classes"
    _require_room(table, 24 * scored * classes, "score fewer")  # a few views of fp32 logits
    if own_model:
        return
    if batch == 1 and max(sides) * h["start_scale"] < 2 * SMALLEST - 1.5:
        problem = "one image this small leaves BatchNorm a single value"
        raise BadInput(f"{problem}; raise --batch-size to 2 or more")
    weights = 0
    with contextlib.suppress(Exception), torch.device("meta"):  # an edit may need real values
        weights = sum(p.numel() for p in script.SpeedyResNet(h, channels, 2).parameters())
    # Each has its gradient, momentum and average, and a copy for the warm-up.
    _require_room(f"a net of {weights:,} weights", 24 * weights, "lower --width")
    if isinstance(cpu_dtype, torch.dtype):
        largest_map = batch * math.prod(sides) * h["width"] * cpu_dtype.itemsize
        if 4 * largest_map > ram():
            raise MemoryError("a step cannot fit; lower batch_size")
