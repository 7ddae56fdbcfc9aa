# ---- Ordering and splitting a set. The short file takes this section along -----------------------

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedy.recipe.data import Data
from speedy.recipe.settings import Hyp


def _keys(images: Tensor, labels: Tensor) -> list[tuple[bytes, bytes]]:
    """Each image's hash and label. In their order, a run does not depend on its files' order."""
    pairs = zip(images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist(), strict=True)
    return [(hashlib.sha256(image).digest(), b"%d" % label) for image, label in pairs]


def _order(keys: Sequence[Any]) -> Tensor:
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)


def stratified(labels: Tensor, share: float) -> Tensor:
    """A mask of `share` of each class. Its seed is fixed, so every run gets the same images."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]  # shuffled within each class
    mask = torch.zeros(len(labels), dtype=torch.bool)
    for members in order.split(labels.bincount().tolist()):
        mask[members[: max(1, round(share * len(members)))]] = True
    return mask


def _hold_out_rows(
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


def _split(
    data: Data, h: Hyp, keys: Sequence[Any], rows: Tensor, repeats: Tensor | None = None
) -> tuple[Data, Tensor, Tensor]:
    """What a run trains and is scored on, and which of `rows` (or of the test set) those are."""
    images, labels = data.train_images, data.train_labels
    scored, test = torch.arange(len(data.test_labels)), (data.test_images, data.test_labels)
    if h["validation"]:  # first, so that leaving rows out does not move it
        rows, scored = _hold_out_rows(rows, keys, labels, h["validation"])
        test = images[scored], labels[scored]
    if repeats is not None:
        rows = rows.repeat_interleave(repeats[rows])
    if h["subset"] < 1 and len(rows):
        rows = rows[stratified(labels[rows], h["subset"])]
    return Data(images[rows], labels[rows], *test, data.classes, data.name), rows, scored
