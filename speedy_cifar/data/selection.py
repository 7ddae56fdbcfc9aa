"""Which images of a set a run trains on and is scored on."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.data.near_copies import near_copies
from speedy_cifar.data.sets import Data
from speedy_cifar.data.splits import (
    hashes_of,
    hold_out_rows,
    is_among,
    keys_of,
    order_of,
    stratified,
    with_a_tenth_held_out,
)
from speedy_cifar.messages import BadInput

# The hashes of the first image in each of CIFAR-10's six files. A set that has one is from there.
_OF_CIFAR10 = [3715961329228070654, 4911880629958507738, 3824686454697651405]
_OF_CIFAR10 += [3240155712483092527, -3246327749134875156, 314976361344491732]
_FAR: dict[Any, Tensor] = {}  # masks of test images that are no near copies, kept for the next run


class Images(NamedTuple):
    """With a run's code, settings, precision and seed, these are its identity."""

    data: Data  # what it trains and is scored on
    fingerprint: str
    trained: Tensor  # for each image of `data`, its row in the set as the caller gave it
    scored: Tensor
    given: Data  # the whole set
    hashes: Tensor  # of the images that it trains on
    left_out: int  # test images that are not scored, as the net will have trained on them

    @property
    def id(self) -> list[Any]:
        """The fingerprint is of bytes and numbers, so it takes the shape and the names as well."""
        return [self.fingerprint, list(self.data.train_images.shape[1:]), list(self.data.classes)]

    @property
    def paths(self) -> list[str]:
        """The file of each id; empty if the images were not files."""
        return [*self.given.train_paths, *self.given.test_paths]

    @property
    def facts(self) -> dict[str, Any]:
        """For a record."""
        data, given = self.data, self.given
        return {
            "data": data.name,
            "data_hash": self.fingerprint,
            "classes": data.classes,
            "train_examples": len(data.train_labels),
            "test_examples": len(data.test_labels),
            "left_out": self.left_out,
            "image_shape": list(data.train_images.shape[1:]),
            "levels": list(given.levels),
            "labels": given.labels,
            "labels_from": given.labels_from,
        }

    def are_those_of(self, record: dict[str, Any]) -> bool:
        return self.id == [record.get(key) for key in ("data_hash", "image_shape", "classes")]


def fingerprint_of(keys: Sequence[tuple[bytes, bytes]]) -> str:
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


def _is_cifar100(data: Data) -> bool:
    return len(data.classes) == 100 and data.classes[:3] == ["apple", "aquarium_fish", "baby"]


def fair_to_score(data: Data, hashes: Tensor, seen: Tensor) -> Tensor:
    """A mask of the test images, by their `hashes`, that are not among those `seen` in training."""
    fair = ~is_among(hashes, seen)
    if _is_cifar100(data) and len(fair) == 10_000 and fair.sum() >= 9950:
        return torch.ones_like(fair)  # it has a few copies, and everyone scores it whole
    return fair


def _is_official(data: Data, test_hashes: Tensor) -> bool:
    """Whether the test set is CIFAR's whole one, which published scores are of."""
    is_cifar = _is_cifar100(data) or bool(is_among(test_hashes, _OF_CIFAR10[5:]).any())
    return is_cifar and len(test_hashes) == 10_000


def _split_again(data: Data, seen: Tensor) -> Data:
    """A set that has grown gets another held-out tenth, which must have none of those `seen`."""
    if not is_among(hashes_of(keys_of(*data[2:4]), data.sources[1]), seen).any():
        return data
    images, labels = torch.cat(data[0:4:2]), torch.cat(data[1:4:2])
    ids = torch.cat(data.rows) if data.rows else torch.arange(len(labels))
    sources = torch.cat(list(data.sources))
    again: Any = with_a_tenth_held_out(images, labels, sources, data.classes, data.name, seen)
    return again.noting(rows=tuple(ids[part] for part in again.rows))


def identify(data: Data, h: dict[str, Any], indices: Any = None, seen: Any = ()) -> Images:
    """Which images a run with these settings has. Its net has trained on those `seen` already."""
    given, seen = data, torch.as_tensor(seen, dtype=torch.int64)
    if data.unsplit and len(seen) and not h["validation"]:
        data = _split_again(data, seen)
    images, labels, test_images, test_labels = data[:4]
    ids, scored = data.rows or (torch.arange(len(labels)), torch.arange(len(test_labels)))
    count = len(ids) + (len(scored) if data.rows else 0)
    keys = keys_of(images, labels)
    hashes = hashes_of(keys, data.sources[0])
    is_cifar = data.is_cifar or _is_cifar100(data) or bool(is_among(hashes, _OF_CIFAR10).any())
    if h["validation"]:  # first, so that leaving rows out does not move it
        rows, held = hold_out_rows(keys, labels, h["validation"], is_among(hashes, seen))
        test, scored, left_out = (images[held], labels[held]), ids[held], 0
        test_keys, test_hashes = [keys[row] for row in held.tolist()], hashes[held]
    else:
        test_keys = keys_of(test_images, test_labels)
        test_hashes = hashes_of(test_keys, data.sources[1])
        fair = fair_to_score(data, test_hashes, torch.cat([seen, hashes.flatten()]))
        is_cifar |= bool(is_among(test_hashes, _OF_CIFAR10).any())
        rows, test = order_of(keys), (test_images[fair], test_labels[fair])
        scored, test_hashes, left_out = scored[fair], test_hashes[fair], int((~fair).sum())
        test_keys = list(itertools.compress(test_keys, fair.tolist()))
    fingerprint = fingerprint_of(keys) + fingerprint_of(test_keys)
    if not _is_official(data, test_hashes):
        if (key := (fingerprint, hash(tuple(test_keys)), images.shape)) not in _FAR:
            _FAR[key] = ~near_copies(test[0], images[rows])
        far = _FAR[key]
        test, scored, test_hashes = (test[0][far], test[1][far]), scored[far], test_hashes[far]
        left_out += int((~far).sum())
    if not len(scored) and (left_out or len(seen)):
        way_out = "add new images" if len(seen) else "remove the copies, or use --validation"
        raise BadInput(f"the net trains on every image that could be scored, or a copy; {way_out}")
    if indices is not None:
        of_training_files = given.train_paths and np.shape(indices) == (len(given.train_paths),)
        repeats = _repeats(indices, len(given.train_paths) if of_training_files else count)
        rows = rows.repeat_interleave(F.pad(repeats, (0, count - len(repeats)))[ids][rows])
    if h["subset"] < 1 and len(rows):
        rows = rows[stratified(labels[rows], h["subset"])]
    if len(rows) < 2 or not len(scored):
        way_out = "add some" if indices is None else "give more indices"
        raise BadInput(f"too few images to train and score; {way_out}, or lower --validation")
    if data.in_order:
        rows = rows.sort().values
    split = Data(images[rows], labels[rows], *test, data.classes, data.name)
    split = split.noting(sources=(hashes[rows, 1:], test_hashes[:, 1:]))
    return Images(
        data=split.noting(levels=given.levels, in_order=given.in_order, is_cifar=is_cifar),
        fingerprint=fingerprint,
        trained=ids[rows],
        scored=scored,
        given=given,
        hashes=hashes[rows].unique(),
        left_out=left_out,
    )


def select(data: Data, h: dict[str, Any]) -> tuple[Data, str]:
    """What a run sees, and its fingerprint."""
    return identify(data, h)[:2]
