"""Map-style datasets of (image, label), such as torchvision's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from speedy_formats.found import Array, Found, Row


def _pair(dataset: Any, row: int) -> tuple[Any, Any]:
    item = dataset[row]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(f"its item {row} is a {type(item).__name__}, not (image, label)")
    return item[0], item[1]


def _image(dataset: Any, row: int) -> Any:
    return _pair(dataset, row)[0]


def _labels(dataset: Any) -> Any:
    return np.array([np.asarray(_pair(dataset, row)[1]) for row in range(len(dataset))])


def _stacked(dataset: Any, first: Any) -> Any:
    images = np.empty((len(dataset), *first.shape), first.dtype)
    for row in range(len(dataset)):
        image = np.asarray(_image(dataset, row))
        if image.shape != first.shape:
            raise ValueError(f"its images have shapes {first.shape} and {image.shape}; resize them")
        images[row] = image
    return images


def _classes(dataset: Any) -> list[str]:
    """torchvision's names, also through a `Subset`. A `target_transform` may have outdated them."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None):
        return []
    return [str(name) for name in getattr(dataset, "classes", ())]


def read_datasets(datasets: Sequence[Any], most: int) -> Found:
    """One to train on and perhaps one to test on. Images are PIL's, tensors or arrays."""
    if not all(hasattr(dataset, "__len__") and len(dataset) for dataset in datasets):
        raise ValueError("it is empty, or has no length")
    if sum(map(len, datasets)) > most:
        raise ValueError(f"it has too many images; use at most {most:,}")
    splits, classes = dict(zip(("train", "test"), datasets, strict=False)), _classes(datasets[0])
    if classes and _classes(datasets[-1]) not in ([], classes):  # ImageFolder numbers what it finds
        raise ValueError("the two have different classes, so their labels do not mean the same")
    arrays, rows = {}, []
    for split, dataset in splits.items():
        first = _image(dataset, 0)
        if isinstance(first, Image.Image):
            for row, label in enumerate(_labels(dataset).tolist()):
                image = functools.partial(_image, dataset, row)
                rows.append(Row(f"{split} item {row}", image, label, split))
        else:
            first = np.asarray(first)
            load = functools.partial(_stacked, dataset, first)
            arrays[f"x_{split}"] = Array((len(dataset), *first.shape), first.itemsize, load)
            arrays[f"y_{split}"] = Array((len(dataset),), 8, functools.partial(_labels, dataset))
    if arrays and rows:
        raise ValueError("one gives PIL images and the other tensors; give both one transform")
    return Found(arrays, rows, classes)
