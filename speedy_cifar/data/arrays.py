"""Checking arrays of pixels and labels, and making `Data` of them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.data.sets import SMALLEST, USUAL, Data, Request, Size, check_room
from speedy_cifar.data.splits import pixel_hashes, short_hash, with_a_tenth_held_out
from speedy_cifar.messages import Refusal, blame, counted, say


def square_shape(values: int) -> tuple[int, int, int] | None:
    """The (C, H, W) of a square image, grey or in colour, that has so many values."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if channels * side**2 == values and side >= SMALLEST:
            return channels, side, side
    return None


def _unflattened(arrays: Sequence[Any], name: str) -> Sequence[Any]:
    """Each split's images, if they are flat rows. The right order of colours is the smoother."""
    if arrays[0].ndim != 2 or not (shape := square_shape(arrays[0].shape[1])):
        return arrays
    planar = [rows.reshape(len(rows), *shape) for rows in arrays]
    mixed = [np.moveaxis(rows.reshape(len(rows), *shape[::-1]), 3, 1) for rows in arrays]

    def roughness(splits: list[Any]) -> float:
        return sum(np.abs(np.diff(splits[0][:100].astype(float), axis=a)).mean() for a in (2, 3))

    in_planes = roughness(planar) < roughness(mixed)
    order = "colour by colour" if in_planes else "pixel by pixel"
    colours = f", {order}, which gives the smoother images" if shape[0] == 3 else ""
    say(f"{name}: each row is read as {shape[1]}x{shape[2]} pixels{colours}.")
    return planar if in_planes else mixed


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    """The order of axes that gives (N, C, H, W). The channels are the shorter end of an image."""
    if len(shape) != 4 or shape[1] == shape[3]:
        raise Refusal(f"its images have the shape {tuple(shape)}; reshape them to (N, H, W, C)")
    return (0, 1, 2, 3) if shape[1] < shape[3] else (0, 3, 1, 2)


def image_shape(shape: Sequence[int], size: Size) -> tuple[int, ...]:
    """The (C, H, W) that an array of this shape will give."""
    if len(shape) == 2:
        shape = shape[0], *(square_shape(shape[1]) or shape[1:])
    shape = (*shape, 1) if len(shape) == 3 else shape
    _, channels, *own_size = (shape[axis] for axis in channels_first(shape))
    return channels, *(size or own_size)


def rescaled(images: Tensor, size: Size) -> Tensor:
    if not size or images.shape[2:] == size:
        return images
    return F.interpolate(images.contiguous(), size, mode="bilinear", antialias=True)


def levels_between(low: float, high: float, floats: bool, sample: Any) -> list[float]:
    """The whole range of the pixels' type if they use a quarter of it, and otherwise their own."""
    if not math.isfinite(high - low):
        raise Refusal("some pixels are not finite; replace them, as with np.nan_to_num")
    first, last = np.percentile(sample, [1, 99]).tolist()
    if 0 < (spread := last - first) < (high - low) / 16:  # wild values would leave no contrast
        return [max(low, first - spread), min(high, last + spread)]
    for full in (1, 255) if floats else (65535,):
        if 0 <= low and high <= full and high - low >= full / 4:
            return [0, full]
    return [low, high if high > low else low + 1]


def _levels_of(array: Any) -> Sequence[float]:
    """Bytes that were saved in a wider type, or divided by 255, need no stretching."""
    if array.dtype in (np.uint8, bool):
        return ()
    low, high, floats = float(array.min()), float(array.max()), array.dtype.kind == "f"
    unit = floats and 0.5 / 255 < high <= 1
    some = array[:: len(array) // 100 + 1]
    sample = some.astype(np.float32) * (255 if unit else 1)
    slack = 0.1 if unit else 0  # for fp16's rounding
    if 0 <= low and high <= 255 and np.abs(sample - np.rint(sample)).max() <= slack:
        return ()
    levels = levels_between(low, high, floats, some.astype(float))
    return () if levels == [0, 1] else levels


def _stretched(values: Any, levels: Sequence[float]) -> Any:
    if not np.isfinite(values).all():
        raise Refusal("some pixels are not finite; replace them, as with np.nan_to_num")
    low, high = levels
    return np.rint((values.astype(np.float64) - low) * (255 / (high - low))).clip(0, 255)


def _as_bytes(array: Any, levels: Sequence[float]) -> Iterator[Tensor]:
    """Images as people keep them -> (N, C, H, W) uint8 at their own size, a few at a time."""
    array = array[:, None] if array.ndim == 3 else array
    array = array.transpose(channels_first(array.shape))
    unit = array.dtype.kind in "fb" and array.max() <= 1
    chunk = max(1, 2**22 // array[0].size)
    for start in counted(range(0, len(array), chunk), "Converting"):
        part = array[start : start + chunk]
        if levels and part.dtype != np.uint8:
            part = _stretched(part, levels)
        elif part.dtype != np.uint8:
            part = np.rint(part.astype(np.float32) * 255) if unit else part
            if not ((part >= 0) & (part <= 255) & (part == np.rint(part))).all():
                raise Refusal("some pixels are out of range; scale them all to 0-1, or to bytes")
        yield torch.from_numpy(part.astype(np.uint8))


def as_images(array: Any, size: Size, levels: Sequence[float]) -> tuple[Tensor, Tensor]:
    """(N, C, H, W) uint8, stored channels-last, and their `Data.sources`."""
    channels, *sides = image_shape(array.shape, size)
    images = torch.empty(len(array), *sides, channels, dtype=torch.uint8).permute(0, 3, 1, 2)
    unresized: list[int] = []
    for part in _as_bytes(array, levels):
        images[len(unresized) : len(unresized) + len(part)] = rescaled(part, size)
        unresized += pixel_hashes(part)
    return images, torch.tensor([unresized, [short_hash(row.tobytes()) for row in array]]).T


def as_labels(array: Any) -> Any:
    """Labels that are flat, in a column or one-hot -> (N,) whole numbers or names."""
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise Refusal(
                f"labels of shape {array.shape} are not one-hot; give each image one class"
            )
        array = array.argmax(1)
    array = array.reshape(len(array))
    if array.dtype.kind in "SU":
        return array.astype(str)
    if (bad := array[~np.isfinite(array) | (array % 1 != 0)]).size:
        raise Refusal(f"label {bad[0]} is no class; use whole numbers or names")
    return array.astype(np.int64)


def natural(name: object) -> tuple[int, str]:
    return (int(str(name)) if str(name).isdecimal() else -1, str(name))  # class 10 comes after 9


def is_unlabelled(labels: Any, training: Any) -> bool:
    """Sets that keep their test labels secret give -1 for them all."""
    return labels.dtype.kind in "if" and (labels == -1).all() and -1 not in training


def as_number(label: Any) -> Any:
    """16 and 00016 name one class, where nothing else does."""
    return int(label) if str(label).isdecimal() and len(str(label)) < 99 else label


def number_classes(
    labels: list[Any], classes: Sequence[str], only_scored: bool = False
) -> tuple[list[Tensor], list[str]]:
    """Each split's labels as numbers from 0, and the classes' names."""
    seen = Counter(labels[0].tolist())
    known, numbered = sorted(seen, key=natural), labels[0].dtype.kind == "i"
    if classes:
        known = list(range(len(classes)) if numbered else classes)
    elif numbered and not (only_scored and len(labels) == 1):
        # A label that stands apart from the others, and is all but alone, is damage and no class.
        apart = {known[-1]} if known[-1] > max(known[-2:][0], 0) + 1 else set()
        apart |= {known[0]} if len(known) > 2 and known[0] < 0 <= known[1] else set()
        damage = {label for label in apart if seen[label] == 1 or label not in labels[-1]}
        known = [label for label in known if label not in damage]
    index = {label: i for i, label in enumerate(known)}
    if strays := [label for part in labels for label in part.tolist() if label not in index]:
        raise Refusal(
            f"label {strays[0]!r} is not a class of the training set; correct or remove it"
        )
    if len(known) < 2 and not only_scored:
        raise Refusal("it takes two classes to train; add another")
    numbers = [torch.tensor([index[label] for label in part.tolist()]) for part in labels]
    return numbers, [str(label) for label in classes or known]


def assembled(
    images: Sequence[Tensor],
    labels: list[Tensor],
    sources: Tensor,
    classes: list[str],
    name: str,
    only_scored: bool,
) -> Data:
    """There is one tensor of images for each split, and one of `sources` for all of them."""
    if len(images) == 2:
        data = Data(images[0], labels[0], images[1], labels[1], classes, name)
        return data.noting(sources=sources.split([*map(len, labels)]))
    if not only_scored:
        say(f"{name} has no test split, so in a run a tenth of each class is held out.")
    return with_a_tenth_held_out(images[0], labels[0], sources, classes, name)


def make_data(
    *arrays: Any, classes: Sequence[str] = (), name: str = "your data", request: Request = USUAL
) -> Data:
    """Check and convert arrays or tensors: images, labels and, if any, test images and labels."""
    size, levels, only_scored = request.size, request.levels, request.only_scored
    with blame(name, "give arrays of numbers, in the shapes of docs/data.md"):
        arrays = tuple(np.asarray(a.numpy(force=True) if torch.is_tensor(a) else a) for a in arrays)
        counts = [len(a) for a in arrays]
        if len(arrays) not in (2, 4) or counts[::2] != counts[1::2] or 0 in counts:
            raise Refusal(f"the lengths {counts} do not pair up; give each image one label")
        if is_unlabelled(arrays[-1], arrays[1]):
            arrays = arrays[:2]
        given = [as_labels(array) for array in arrays[1::2]]
        labels, names = number_classes(given, classes, only_scored)
        check_room(name, sum(counts[::2]), image_shape(arrays[0].shape, size))
        pixels = _unflattened(arrays[::2], name)
        levels = _levels_of(pixels[0]) if levels is None else levels  # the test images have no say
        images, hashes = zip(*(as_images(a, size, levels) for a in pixels), strict=True)
        if images[0].shape[1:] != images[-1].shape[1:]:
            raise Refusal("training and test images differ in shape; resize them with --image-size")
    sources = torch.cat(hashes)
    return assembled(images, labels, sources, names, name, only_scored).noting(levels=levels or ())
