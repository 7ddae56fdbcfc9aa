"""A set of images, how one is asked for, and how large it may be."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from speedy_cifar.messages import BadInput

Size = tuple[int, ...] | None  # (H, W) to resize to
# The two values of 16-bit or float pixels that become 0 and 255. None finds them for the set, and
# () means the usual ones: 0 to 1, 0 to 255, or in an image file 0 to 65535.
Levels = Sequence[float] | None
MAX_IMAGES, MAX_SIDE = 5_000_000, 1024
SMALLEST = 9  # pixels a side: the whitening takes one, and three pools halve the rest


class Request(NamedTuple):
    size: Size = None
    levels: Levels = None
    labels: str | None = None  # a column or an array, or "folders"
    only_scored: bool = False  # nothing will train on it, so it needs no training split
    ending: str = ""  # only pictures whose names end in this are used
    script: Any = None  # the copy of main.py that reads CIFAR-10


USUAL = Request()


class _Fields(NamedTuple):
    train_images: Tensor  # (N, C, H, W) uint8
    train_labels: Tensor  # (N,) int64
    test_images: Tensor
    test_labels: Tensor
    classes: list[str]
    name: str = "your data"


class Data(_Fields):
    """What its loading found out is kept beside the fields, since people unpack those."""

    rows: tuple[Tensor, Tensor] | None = None  # each part's ids, if they are not its own rows
    unsplit = False  # whether it came in one piece, so that the test set is of our choosing
    sources: Sequence[Any] = (None, None)  # for each part, its images' hashes before any resizing
    levels: Sequence[float] = ()  # if its pixels were stretched: the values that became 0 and 255
    labels: str | None = None  # as the request chose them
    labels_from: str | None = None  # in words
    train_paths: Sequence[str] = ()  # of each image, if it was a file
    test_paths: Sequence[str] = ()
    in_order = False  # CIFAR-10's own files keep their order, as they do in main.py alone

    def noting(self, **notes: Any) -> "Data":
        data = Data(*self)
        vars(data).update(vars(self) | notes)
        return data

    def _replace(self, **changes: Any) -> Any:  # type: ignore[misc]
        kept = ["levels"]
        if changes.keys() <= {"name"}:
            kept += ["labels_from"]
        if not {"train_images", "test_images"} & changes.keys():
            kept += ["train_paths", "test_paths", "in_order", "sources", "unsplit"]
            kept += ["rows"] if self.train_paths else []
        return super()._replace(**changes).noting(**{key: getattr(self, key) for key in kept})

    def to(self, device: Any) -> "Data":
        """In the layout that main.py has, since another would sum the pixels in another order."""
        x, y, x_test, y_test = (tensor.to(device).contiguous() for tensor in self[:4])
        return Data(x, y, x_test, y_test, self.classes, self.name)


def ram() -> float:
    """Bytes that the machine has, or the container if that is less."""
    memory = math.inf
    with contextlib.suppress(AttributeError, OSError, ValueError):  # each system tells only some
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def check_room(name: object, count: int, shape: Sequence[int], extra_bytes: int = 0) -> None:
    """Refuse a set of `count` (C, H, W) images before any of it is decoded."""
    need, memory = 3 * count * math.prod(shape) + extra_bytes, ram()  # loading copies twice
    if count > MAX_IMAGES:
        raise BadInput(f"{name} has {count:,} images; use at most {MAX_IMAGES:,}")
    if not SMALLEST <= min(shape[1:]) <= max(shape[1:]) <= MAX_SIDE:
        problem = f"has images of {shape[1]}x{shape[2]}, not {SMALLEST} to {MAX_SIDE} pixels a side"
        raise BadInput(f"{name} {problem}; resize them with, say, --image-size 32")
    if need > memory:
        problem = f"needs {need / 2**30:.1f} GiB of memory, and there are {memory / 2**30:.1f}"
        raise BadInput(f"{name} {problem}; use fewer images or a smaller --image-size")
