# ---- The demo set, and the way in ----------------------------------------------------------------

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from speedy.data.arrays import MAX_IMAGES, MAX_SIDE, Levels, Size, make_data, ram
from speedy.data.download import _find_cifar, find_cifar10
from speedy.data.errors import BadInput, _quietly, blame
from speedy.data.formats import _formats, _from_found
from speedy.data.old_readings import _OLD_READINGS
from speedy.data.pictures import _is_deep, _pixels
from speedy.data.readers import read_path
from speedy.data.selection import _USUALLY, _How, _noted, _runs_on
from speedy.recipe.data import Data
from speedy.recipe.schedule import SMALLEST
from speedy.recipe.settings import hyp
from speedy.speed.basics import say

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


def _from_datasets(datasets: list[Any], size: Size, levels: Levels) -> Data:
    held = 0

    def keep(picture: Any) -> Any:
        """Each item is read once, so its picture waits in memory: at `size`, if there is one."""
        nonlocal held
        if size and not _is_deep(picture):
            channels = 1 if Image.getmodebase(picture.mode) == "L" else 3
            pixels = _pixels(picture, (channels, *size), ()).permute(1, 2, 0).squeeze(2)
            picture = Image.fromarray(pixels.numpy())
        held += 4 * picture.width * picture.height
        if held > ram() / 2:
            raise BadInput("your Dataset does not fit in memory; give load_data an image_size")
        return ImageOps.exif_transpose(picture)  # a copy, whatever the Dataset does with its own

    with blame("your Dataset"):
        found = _formats("a Dataset").read_datasets(datasets, MAX_IMAGES, keep)
        data = _from_found(found, "your Dataset", size, levels, _USUALLY)
    return _noted(data, labels_from="its items")


def _load(path: Any, image_size: int | tuple[int, ...], levels: Levels, how: _How) -> Data:
    sides = (image_size, image_size) if isinstance(image_size, int) else image_size
    size = sides if image_size else None
    if size and not SMALLEST <= min(size) <= max(size) <= MAX_SIDE:
        raise BadInput(f"--image-size must be from {SMALLEST} to {MAX_SIDE}, not {image_size}")
    if _is_stored(path):
        real = Path(path).expanduser()
        data = _noted(read_path(real, size, levels, how), how=how)
        if data.levels and levels is None:
            data = _noted(data, unstretched=functools.partial(read_path, real, size, (), how))
    elif isinstance(path, str | os.PathLike) and str(path) not in ("demo", "cifar10", "cifar100"):
        raise BadInput(f"--data {path} does not exist; give a folder or a file, cifar100 or demo")
    elif how.labels:
        raise BadInput("--labels chooses among the labels of a folder or a file; leave it out")
    elif path is None or str(path) == "cifar10":
        data = _noted(find_cifar10(size))
    elif isinstance(path, str | os.PathLike):
        data = _noted(demo_data(size) if str(path) == "demo" else _find_cifar(100, size))
    else:
        datasets = list(path) if isinstance(path, tuple | list) else [path]
        if len(datasets) > 2 or not all(map(_is_dataset, datasets)):
            raise BadInput("data must be a path, arrays, or one or two Datasets of (image, label)")
        data = _noted(_from_datasets(datasets, size, levels))
    return data


def _is_stored(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike) and path != "demo"
    return is_path and Path(path).expanduser().exists()


def load_data(
    path: Any = None,
    image_size: int | tuple[int, ...] = 0,
    levels: Levels = None,
    labels: str | None = None,
) -> Data:
    """Read a set in any known form. No path means CIFAR-10, and "demo" a generated set.

    In place of a path it takes a `Dataset`, or a pair of them for training and testing.
    `levels=record["levels"]` reads 16-bit and float images as that run did.
    `labels` names the column or array that holds the labels, or is "folders".
    If the images are files, the result's `train_paths` and `test_paths` name them.
    """
    return _load(path, image_size, levels, _How(None if labels is None else str(labels)))


def _ran_on(records: list[dict[str, Any]], data: Data) -> bool:
    by_split = defaultdict(list)
    for record in records:
        h = hyp | record["hyp"]
        by_split[h["validation"], h["subset"]].append(record)
    return any(_runs_on(data, hyp | runs[0]["hyp"], runs)[0] for runs in by_split.values())


def load_as_stored(
    path: Any,
    image_size: int | tuple[int, ...] = 0,
    levels: Levels = None,
    labels: str | None = None,
    records: Sequence[dict[str, Any]] = (),
    is_theirs: Callable[[Data], bool] | None = None,
    only_scored: bool = False,
) -> Data:
    """As `load_data`; but if stored runs had a release's reading of the set, that reading.

    Their `records` tell that, or else `is_theirs(data)`. `only_scored` needs no training split.
    """

    def as_today() -> Data:
        try:  # by `load_data`, so that an edit of that counts
            return load_data(path, image_size, levels, *[labels] * bool(labels))
        except BadInput:
            if not (only_scored and _is_stored(path)):
                raise
        return _load(path, image_size, levels, _How(labels, only_scored=True))

    finished = [record for record in records if "data_hash" in record]
    if any(record.get("read_as", "a release") for record in finished):
        is_theirs = functools.partial(_ran_on, finished)
    if labels or not is_theirs or not _is_stored(path):
        return as_today()
    today: Data | BadInput
    try:
        if is_theirs(today := as_today()):
            return today
    except BadInput as refusal:
        today = refusal
    for release in _OLD_READINGS:
        with contextlib.suppress(BadInput):
            with _quietly():
                old = _load(path, image_size, levels, _How(release=release))
            if is_theirs(old):
                problem = f"The stored runs have an older reading of this set, that of {release}"
                say(f"{problem}, which may be wrong. It is kept; a new --out mends it.")
                return old
    if isinstance(today, BadInput):
        raise today
    return today


def _as_data(data: Any, levels: Levels = None, size: Size = None) -> Data:
    if getattr(data, "_fields", None) == Data._fields:  # a cell that runs again makes a new class
        return _noted(data, rows=None)  # ids are rows of this, however it was made
    if isinstance(data, tuple | list) and not all(map(_is_dataset, data)):
        return make_data(*data, size=size, levels=levels)
    return load_data(data, size or 0, levels)
