"""Ordering a set by its content, and holding images out."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedy_cifar.data.sets import Data


def keys_of(images: Tensor, labels: Tensor) -> list[tuple[bytes, bytes]]:
    """Each image's hash and label. In their order, a run does not depend on its files' order."""
    pairs = zip(images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist(), strict=True)
    return [(hashlib.sha256(image).digest(), b"%d" % label) for image, label in pairs]


def order_of(keys: Sequence[Any]) -> Tensor:
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)


def stratified(labels: Tensor, share: float) -> Tensor:
    """A mask of `share` of each class. Its seed is fixed, so every run gets the same images."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]  # shuffled within each class
    mask = torch.zeros(len(labels), dtype=torch.bool)
    for members in order.split(labels.bincount().tolist()):
        mask[members[: max(1, round(share * len(members)))]] = True
    return mask


def hold_out_rows(
    rows: Tensor, keys: Sequence[Any], labels: Tensor, share: float
) -> tuple[Tensor, Tensor]:
    """`rows` as those that train and those held out. Copies of an image go where its first does."""
    firsts: dict[Any, int] = {}
    first_copy = torch.tensor([firsts.setdefault(keys[row][0], row) for row in rows.tolist()])
    distinct = torch.tensor(list(firsts.values()))
    kinds = labels[distinct]
    chosen = stratified(kinds, share) & (kinds.bincount() > 1)[kinds]  # a lone image trains
    held = torch.isin(first_copy, distinct[chosen])
    return rows[~held], rows[held]


def with_a_tenth_held_out(images: Tensor, labels: Tensor, classes: list[str], name: str) -> Data:
    keys = keys_of(images, labels)
    kept, held = hold_out_rows(order_of(keys), keys, labels, 0.1)
    data = Data(images[kept], labels[kept], images[held], labels[held], classes, name)
    return data.noting(rows=(kept, held))
