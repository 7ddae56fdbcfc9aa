# ---- The demo set, and the way in ----------------------------------------------------------------

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from speedy.data.arrays import MAX_IMAGES, MAX_SIDE, Levels, Size, make_data
from speedy.data.download import _find_cifar, find_cifar10
from speedy.data.errors import BadInput, blame
from speedy.data.readers import _formats, _from_found, read_path
from speedy.data.selection import _noted
from speedy.recipe.data import Data
from speedy.recipe.schedule import SMALLEST

DEMO = "generated demo patterns (not CIFAR-10)"
DEMO_HYP = {"width": 16, "batch_size": 128, "epochs": 4.0}  # small enough for any laptop


def demo_data(size: Size = None) -> Data:
    """Five patterns, coarse or fine, under noise. Their colours are random, and so tell nothing."""
    n, rng = 6000, np.random.default_rng(0)
    labels, grid = np.arange(n) % 10, np.arange(32, dtype=np.float32)
    pace = np.where(labels < 5, 0.5, 1.1)[:, None, None] * rng.uniform(0.85, 1.15, (n, 1, 1))
    y, x = (pace * (axis - rng.uniform(8, 24, (n, 1, 1))) for axis in (grid[:, None], grid))
    waves = np.empty((n, 32, 32, 1), np.float32)
    patterns: dict[str, Callable[[Any, Any], Any]] = {  # each is its own mirror image
        "rows": lambda y, x: np.sin(y),
        "columns": lambda y, x: np.sin(x),
        "checks": lambda y, x: np.sin(y) * np.sin(x),
        "diamonds": lambda y, x: np.sin(y + x) * np.sin(y - x),
        "rings": lambda y, x: np.sin(np.hypot(y, x)),
    }
    for k, pattern in enumerate(patterns.values()):
        waves[k::5, ..., 0] = pattern(y[k::5], x[k::5])
    ground, ink = rng.integers(70, 186, (n, 1, 1, 3), np.int16), rng.normal(0, 35, (n, 1, 1, 3))
    noise = 30 * rng.standard_normal((n, 32, 32, 3), np.float32)
    images = (ground + ink.astype(np.float32) * np.sign(waves) + noise).clip(0, 255).round()
    classes = [f"{grain} {name}" for grain in ("coarse", "fine") for name in patterns]
    arrays = images[:5000], labels[:5000], images[5000:], labels[5000:]
    return make_data(*arrays, classes=classes, name=DEMO, size=size)


def _is_dataset(value: Any) -> bool:
    """Map-style, as torchvision's are: it has a length, and each item is (image, label)."""
    is_plain = isinstance(value, str | tuple | list) or hasattr(value, "__array__")
    return hasattr(value, "__getitem__") and not is_plain


def load_data(
    path: Any = None, image_size: int | tuple[int, ...] = 0, levels: Levels = None
) -> Data:
    """Read a set in any known form. No path means CIFAR-10, and "demo" a generated set.

    In place of a path it takes a `Dataset`, or a pair of them for training and testing.
    `levels=record["levels"]` reads 16-bit and float images as that run did.
    """
    sides = (image_size, image_size) if isinstance(image_size, int) else image_size
    size = sides if image_size else None
    if size and not SMALLEST <= min(size) <= max(size) <= MAX_SIDE:
        raise BadInput(f"--image-size must be from {SMALLEST} to {MAX_SIDE}, not {image_size}")
    if path is None:
        return find_cifar10(size)
    if not isinstance(path, str | os.PathLike):
        datasets = list(path) if isinstance(path, tuple | list) else [path]
        if len(datasets) > 2 or not all(map(_is_dataset, datasets)):
            raise BadInput("data must be a path, arrays, or one or two Datasets of (image, label)")
        with blame("your Dataset"):
            found = _formats("a Dataset").read_datasets(datasets, MAX_IMAGES)
            return _from_found(found, "your Dataset", size, levels)
    if path == "demo":
        return demo_data(size)
    if not (real := Path(path).expanduser()).exists():
        if str(path) in ("cifar10", "cifar100"):
            return _find_cifar(int(str(path).removeprefix("cifar")), size)
        raise BadInput(f"--data {path} does not exist; give a folder or a file, cifar100 or demo")
    data = read_path(real, size, levels)
    if _noted(data).levels and levels is None:
        return _noted(data, unstretched=functools.partial(read_path, real, size, ()))
    return data


def _as_data(data: Any, levels: Levels = None) -> Data:
    if getattr(data, "_fields", None) == Data._fields:  # a cell that runs again makes a new class
        return _noted(data, rows=None)  # ids are rows of this, however it was made
    arrays = isinstance(data, tuple | list) and not all(map(_is_dataset, data))
    return make_data(*data, levels=levels) if arrays else load_data(data, levels=levels)
