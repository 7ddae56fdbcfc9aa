"""Map-style datasets of (image, label), such as torchvision's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from speedy_cifar.data.arrays import rescaled
from speedy_cifar.data.formats.found import Array, Found, Row
from speedy_cifar.data.pictures import UNRESIZED, is_deep, pixels_of
from speedy_cifar.data.sets import MAX_IMAGES, Size, check_room, ram
from speedy_cifar.data.splits import pixel_hashes
from speedy_cifar.messages import BadInput, Refusal


def _pair(dataset: Any, row: int) -> tuple[Any, Any]:
    item = dataset[row]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise Refusal(f"its item {row} is a {type(item).__name__}; make each one (image, label)")
    return item[0], item[1]


def _stacked(dataset: Any, first: tuple[Any, Any]) -> tuple[Any, Any]:
    """Its images and labels. Each item is asked for once, as another asking may give another."""
    shape, labels = np.shape(first[0]), []
    images = np.empty((len(dataset), *shape), np.asarray(first[0]).dtype)
    for row in range(len(dataset)):
        image, label = _pair(dataset, row) if row else first
        if np.shape(image) != shape:
            raise Refusal(f"its images have shapes {shape} and {np.shape(image)}; resize them")
        images[row] = np.asarray(image)
        labels.append(np.asarray(label).copy())
    return images, np.array(labels)


def _arrays(dataset: Any, first: tuple[Any, Any]) -> tuple[Array, Array]:
    both, image = functools.cache(lambda: _stacked(dataset, first)), np.asarray(first[0])
    images = Array((len(dataset), *image.shape), image.itemsize, lambda: both()[0])
    return images, Array((len(dataset),), 8, lambda: both()[1])


def _classes(dataset: Any) -> list[str]:
    """torchvision's names, also through a `Subset`. A `target_transform` may have outdated them."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None):
        return []
    return [str(name) for name in getattr(dataset, "classes", ())]


def is_dataset(value: Any) -> bool:
    """Map-style, as torchvision's are: it has a length, and each item is (image, label)."""
    is_plain = isinstance(value, str | tuple | list) or hasattr(value, "__array__")
    return hasattr(value, "__getitem__") and not is_plain


def _kept(picture: Image.Image, size: Size) -> Image.Image:
    """Each item is read once, so a copy of its picture waits in memory, at `size` if given."""
    if size and not is_deep(picture):
        channels = 1 if Image.getmodebase(picture.mode) == "L" else 3
        pixels = pixels_of(picture, channels, ())
        picture = Image.fromarray(rescaled(pixels, size)[0].permute(1, 2, 0).squeeze(2).numpy())
        picture.info[UNRESIZED] = pixel_hashes(pixels)[0]
    return ImageOps.exif_transpose(picture)


def read_datasets(datasets: Sequence[Any], size: Size) -> Found:
    """One to train on and perhaps one to test on. Images are PIL's, tensors or arrays."""
    if not all(hasattr(dataset, "__len__") and len(dataset) for dataset in datasets):
        raise Refusal("it is empty, or has no length; give it items and a __len__")
    if sum(map(len, datasets)) > MAX_IMAGES:
        raise Refusal(f"it has too many images; use at most {MAX_IMAGES:,}")
    if size:
        check_room("your Dataset", sum(map(len, datasets)), (3, *size))
    splits, classes = dict(zip(("train", "test"), datasets, strict=False)), _classes(datasets[0])
    if classes and _classes(datasets[-1]) not in ([], classes):  # ImageFolder numbers what it finds
        raise Refusal("the two number different classes; give both the same ones")
    arrays, rows, room = {}, [], ram() / 2
    for split, dataset in splits.items():
        first = _pair(dataset, 0)
        if not isinstance(first[0], Image.Image):
            arrays[f"x_{split}"], arrays[f"y_{split}"] = _arrays(dataset, first)
            continue
        for row in range(len(dataset)):
            image, label = _pair(dataset, row) if row else first
            image = _kept(image, size)
            room -= 4 * image.width * image.height
            if room < 0:
                raise BadInput("your Dataset does not fit in memory; give load_data an image_size")
            rows.append(Row(f"{split} item {row}", image.copy, np.asarray(label).tolist(), split))
    if arrays and rows:
        raise Refusal("one gives PIL images and the other tensors; give both one transform")
    return Found(arrays, rows, classes)
