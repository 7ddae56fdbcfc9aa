"""What the tables beside some pictures say of their labels and splits, as Kaggle's sets have it."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from speedy_cifar.data.formats.found import Opener, naming
from speedy_cifar.data.split_names import split_of
from speedy_cifar.data.tables.columns import (
    MISSING,
    Column,
    candidates,
    chosen,
    is_of_splits,
    no_such_column,
    refuse_captions,
    splits_of,
    the_one,
    tidied,
)
from speedy_cifar.data.tables.names import Pictures, folded, whole
from speedy_cifar.data.tables.sheet import read_sheet
from speedy_cifar.messages import Refusal

_NO_LABELS = re.compile("(?i)submission|readme|licen[cs]e|boxes")  # though they may name pictures
_GUESSES = re.compile(r"(?i)(\b|_)(predict|preds?(\b|_)|submit)")
OF_LABELS = re.compile("(?i)label|class|truth")
_MASKS = re.compile("(?i)masks|trimaps|segmentations|thumbnails")  # namesakes of the pictures


class Labelling(NamedTuple):
    labels: dict[PurePath, str]
    stated: dict[PurePath, str]  # the split of each picture that a table gives one
    splits: dict[PurePath, str]  # of every picture: that, or else its folder's
    source: str  # where the labels are from, in words
    column: str  # what --labels would call it
    headed: bool  # a heading or the table's name suggests labels
    doubt: Refusal | None  # if so, `labels` are only one of the readings
    notes: list[str]
    tables: set[PurePath]  # those that are about the pictures


class _Table(NamedTuple):
    name: str
    numbers: list[int]  # of its rows' lines
    files: list[PurePath | None]
    splits: list[str | None]
    columns: list[Column]
    candidates: list[Column]
    notes: list[str]

    @property
    def rank(self) -> int:
        return max(column.rank for column in self.candidates)


def _table(
    path: PurePath,
    opener: Opener,
    pictures: Pictures,
    wanted: str | None,
    classes: set[str],
    homes: set[PurePath],
) -> _Table | None:
    name = "/".join(path.parts[len(pictures.root.parts) :])
    # The table's path may name its split, but a class's folder, such as `test tube`, does not.
    own = split_of(path.name if path.parent in homes else name)
    may_be_a_list = bool(split_of(name)) and not OF_LABELS.search(path.name)
    if not (sheet := read_sheet(path, opener, pictures, may_be_a_list)):
        return None
    kinds, others, notes = splits_of(sheet.others, wanted)
    splits = [kind or own for kind in kinds or [None] * len(sheet.numbers)]
    rows = zip(sheet.files.values, splits, strict=True)
    files = [pictures.find(cell, split, path) for cell, split in rows]
    if wanted:
        found = chosen(others, wanted)
    else:  # of pictures outside the class folders, a column that names those folders is the label
        outside = not any(file in pictures.classed for file in files)
        found = candidates(others, classes if outside else ())
    notes = [f"{path}: {note}." for note in notes]
    return _Table(name, sheet.numbers, files, splits, sheet.others, found, notes)


def _surest(tables: list[_Table]) -> list[_Table]:
    """Beside a heading that means labels, a table with none has only other facts.

    So has one that says something else of the same pictures under a looser heading.
    """
    tables = [table for table in tables if table.rank] or tables
    best = {file: t.rank for t in sorted(tables, key=lambda t: t.rank) for file in t.files if file}
    return [t for t in tables if any(best[file] == t.rank for file in t.files if file)]


def _labels(tables: list[_Table], notes: list[str]) -> dict[PurePath, str]:
    labels: dict[PurePath, str] = {}
    sources: dict[PurePath, str] = {}
    for table in tables:
        left = []
        rows = zip(table.numbers, table.files, table.candidates[0].values, strict=True)
        for number, file, label in rows:
            if file is None or label.lower() in MISSING:
                left.append(number)
            elif whole(earlier := labels.setdefault(file, label)) == whole(label):
                sources.setdefault(file, table.name)
            else:
                problem = f"line {number} of {table.name} labels {file.name} {label!r}"
                way_out = "remove one, or choose a column with --labels"
                raise Refusal(f"{problem}, and {sources[file]} has {earlier!r}; {way_out}")
        if left:
            problem = f"{len(left):,} lines lack an image or label, as line {left[0]}"
            notes.append(f"{table.name}: {problem}.")
    return labels


def _stated(tables: list[_Table]) -> dict[PurePath, str]:
    """What any line holds out does not train, as a table of all rows may be called train."""
    stated: dict[PurePath, str] = {}
    training: dict[str, set[PurePath]] = {}
    for table in tables:
        for file, split in zip(table.files, table.splits, strict=True):
            if file and split and stated.get(file, "train") == "train":
                stated[file] = split
            if file and split == "train":
                training.setdefault(table.name, set()).add(file)
    folds = [name for name, files in training.items() if {stated[f] for f in files} != {"train"}]
    if len(folds) > 1 and training[folds[0]] != training[folds[1]]:
        raise Refusal(f"{folds[0]} and {folds[1]} split the set differently; keep one's tables")
    return stated


def read_labels(
    files: Mapping[PurePath, Opener],
    images: dict[PurePath, Opener],
    root: PurePath,
    wanted: str | None,
    classed: Mapping[PurePath, tuple[str, str]],
) -> Labelling:
    """`classed` has the split and class that folders give. With any, a bad table is passed over."""
    stems = {file.stem for file in images if not _MASKS.fullmatch(file.parent.name)}
    masks = {file for file in images if _MASKS.fullmatch(file.parent.name) and file.stem in stems}
    images = {file: opener for file, opener in images.items() if file not in masks}
    pictures = Pictures(images, root, {f: classed[f][0] for f in classed})
    classes, homes = {label for _, label in classed.values()}, {file.parent for file in classed}
    tables, notes = [], []
    for path, opener in files.items():
        try:
            with naming(path):
                if not _NO_LABELS.search(path.name):
                    table = _table(path, opener, pictures, wanted, classes, homes)
                    tables += [table] if table else []
        except ValueError as error:
            if wanted or not classed or OF_LABELS.search(path.name):
                raise
            notes.append(f"A table is not used: {error}.")
    for table in [table for table in tables if _GUESSES.search(table.name)]:
        if classed or len(tables) > 1:
            tables.remove(table)
            notes.append(f"{table.name} is taken for guesses; if it has true labels, rename it.")
    if len(tables) == 1 and not (tables[0].candidates or classed or wanted):
        # With no other labels, a column that looked like splits, as is_valid, can only be those.
        for column in candidates(tables[0].columns)[:1]:
            if not is_of_splits(column):
                return read_labels(files, images, root, column.heading, {})
    notes += [note for table in tables for note in table.notes]
    return _gathered(tables, pictures, wanted, notes)


def _gathered(
    tables: list[_Table], pictures: Pictures, wanted: str | None, notes: list[str]
) -> Labelling:
    used = [table for table in tables if table.candidates]
    if wanted and tables and not used:
        raise no_such_column(wanted, [c for table in tables for c in table.columns])
    used = used if wanted else _surest(used)
    forms = {folded(table.candidates[0].heading): table for table in used}
    if wanted and len(forms) > 1 and not all(any(table.splits) for table in forms.values()):
        a, b, *_ = (f"{t.candidates[0].heading!r} of {t.name}" for t in forms.values())
        raise Refusal(f"--labels {wanted} means both the column {a} and {b}; move one table away")
    headed = any(table.rank or OF_LABELS.search(table.name) for table in used)
    column = used[0].candidates[0].heading if used else ""
    names = ", ".join(table.name for table in used[:3]) + ", ..." * (len(used) > 3)
    source = f"the column {column!r} of {names}"
    labels, doubt = {file: "" for table in used for file in table.files if file}, None
    try:
        for table in used:
            with naming(table.name):
                the_one(table.candidates)
        labels = tidied(_labels(used, notes), wanted)
        if not (wanted or pictures.classed or any(table.rank for table in used)):
            refuse_captions(source, list(labels.values()))
    except Refusal as error:
        doubt = error
    try:
        stated = _stated(tables)
    except Refusal as error:
        if not pictures.classed:
            raise
        stated = {}
        notes.append(f"No table's split is used: {error}.")
    splits, paths = pictures.split | stated, {pictures.root / table.name for table in tables}
    return Labelling(labels, stated, splits, source, column, headed, doubt, notes, paths)
