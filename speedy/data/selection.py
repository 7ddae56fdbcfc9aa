# ---- Which data a run has ------------------------------------------------------------------------

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speedy.data.errors import BadInput
from speedy.data.splits import _hold_out_rows, _keys, _order, _split
from speedy.recipe.data import Data
from speedy.recipe.settings import Hyp


class _How(NamedTuple):
    """Which reading of a set is wanted."""

    labels: str | None = None  # a column or an array, or "folders"
    release: str | None = None  # read it as that release did, for the runs that it stored
    only_scored: bool = False  # nothing will train on it, so it needs no training split


_USUALLY = _How()


class _Noted(Data):
    """`Data`, with what its loading found out. These are not fields, as people unpack those."""

    rows: tuple[Tensor, Tensor] | None = None  # if we split it: each part's rows in what was given
    levels: Sequence[float] = ()  # if its pixels were stretched: the values that became 0 and 255
    unstretched: Callable[[], Data] | None = None  # reads it again without that
    version_1 = False  # split it as the first release did, with no regard for copies of an image
    how = _USUALLY
    labels_from: str | None = None  # in words
    train_paths: Sequence[str] = ()  # of each image, if it was a file
    test_paths: Sequence[str] = ()

    def _replace(self, **changes: Any) -> Any:  # type: ignore[misc]
        kept: dict[str, Any] = {"levels": self.levels}
        if changes.keys() <= {"name"}:
            kept |= {"labels_from": self.labels_from}
        if not {"train_images", "test_images"} & changes.keys():
            kept |= {"train_paths": self.train_paths, "test_paths": self.test_paths}
        return _noted(Data(*self)._replace(**changes), **kept)


def _noted(data: Data, **notes: Any) -> _Noted:
    noted = _Noted(*data)
    vars(noted).update(getattr(data, "__dict__", {}) | notes)
    return noted


class Images(NamedTuple):
    """Which images a run has. With its settings, precision and seed, this is its identity."""

    data: Data  # what it trains and is scored on
    fingerprint: str
    trained: Tensor  # for each image of `data`, its row in the set as the caller gave it
    scored: Tensor
    scored_by_content: Tensor  # the same rows, in an order that the files' order cannot change
    given: Data  # the whole set, in the reading that this is of
    note: str | None  # for the user, if that reading is an old one

    @property
    def id(self) -> list[Any]:
        """The fingerprint is of bytes and numbers, so it takes the shape and the names as well."""
        return [self.fingerprint, list(self.data.train_images.shape[1:]), list(self.data.classes)]

    @property
    def paths(self) -> list[str]:
        """The file of each id that `trained` may hold; empty if the images were not files."""
        given = _noted(self.given)
        if not given.rows or not given.train_paths:
            return list(given.train_paths)
        paths = [*given.train_paths, *given.test_paths]
        return [paths[place] for place in torch.cat(given.rows).argsort().tolist()]

    def are_those_of(self, record: dict[str, Any]) -> bool:
        return self.id == [record.get(key) for key in ("data_hash", "image_shape", "classes")]


def _fingerprint(keys: Sequence[tuple[bytes, bytes]]) -> str:
    return hashlib.sha256(b"".join(image + label for image, label in sorted(keys))).hexdigest()[:16]


def _all_distinct(count: int) -> list[tuple[int]]:
    return [(row,) for row in range(count)]


def _with_a_tenth_held_out(
    images: Tensor, labels: Tensor, classes: list[str], name: str, version_1: bool = False
) -> Data:
    keys = _keys(images, labels)
    copies = _all_distinct(len(keys)) if version_1 else keys
    kept, held = _hold_out_rows(_order(keys), copies, labels, 0.1)
    data = Data(images[kept], labels[kept], images[held], labels[held], classes, name)
    return _noted(data, rows=(kept, held))


def _whole(data: Data) -> tuple[Tensor, Tensor]:
    return torch.cat(data[0:4:2]), torch.cat(data[1:4:2])


_OLD_SPLIT = (
    "The stored runs have an older reading of this set: copies of an image may be on both sides of "
    "its split, or 16-bit images dim. Further runs keep that split; a new --out mends it."
)


def _as_version_1(data: Data) -> Data:
    """The set as the first release had it, for the runs that it stored."""
    data = _noted(data)
    if data.unstretched:
        with contextlib.suppress(BadInput):  # then that release could not read it
            data = _noted(data.unstretched())
    if data.rows:
        again = _with_a_tenth_held_out(*_whole(data), data.classes, data.name, version_1=True)
        data = _noted(again, how=data.how, labels_from=data.labels_from)
    return _noted(data, version_1=True, rows=None)


def _repeats(indices: Any, count: int) -> Tensor:
    """Rows, or a mask of them -> how many times each of `count` rows is asked for."""
    indices = indices.cpu() if torch.is_tensor(indices) else indices
    rows = np.asarray(sorted(indices) if isinstance(indices, set) else indices)
    if rows.dtype == bool and rows.shape == (count,):
        rows = rows.nonzero()[0]
    elif rows.shape == (count,) and count > 2 and np.isin(rows, (0, 1)).all():
        problem = f"indices has a 0 or a 1 for each of the {count:,} rows, so it names only two"
        raise BadInput(f"{problem}; for a mask, pass booleans")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not ((0 <= rows) & (rows < count)).all():
        raise BadInput(f"indices must be rows from 0 to {count - 1}, or a mask of {count} booleans")
    return torch.from_numpy(rows.astype(np.int64)).bincount(minlength=count)


def identify(data: Data, h: Hyp, indices: Any = None, first_release: bool = False) -> Images:
    """Which images a run with these settings has; or had, if the first release made it."""
    data = _as_version_1(data) if first_release else data
    own_rows = torch.arange(len(data.train_labels)), torch.arange(len(data.test_labels))
    noted = _noted(data)
    train_rows, test_rows = noted.rows or own_rows
    given = len(train_rows) + (len(test_rows) if noted.rows else 0)
    repeats = None if indices is None else _repeats(indices, given)[train_rows]
    keys = _keys(data.train_images, data.train_labels)
    copies = _all_distinct(len(keys)) if noted.version_1 else keys
    split, trained, scored = _split(data, h, copies, _order(keys), repeats)
    if len(trained) < 2 or not len(scored):
        way_out = "add some" if indices is None else "give more indices"
        raise BadInput(f"too few images to train and score; {way_out}, or lower --validation")
    if h["validation"] and len({key[0] for key in copies}) < len(copies):
        keys = [*keys, (b"copies together", b"")]  # the first release split this set otherwise
    test_keys = _keys(split.test_images, split.test_labels)
    scored = (train_rows if h["validation"] else test_rows)[scored]
    return Images(
        data=_noted(split, levels=noted.levels),
        fingerprint=_fingerprint(keys) + _fingerprint(test_keys),
        trained=train_rows[trained],
        scored=scored,
        scored_by_content=scored[_order(test_keys)],
        given=data,
        note=_OLD_SPLIT if first_release else None,
    )


def select(data: Data, h: Hyp) -> tuple[Data, str]:
    """What a run sees, and its fingerprint."""
    return identify(data, h)[:2]


def _runs_on(data: Data, h: Hyp, records: list[Any]) -> tuple[list[Any], Images | None]:
    """The stored runs that had this set, and how. Its old reading is made only if it is needed."""
    for first_release in (False, True):
        with contextlib.suppress(BadInput):  # other data may be too small for the runs' split
            images = identify(data, h, first_release=first_release)
            if found := list(filter(images.are_those_of, records)):
                return found, images
    return [], None
