"""A set of images, how one is asked for, and how large it may be."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from speedy_cifar.messages import BadInput, escaped

Size = tuple[int, ...] | None  # (H, W) to resize to
# The two values of 16-bit or float pixels that become 0 and 255. None finds them for the set, and
# () means the usual ones: 0 to 1, 0 to 255, or in an image file 0 to 65535.
Levels = Sequence[float] | None
MAX_IMAGES, MAX_SIDE = 5_000_000, 1024
SMALLEST = 9  # pixels a side: the whitening takes one, and three pools halve the rest
_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Request(NamedTuple):
    size: Size = None
    levels: Levels = None
    labels: str | None = None  # a column or an array, or "folders"
    only_scored: bool = False  # nothing will train on it, so it needs no training split
    ending: str = ""  # only pictures whose names end in this are used
    script: Any = None  # the script that reads CIFAR-10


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
    # For each part, two hashes of each image (N, 2): of its pixels before any resizing, and of its
    # values as they were stored, which 16-bit pixels need, since their levels depend on the set.
    sources: Sequence[Any] = (None, None)
    levels: Sequence[float] = ()  # if its pixels were stretched: the values that became 0 and 255
    labels: str | None = None  # as the request chose them
    labels_from: str | None = None  # in words
    train_paths: Sequence[str] = ()  # of each image, if it was a file
    test_paths: Sequence[str] = ()
    in_order = False  # CIFAR-10's own files keep their order, as they do in the script alone
    is_cifar = False  # or a part of it; `identify` finds out
    scale: Any = None  # each colour's mean and std, if the script's loading chose its own
    left_out = 0  # test images that have been removed as copies of training images
    loaded_by: Any = None  # the script's loader, if the images depend on the run's settings

    def noting(self, **notes: Any) -> "Data":
        data = Data(*self)
        vars(data).update(vars(self) | notes)
        return data

    def _replace(self, **changes: Any) -> Any:  # type: ignore[misc]
        kept = ["levels", "is_cifar"]
        if changes.keys() <= {"name"}:
            kept += ["labels_from"]
        if not {"train_images", "test_images"} & changes.keys():
            kept += ["train_paths", "test_paths", "in_order", "sources", "unsplit", "scale"]
            kept += ["rows"] if self.train_paths else []
        return super()._replace(**changes).noting(**{key: getattr(self, key) for key in kept})


def first_classes(classes: Sequence[str]) -> str:
    """Most misreadings of a set show here. A name's control characters do not reach the screen."""
    names = [name if name == escaped(name) else repr(name) for name in map(str, classes[:10])]
    return f"{len(classes):,} classes: {', '.join(names)}{', ...' if len(classes) > 10 else ''}"


def _cgroup_limits() -> Iterator[Path]:
    """The files that limit this process's memory: those of its own cgroup and of all above it."""
    for line in _CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)  # version 2 names no controller
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                yield _CGROUP_ROOT / controllers / folder.relative_to("/") / name


def ram() -> float:
    """Bytes that the machine has, or the container or the job if that is less."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):  # each system tells only some
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for file in _cgroup_limits():
            with contextlib.suppress(OSError, ValueError):  # it may be absent, or say "max"
                limits.append(int(file.read_text()))
    return min(limits)


def check_room(name: object, count: int, shape: Sequence[int], extra_bytes: int = 0) -> None:
    """Refuse a set of `count` (C, H, W) images before any of it is decoded."""
    # Loading copies the bytes twice, and a run scales them to floats of four bytes each.
    need, memory = 6 * count * math.prod(shape) + extra_bytes, ram()
    if count > MAX_IMAGES:
        raise BadInput(f"{name} has {count:,} images; use at most {MAX_IMAGES:,}")
    if not SMALLEST <= min(shape[1:]) <= max(shape[1:]) <= MAX_SIDE:
        problem = f"has images of {shape[1]}x{shape[2]}, not {SMALLEST} to {MAX_SIDE} pixels a side"
        raise BadInput(f"{name} {problem}; resize them with, say, --image-size 32")
    if need > memory:
        problem = f"needs {need / 2**30:.1f} GiB of memory, and there are {memory / 2**30:.1f}"
        raise BadInput(f"{name} {problem}; use fewer images or a smaller --image-size")
