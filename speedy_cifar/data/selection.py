"""Which images of a set a run trains on and is scored on."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speedy_cifar.data.sets import Data
from speedy_cifar.data.splits import hold_out_rows, keys_of, order_of, stratified
from speedy_cifar.messages import BadInput


class Images(NamedTuple):
    """With a run's code, settings, precision and seed, these are its identity."""

    data: Data  # what it trains and is scored on
    fingerprint: str
    trained: Tensor  # for each image of `data`, its row in the set as the caller gave it
    scored: Tensor
    given: Data  # the whole set

    @property
    def id(self) -> list[Any]:
        """The fingerprint is of bytes and numbers, so it takes the shape and the names as well."""
        return [self.fingerprint, list(self.data.train_images.shape[1:]), list(self.data.classes)]

    @property
    def paths(self) -> list[str]:
        """The file of each id that `trained` may hold; empty if the images were not files."""
        given = self.given
        if not given.rows or not given.train_paths:
            return list(given.train_paths)
        paths = [*given.train_paths, *given.test_paths]
        return [paths[place] for place in torch.cat(given.rows).argsort().tolist()]

    def are_those_of(self, record: dict[str, Any]) -> bool:
        return self.id == [record.get(key) for key in ("data_hash", "image_shape", "classes")]


def _fingerprint(keys: Sequence[tuple[bytes, bytes]]) -> str:
    return hashlib.sha256(b"".join(image + label for image, label in sorted(keys))).hexdigest()[:16]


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


def identify(data: Data, h: dict[str, Any], indices: Any = None) -> Images:
    """Which images a run with these settings has."""
    images, labels, test = data.train_images, data.train_labels, data[2:4]
    train_rows, test_rows = data.rows or (torch.arange(len(labels)), torch.arange(len(test[1])))
    keys = keys_of(images, labels)
    rows, scored = order_of(keys), test_rows
    if h["validation"]:  # first, so that leaving rows out does not move it
        rows, held = hold_out_rows(rows, keys, labels, h["validation"])
        test, scored = (images[held], labels[held]), train_rows[held]
        if len({image for image, _ in keys}) < len(keys):
            keys = [*keys, (b"copies together", b"")]  # stored runs without this mark may leak
    if indices is not None:
        given = len(train_rows) + (len(test_rows) if data.rows else 0)
        rows = rows.repeat_interleave(_repeats(indices, given)[train_rows][rows])
    if h["subset"] < 1 and len(rows):
        rows = rows[stratified(labels[rows], h["subset"])]
    if len(rows) < 2 or not len(scored):
        way_out = "add some" if indices is None else "give more indices"
        raise BadInput(f"too few images to train and score; {way_out}, or lower --validation")
    if data.in_order:
        rows = rows.sort().values
    split = Data(images[rows], labels[rows], *test, data.classes, data.name)
    test_keys = keys_of(*test)
    return Images(
        data=split.noting(levels=data.levels),
        fingerprint=_fingerprint(keys) + _fingerprint(test_keys),
        trained=train_rows[rows],
        scored=scored,
        given=data,
    )


def select(data: Data, h: dict[str, Any]) -> tuple[Data, str]:
    """What a run sees, and its fingerprint."""
    return identify(data, h)[:2]
