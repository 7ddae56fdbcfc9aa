"""Knowing images by their content, and holding some out."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedy_cifar.data.sets import Data

UNKNOWN = 0  # among the hashes of a net's training images, this stands for any that are not known


def short_hash(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _digests(images: Tensor) -> list[bytes]:
    return [hashlib.sha256(x).digest() for x in images.permute(0, 2, 3, 1).contiguous().numpy()]


def keys_of(images: Tensor, labels: Tensor) -> list[tuple[bytes, bytes]]:
    """Each image's hash and label. In their order, a run does not depend on its files' order."""
    return list(zip(_digests(images), (b"%d" % label for label in labels.tolist()), strict=True))


def pixel_hashes(images: Tensor) -> list[int]:
    """Of uint8 images (N, C, H, W), whatever format and layout they came in."""
    return [short_hash(digest) for digest in _digests(images)]


def hashes_of(keys: Sequence[Any], sources: Tensor | None) -> Tensor:
    """(N, 3): of each image's pixels as they are now, and then its two `Data.sources`."""
    own = torch.tensor([short_hash(image) for image, _ in keys], dtype=torch.int64)[:, None]
    return own if sources is None else torch.cat([own, sources], 1)


def order_of(keys: Sequence[Any]) -> Tensor:
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)


def _by_class(labels: Tensor) -> Sequence[Tensor]:
    """Each class's places, shuffled. The seed is fixed, so every run gets the same order."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())


def stratified(labels: Tensor, share: float) -> Tensor:
    """A mask of `share` of each class."""
    mask = torch.zeros(len(labels), dtype=torch.bool)
    for members in _by_class(labels):
        mask[members[: max(1, round(share * len(members)))]] = True
    return mask


def hold_out_rows(
    keys: Sequence[Any], labels: Tensor, share: float, barred: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows that train and those held out. Copies stay together, and `barred` rows train."""
    rows, groups = order_of(keys), defaultdict(list)
    for row in rows.tolist():
        groups[keys[row][0]].append(row)
    copies, is_barred = list(groups.values()), barred.tolist()
    held = torch.zeros(len(keys), dtype=torch.bool)
    for members in _by_class(labels[[group[0] for group in copies]]):
        of_class = [copies[place] for place in members.tolist()]
        if len(of_class) < 2:  # a lone image trains
            continue
        wanted, taken = share * sum(map(len, of_class)), 0
        # One image with many copies, such as a blank frame, must not fill the held-out set. Other
        # images make up for it, but they give at most twice their own share.
        largest = max(wanted / 4, statistics.median_low(map(len, of_class)))
        usual = [group for group in of_class if len(group) <= largest]
        wanted = min(wanted, 2 * share * sum(map(len, usual)))
        for group in usual:
            fits = not taken or round(wanted) - taken > len(group) / 2
            if fits and not any(is_barred[row] for row in group):
                held[group], taken = True, taken + len(group)
    return rows[~held[rows]], rows[held[rows]]


def with_a_tenth_held_out(
    images: Tensor, labels: Tensor, sources: Tensor, classes: list[str], name: str, seen: Any = ()
) -> Data:
    """`seen` are the hashes of images that a net has already trained on."""
    keys = keys_of(images, labels)
    kept, held = hold_out_rows(keys, labels, 0.1, is_among(hashes_of(keys, sources), seen))
    data = Data(images[kept], labels[kept], images[held], labels[held], classes, name)
    return data.noting(rows=(kept, held), sources=(sources[kept], sources[held]), unsplit=True)


def is_among(hashes: Tensor, others: Any) -> Tensor:
    return torch.isin(hashes, torch.as_tensor(others, dtype=torch.int64)).any(1)
