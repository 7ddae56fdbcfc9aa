"""The way in: a path, a known set's name, arrays or `Dataset`s."""

import os
from pathlib import Path
from typing import Any

from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.demo import demo_data
from speedy_cifar.data.download import find_cifar
from speedy_cifar.data.formats.cifar import from_script
from speedy_cifar.data.formats.dataset import is_dataset, read_datasets
from speedy_cifar.data.listing import archive_above, without_pattern
from speedy_cifar.data.readers import from_found, read_path
from speedy_cifar.data.sets import MAX_SIDE, SMALLEST, Data, Levels, Request
from speedy_cifar.messages import BadInput, blame


def is_stored(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or path == "demo":
        return False
    path, _ = without_pattern(Path(path).expanduser())
    return path.exists() or bool(archive_above(path))


def load_data(
    path: Any = None,
    image_size: int | tuple[int, ...] = 0,
    levels: Levels = None,
    labels: str | None = None,
    script: Any = None,
) -> Data:
    """Read a set in any known form. No path means CIFAR-10, and "demo" a generated set.

    In place of a path it takes (images, labels) and perhaps the same of a test set, or a `Dataset`,
    or a pair of those for training and testing.
    `levels=record["levels"]` reads 16-bit and float images as that run did.
    `labels` names the column or array that holds the labels, or is "folders".
    If the images are files, the result's `train_paths` and `test_paths` name them.
    """
    sides = (image_size, image_size) if isinstance(image_size, int) else image_size
    size = sides if image_size else None
    if size and not SMALLEST <= min(size) <= max(size) <= MAX_SIDE:
        raise BadInput(f"--image-size must be from {SMALLEST} to {MAX_SIDE}, not {image_size}")
    if labels == "":
        raise BadInput("--labels is empty; give it a name, or leave it out")
    request = Request(size, levels, None if labels is None else str(labels), script=script)
    if is_stored(path):
        return read_path(Path(path).expanduser(), request).noting(labels=request.labels)
    name = str(path or "cifar10") if isinstance(path, str | os.PathLike | None) else None
    if name not in (None, "demo", "cifar10", "cifar100"):
        raise BadInput(f"--data {path} does not exist; give a folder or a file, cifar100 or demo")
    if request.labels:
        raise BadInput("--labels chooses among the labels of a folder or a file; leave it out")
    if name == "demo":
        return demo_data(Request(size))
    if name:
        return find_cifar(int(name.removeprefix("cifar")), request)
    if hasattr(path, "train_images") and not isinstance(path, Data):
        return from_script(path, request)
    parts = list(path) if isinstance(path, tuple | list) else [path]
    if isinstance(path, Data):
        return make_data(*path[:4], classes=path.classes, name=path.name, request=request)
    if len(parts) > 1 and not any(map(is_dataset, parts)):
        return make_data(*parts, request=request)
    if len(parts) > 2 or not all(map(is_dataset, parts)):
        raise BadInput("data must be a path, arrays, or one or two Datasets of (image, label)")
    with blame("your Dataset", "make sure that every item can be read"):
        data = from_found(read_datasets(parts, size), "your Dataset", request)
    return data.noting(labels_from="its items")


def as_data(data: Any, image_size: Any, usual_size: Any, levels: Levels, script: Any) -> Data:
    """Whatever `train` takes for its data. What is loaded already takes no `usual_size`."""
    if isinstance(data, Data) and not image_size:
        return data if data.train_paths else data.noting(rows=None)  # ids are rows of this
    return load_data(data, image_size or usual_size, levels, script=script)
