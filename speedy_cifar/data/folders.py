"""Which folders are splits, and which are classes."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from speedy_cifar.data.pictures import Labelled, composed
from speedy_cifar.data.split_names import is_plain_split, split_of, words_of
from speedy_cifar.messages import BadInput

_Folder = tuple[str, ...]  # one that holds images, as the names that lead down to it
_UNLABELLED = re.compile(r"(?i)(\b|_)(pred(ict(ions?)?)?|unlabell?ed)(\b|_)")

# Words in the names of folders that are no classes: they hold a set's images, or lie beside it.
STORES = "images?|imgs?|photos|pictures|data|datasets?|jpe?g|png|files"
EXTRAS = "examples?|samples?|assets|figures|figs|docs?|previews?|thumbnails|plots|masks|extra"
EXTRAS += "|segmentations|annotations|holdout|all"
_FILLERS = f"{STORES}|set|split|folder|final|full|small|big|raw|clean|aug(mented)?|new|old|v"


def made_of(name: str, forms: str) -> bool:
    """Whether it has no words but those, as `images_2` has none but `images`."""
    words = words_of(name)
    return name.isascii() and bool(words) and all(re.fullmatch(forms, word) for word in words)


def _sure_splits(names: Collection[str]) -> list[bool]:
    """seg_train and seg_test share their other words, but a `train ticket` may be a thing."""
    rests = [
        [w for w in words_of(name) if not split_of(w) and not re.fullmatch(_FILLERS, w)]
        for name in names
    ]
    counts = Counter(map(tuple, rests))
    return [not rest or counts[tuple(rest)] > 1 for rest in rests]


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
        named = [i for i in range(top, len(folder)) if split_of(folder[i])]
        if named:
            below[folder[: named[0] + 1]].add(folder)
    # A split's own classes are at its first fork. One to score on may have too few to show that.
    own = {s: _by_level(inside, _first_fork(inside, len(s))) for s, inside in below.items()}
    training = [split for split in own if own[split] and split_of(split[-1]) == "train"]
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
    things = {name for name in beside if not made_of(name, EXTRAS)}
    if not any(_sure_splits([split[-1] for split in below])):
        strangers = not matching and any(own[split] for split in below.keys() - training)
        if things or strangers:
            return {}
    if beside and not matching:
        alike = len(things) <= 1 or classes & _names_at(top + 1, others)
        if not (alike and any(is_plain_split(split[top]) for split in nearest)):
            return {}
    kept = {split: own[split] for split in training} | (matching or own)
    return {"/".join(split[top:]): kept[split] for split in kept if kept[split]}


class _Folders(NamedTuple):
    splits: Labelled  # empty if there are no class folders
    deeper: PurePath | None = None  # one of those, which may as well be the whole set
    note: str | None = None  # on another reading, which the names make unlikely


def _other_level(path: Path, classes: dict[_Folder, str]) -> tuple[PurePath | None, str | None]:
    """Where the classes have folders inside, those might be the classes instead."""
    level = _first_fork(classes)
    inside: dict[str, set[str]] = defaultdict(set)
    for folder, label in classes.items():
        inside[label].update(folder[level + 1 : level + 2])
    label, first = max(inside.items(), key=lambda item: (len(item[1]), item[0]))
    if len(first) < 2:
        return None, None
    home = path.joinpath(*next(f for f in classes if classes[f] == label)[: level + 1])
    only_extras = all(made_of(other, f"{EXTRAS}|{STORES}") for other in inside.keys() - {label})
    all_alike = all(names == first for names in inside.values())
    rival = home if only_extras or all_alike or made_of(label, "data|datasets?") else None
    taken, deeper = ", ".join(sorted(inside)[:5]), ", ".join(sorted(first)[:5])
    problem = f"{taken} are taken as the classes, not the level below ({label}: {deeper})"
    return rival, f"{path}: {problem}. For those, give --data {home}."


def _unsplit(folders: set[_Folder], top: int) -> dict[str, dict[_Folder, str]]:
    """The classes are the first level with several folders, unless those are only splits."""
    names = _names_at(top, folders)
    in_use = [name for name in names if not _UNLABELLED.search(name)]
    kinds = set(map(split_of, in_use))
    sure = None not in kinds and all(_sure_splits(in_use))
    inner = _names_at(top + 1, folders)
    if "train" in inner and all(map(is_plain_split, inner)):  # cat/train, cat/test, dog/train...
        return {name: {f: f[top] for f in folders if f[top + 1 :][:1] == (name,)} for name in inner}
    if not (sure and (len(kinds) > 1 or any(map(is_plain_split, names)))):
        return {"train": _by_level(folders, top)} if names else {}
    if "train" in kinds:
        return {}
    below = {name: {f for f in folders if f[top : top + 1] == (name,)} for name in in_use}
    scored = {name: _by_level(own, _first_fork(own, top + 1)) for name, own in below.items()}
    return {name: classes for name, classes in scored.items() if classes}


def labelled_folders(pictures: Collection[PurePath], path: Path) -> _Folders:
    composed_all = functools.cache(lambda names: tuple(map(composed, names)))
    parents = {file: composed_all(file.parts[len(path.parts) : -1]) for file in pictures}
    folders = set(parents.values())
    top = _first_fork(folders)
    splits = _split_folders(folders, top) or _unsplit(folders, top)
    labelled = {
        split: {file: classes[folder] for file, folder in parents.items() if folder in classes}
        for split, classes in splits.items()
    }
    training = [split for split in splits if split_of(split) == "train"]
    if len(splits) > 1 and not any(_sure_splits([s.rpartition("/")[2] for s in splits])):
        problem = f"{' and '.join(splits)} are taken as splits"
        return _Folders(labelled, None, f"{path}: {problem}. If they are classes, rename them.")
    deeper, note = _other_level(path, splits[training[0]]) if training else (None, None)
    return _Folders(labelled, deeper if len(splits) == 1 else None, note)


def no_classes(path: Path) -> BadInput:
    way_out = "put each class's images in a folder, or add a .csv of names and labels"
    return BadInput(f"{path} has no class folders; {way_out}")
