"""Checking arrays of pixels and labels, and making `Data` of them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.data.sets import USUAL, Data, Request, Size, check_room
from speedy_cifar.data.splits import with_a_tenth_held_out
from speedy_cifar.messages import blame, counted, say


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    """The order of axes that gives (N, C, H, W). The channels are the shorter end of an image."""
    if len(shape) != 4 or shape[1] == shape[3]:
        raise ValueError(f"images of shape {tuple(shape)} are not (N, H, W), with channels or not")
    return (0, 1, 2, 3) if shape[1] < shape[3] else (0, 3, 1, 2)


def rescaled(images: Tensor, size: Size) -> Tensor:
    if not size or images.shape[2:] == size:
        return images
    return F.interpolate(images.contiguous(), size, mode="bilinear", antialias=True)


def levels_between(low: float, high: float, floats: bool) -> list[float]:
    """The whole range of the pixels' type if they use a quarter of it, and otherwise their own."""
    if not math.isfinite(high - low):
        raise ValueError("some pixels are not finite")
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
    sample = array[:: len(array) // 100 + 1].astype(np.float32) * (255 if unit else 1)
    slack = 0.1 if unit else 0  # for fp16's rounding
    if 0 <= low and high <= 255 and np.abs(sample - np.rint(sample)).max() <= slack:
        return ()
    levels = levels_between(low, high, floats)
    return () if levels == [0, 1] else levels


def _stretched(values: Any, levels: Sequence[float]) -> Any:
    if not np.isfinite(values).all():
        raise ValueError("some pixels are not finite")
    low, high = levels
    return np.rint((values.astype(np.float64) - low) * (255 / (high - low))).clip(0, 255)


def as_images(array: Any, size: Size = None, levels: Sequence[float] = ()) -> Tensor:
    """Images as people keep them -> (N, C, H, W) uint8, stored channels-last."""
    array = array[:, None] if array.ndim == 3 else array
    array = array.transpose(channels_first(array.shape))
    unit = array.dtype.kind in "fb" and array.max() <= 1
    shape = (len(array), *(size or array.shape[2:]), array.shape[1])
    images = torch.empty(shape, dtype=torch.uint8).permute(0, 3, 1, 2)
    chunk = max(1, 2**22 // array[0].size)
    for start in counted(range(0, len(array), chunk), "Converting"):
        part = array[start : start + chunk]
        if levels and part.dtype != np.uint8:
            part = _stretched(part, levels)
        elif part.dtype != np.uint8:
            part = np.rint(part.astype(np.float32) * 255) if unit else part
            if not ((part >= 0) & (part <= 255) & (part == np.rint(part))).all():
                raise ValueError("pixels are neither from 0 to 1 nor whole numbers from 0 to 255")
        images[start : start + chunk] = rescaled(torch.from_numpy(part.astype(np.uint8)), size)
    return images


def as_labels(array: Any) -> Any:
    """Labels that are flat, in a column or one-hot -> (N,) whole numbers or names."""
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise ValueError(f"labels of shape {array.shape} are not one-hot")
        array = array.argmax(1)
    array = array.reshape(len(array))
    if array.dtype.kind in "SU":
        return array.astype(str)
    if (bad := array[~np.isfinite(array) | (array % 1 != 0)]).size:
        raise ValueError(f"label {bad[0]} is out of range")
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
        raise ValueError(f"label {strays[0]!r} is out of the training classes' range")
    if len(known) < 2 and not only_scored:
        raise ValueError("it takes two classes to train")
    numbers = [torch.tensor([index[label] for label in part.tolist()]) for part in labels]
    return numbers, [str(label) for label in classes or known]


def warn_if_flat(name: str, images: Tensor) -> None:
    """For deep pixels, where a few wild values can take the whole scale for themselves."""
    sample = images[:: images.numel() // 2**22 + 1]
    low, high = np.percentile(sample.numpy(), [1, 99])
    if high - low < 16:
        problem = f"98% of its pixels become {low:.0f} to {high:.0f} of 255, with little contrast"
        say(f"{name}: {problem}. Clip any outliers, or give load_data the levels to keep.")


def assembled(
    images: Sequence[Tensor], labels: list[Tensor], classes: list[str], name: str, only_scored: bool
) -> Data:
    if len(images) == 2:
        return Data(images[0], labels[0], images[1], labels[1], classes, name)
    if not only_scored:
        say(f"{name} has no test split, so in a run a tenth of each class is held out.")
    return with_a_tenth_held_out(images[0], labels[0], classes, name)


def make_data(
    *arrays: Any, classes: Sequence[str] = (), name: str = "your data", request: Request = USUAL
) -> Data:
    """Check and convert arrays or tensors: images, labels and, if any, test images and labels."""
    size, levels, only_scored = request.size, request.levels, request.only_scored
    with blame(name):
        arrays = tuple(np.asarray(a.numpy(force=True) if torch.is_tensor(a) else a) for a in arrays)
        counts = [len(a) for a in arrays]
        if len(arrays) not in (2, 4) or counts[::2] != counts[1::2] or 0 in counts:
            raise ValueError(f"images and labels do not pair up, with lengths {counts}")
        if is_unlabelled(arrays[-1], arrays[1]):
            arrays = arrays[:2]
        given = [as_labels(array) for array in arrays[1::2]]
        labels, names = number_classes(given, classes, only_scored)
        levels = _levels_of(arrays[0]) if levels is None else levels  # the test images have no say
        images = [as_images(array, size, levels) for array in arrays[::2]]
        if images[0].shape[1:] != images[-1].shape[1:]:
            raise ValueError("training and test images differ in shape")
        check_room(name, sum(counts[::2]), images[0].shape[1:])
    if levels:
        warn_if_flat(name, images[0])
    return assembled(images, labels, names, name, only_scored).noting(levels=levels or ())
