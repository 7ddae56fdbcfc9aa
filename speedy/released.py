# ---- Names that only programs written for earlier releases call ----------------------------------

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from speedy.data.files import Files
from speedy.data.folders import _labelled_folders, _no_classes
from speedy.data.pictures import _headers, _only_pictures, _refuse_unreadable
from speedy.data.selection import _fingerprint
from speedy.data.split_names import choose_splits
from speedy.data.splits import _hold_out_rows, _keys, _order
from speedy.recipe.data import Data
from speedy.recipe.settings import Hyp
from speedy.speed.basics import say
from speedy.training.battery import _finished


def by_content(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, str]:
    """The set in an order that its files' order cannot change, and its fingerprint."""
    keys = _keys(images, labels)
    order = _order(keys)
    return images[order], labels[order], _fingerprint(keys)


def hold_out(images: Tensor, labels: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kept, held = _hold_out_rows(torch.arange(len(labels)), _keys(images, labels), labels, share)
    return images[kept], labels[kept], images[held], labels[held]


def list_pictures(files: Files) -> tuple[dict[PurePath, tuple[int, int]], set[PurePath]]:
    """From their headers alone: each image's (H, W), and which are in colour."""
    problems: dict[Any, str] = {}
    sizes, coloured, _ = _headers(_only_pictures(files), problems)
    _refuse_unreadable(problems)
    return sizes, coloured


def sort_into_classes(pictures: Collection[PurePath], path: Path) -> list[dict[PurePath, str]]:
    """For the training split and any test split, each file's class."""
    found, _, note = _labelled_folders(pictures, path)
    if not found:
        raise _no_classes(path)
    if note:
        say(note)
    return [found[split] for split in choose_splits(path, found)]


def finished_runs(results: Path, data: Data, h: Hyp, precision: str) -> list[dict[str, Any]]:
    return _finished(results, data, h, precision)[0]
