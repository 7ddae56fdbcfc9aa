# ---- Which folders are splits, and which are classes ---------------------------------------------

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from speedy.data.errors import BadInput
from speedy.data.pictures import _composed, _Labelled
from speedy.data.split_names import _is_plain_split, _split_of
from speedy.speed.basics import say

_Folder = tuple[str, ...]  # one that holds images, as the names that lead down to it
_UNLABELLED = re.compile(r"(?i)(\b|_)(pred(ict(ions?)?)?|unlabell?ed)(\b|_)")


def _names_at(level: int, folders: Iterable[_Folder]) -> set[str]:
    return {folder[level] for folder in folders if len(folder) > level}


def _first_fork(folders: Collection[_Folder], level: int = 0) -> int:
    """A folder with none beside it only wraps the set. This is the first level that has several."""
    while len(_names_at(level, folders)) == 1:
        level += 1
    return level


def _by_level(folders: Iterable[_Folder], level: int) -> dict[_Folder, str]:
    return {folder: folder[level] for folder in folders if len(folder) > level}


def _split_folders(folders: set[_Folder], top: int) -> dict[str, dict[_Folder, str]]:
    """For each split that has class folders, their classes. Empty if the set has no splits."""
    below: dict[_Folder, set[_Folder]] = defaultdict(set)
    for folder in folders:
        named = [i for i in range(top, len(folder)) if _split_of(folder[i])]
        if named:
            below[folder[: named[0] + 1]].add(folder)
    # A split's own classes are at its first fork. One to score on may have too few to show that.
    own = {s: _by_level(inside, _first_fork(inside, len(s))) for s, inside in below.items()}
    training = [split for split in own if own[split] and _split_of(split[-1]) == "train"]
    nearest = [split for split in training if len(split) == min(map(len, training))]
    if len({split[:-1] for split in nearest}) != 1:  # none; or one in each class, or each version
        return {}
    classes = {name for split in nearest for name in own[split].values()}
    matching = {}
    for split in below.keys() - training:  # so find its level by the training classes' names
        levels = range(len(split), max(map(len, below[split])))
        for level in [n for n in levels if classes & _names_at(n, below[split])][:1]:
            matching[split] = _by_level(below[split], level)
    # With nothing to be scored on, "train" beside other folders may be the vehicle.
    others = folders - {folder for inside in below.values() for folder in inside}
    beside = {name for name in _names_at(top, others) if not _UNLABELLED.search(name)}
    if beside and not matching:
        alike = len(beside) == 1 or classes & _names_at(top + 1, others)
        if not (alike and any(_is_plain_split(split[top]) for split in nearest)):
            return {}
    kept = {split: own[split] for split in training} | (matching or own)
    return {"/".join(split[top:]): kept[split] for split in kept if kept[split]}


def _warn_of_deeper_folders(name: object, classes: dict[_Folder, str], level: int) -> None:
    inside: dict[str, set[str]] = defaultdict(set)
    for folder, label in classes.items():
        inside[label].update(folder[level + 1 : level + 2])
    label, first = max(inside.items(), key=lambda item: (len(item[1]), item[0]))
    taken, deeper = ", ".join(sorted(inside)[:5]), ", ".join(sorted(first)[:5])
    if len(first) > 1 and all(names == first for names in inside.values()):
        problem = f"{taken} are taken as the classes, but each holds {deeper}"
        say(f"{name}: {problem}. If either are splits, arrange them as train/CLASS and test/CLASS.")
    elif len(first) > 1:
        say(f"{name}: {taken} are taken as the classes, not the level below ({label}: {deeper}).")


def _labelled_folders(pictures: Collection[PurePath], path: Path) -> _Labelled:
    """Empty if there are no class folders."""
    composed = functools.cache(lambda names: tuple(map(_composed, names)))
    parents = {file: composed(file.parts[len(path.parts) : -1]) for file in pictures}
    folders = set(parents.values())
    top = _first_fork(folders)
    splits = _split_folders(folders, top)
    if not splits:
        names = _names_at(top, folders)
        kinds = {_split_of(name) for name in names if not _UNLABELLED.search(name)}
        only_splits = None not in kinds and (len(kinds) > 1 or any(map(_is_plain_split, names)))
        splits = {} if only_splits or not names else {"train": _by_level(folders, top)}
    for split in [split for split in splits if _split_of(split) == "train"][:1]:
        _warn_of_deeper_folders(path, splits[split], _first_fork(splits[split]))
    return {
        split: {file: classes[folder] for file, folder in parents.items() if folder in classes}
        for split, classes in splits.items()
    }


def _no_classes(path: Path) -> BadInput:
    way_out = "put each class's images in a folder, or add a .csv of names and labels"
    return BadInput(f"{path} has no class folders; {way_out}")
