"""The ways to read a set. If two give different labels or splits, the user chooses."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from speedy_cifar.data.arrays import as_number
from speedy_cifar.data.folders import EXTRAS, STORES, labelled_folders, made_of
from speedy_cifar.data.formats import read_formats
from speedy_cifar.data.listing import DATA_FILE, TABLE_FILE, Files, path_below
from speedy_cifar.data.named_arrays import sort_arrays
from speedy_cifar.data.pictures import Labelled
from speedy_cifar.data.sets import SMALLEST, Request
from speedy_cifar.data.split_names import SPLITS, split_of
from speedy_cifar.data.tables.columns import like_classes
from speedy_cifar.data.tables.labelling import OF_LABELS, read_labels
from speedy_cifar.messages import BadInput, Refusal, quietly, say

_OF_A_PROJECT = re.compile("(?i)docs?|documentation|src|assets|notebooks")  # a repository's folders
_OF_CODE = ".py .ipynb .rst .toml .js .c .cpp .m .R .sh".split()


class _Reading(NamedTuple):
    source: str  # where its labels are from
    way: str  # what chooses it
    splits: Labelled = {}  # of pictures; or else
    found: Any = None  # what a reader of another format returned
    note: str | None = None
    tables: Collection[PurePath] = ()  # those that were read for it

    @property
    def labels(self) -> dict[PurePath, str]:
        return {file: label for split in self.splits.values() for file, label in split.items()}


def decided(path: Path, readings: list[_Reading]) -> _Reading:
    if len(readings) > 1:
        ways = "; or ".join(f"from {reading.source}, with {reading.way}" for reading in readings)
        raise BadInput(f"the labels of {path} can be read in different ways; take them {ways}")
    if readings[0].note:
        say(readings[0].note)
    return readings[0]


def _is_shelf(name: str) -> bool:
    """A folder that may only store pictures, as images_part_1, batch2 and test do."""
    words = "|".join([STORES, EXTRAS, "part|batch|folder", *SPLITS.values()])
    return made_of(name, words) or bool(
        re.search(r"(?i)(images|imgs)[-_ ]?(part)?[-_ ]?\d+$", name)
    )


def _are_stores(classes: set[str]) -> bool:
    """Whether these names are unlikely to be classes, and not merely a `part` or a `batch`."""
    of_images = any(_is_shelf(name) and re.search("(?i)im(a?ge|g)", name) for name in classes)
    return of_images or {"train", "test"} <= set(map(split_of, filter(_is_shelf, classes)))


def _read_tables(
    tables: Files, pictures: Files, path: Path, folders: _Reading, request: Request
) -> Any:
    """What they say of labels and splits; None if the class folders must do without them."""
    classes = set(folders.labels.values())
    only_shelves = all(map(_is_shelf, classes))
    classed: dict[PurePath, tuple[Any, str]] = {}
    if request.labels == "folders" or not (only_shelves or _are_stores(classes)):
        for split, labels in folders.splits.items():
            kind = split_of(split)
            classed |= {file: (kind, label) for file, label in labels.items()}
    try:
        column = None if request.labels == "folders" else request.labels
        table = read_labels(tables, pictures, path, column, classed)
    except (ValueError, ModuleNotFoundError) as error:
        needed = only_shelves and not isinstance(error, ModuleNotFoundError)
        needed |= not request.labels and any(OF_LABELS.search(file.name) for file in tables)
        if needed or not classes or request.labels not in (None, "folders"):
            raise
        say(f"No table is used: {error}")
        return None
    for note in table.notes:
        say(note)
    return table


def _from_rows(table: Any, files: Iterable[PurePath], trains: bool) -> Labelled:
    """A table that gives every test image one class is a form to fill in, and has no answers."""
    splits: Labelled = defaultdict(dict)
    for file in files:
        if split_of(table.splits[file]):
            splits[table.splits[file]][file] = table.labels[file]
    for split in splits.keys() - {"train"} if trains or "train" in splits else ():
        first, *others = splits[split].values()
        if others and set(others) == {first}:
            say(f"A table calls every {split} image {first!r}, so those are not scored on.")
            del splits[split]
    return splits


def _split_by_table(folders: _Reading, table: Any, path: Path, request: Request) -> Labelled:
    """The pictures of class folders, with those moved that a table holds out."""
    kinds = {file: split_of(split) for split, files in folders.splits.items() for file in files}
    held = {file: kind for file, kind in table.stated.items() if file in kinds and kind != "train"}
    moved = {file: kind for file, kind in held.items() if kind != kinds[file]}
    of_folders = set(map(split_of, folders.splits))
    if clashes := [file for file, kind in moved.items() if kind in of_folders]:
        if request.labels == "folders":
            return folders.splits
        file, way_out = clashes[0], "go by the folders with --labels folders, or move it"
        problem = f"{file} is in {kinds[file]} by its folder, and in {moved[file]} by a table"
        raise BadInput(f"the splits of {path} can be read in two ways: {problem}; {way_out}")
    only_listed = moved and "train" in table.stated.values()  # if a table lists those that train
    splits: Labelled = defaultdict(dict)
    for split, labels in folders.splits.items():
        for file, label in labels.items():
            unlisted = only_listed and kinds[file] == "train" and file not in table.stated
            if split_of(kind := moved.get(file, split)) and not unlisted:
                splits[kind][file] = label
    return splits


def _with_table(folders: _Reading, table: Any, path: Path, request: Request) -> _Reading:
    """Class folders, in the splits that tables give, and with any test images that those label."""
    splits, classed = dict(_split_by_table(folders, table, path, request)), folders.labels
    lacking = {"test", "val"} - set(map(split_of, splits))
    loose = [file for file in table.labels if file not in classed and table.splits[file] in lacking]
    known = set(map(as_number, classed.values()))
    if loose and table.doubt:
        say(f"No table's labels are used: {table.doubt}")
    elif loose and known.isdisjoint(as_number(table.labels[file]) for file in loose):
        say(f"No class folder is named by {table.source}, so it is not used.")
    elif classed and (added := _from_rows(table, loose, trains=True)):
        splits |= added
        folders = folders._replace(source=f"{folders.source}, and to score on {table.source}")
    return folders._replace(splits=splits, tables=table.tables)


def _disagree(pairs: list[tuple[str, str]], classes: set[str]) -> bool:
    """Of (folder, label) pairs. A table may rename the classes, but not after other folders."""
    known = {as_number(name.casefold()) for name in classes}
    same = {(as_number(folder.casefold()), as_number(label.casefold())) for folder, label in pairs}
    one_to_one = len(same) == len({a for a, _ in same}) == len({b for _, b in same})
    return not one_to_one or any(label in known and label != folder for folder, label in same)


def _folders_or_table(
    folders: _Reading, table: Any, path: Path, request: Request
) -> list[_Reading]:
    """Class folders are the classes, unless a table of labels says otherwise."""
    classed = folders.labels
    pairs = [(classed[file], label) for file, label in table.labels.items() if file in classed]
    training = [file for file in table.labels if table.splits[file] == "train"]
    classes = set(classed.values())
    differs = bool(pairs) and bool(table.doubt or _disagree(pairs, classes))
    has_more = sum(file not in classed for file in training) > len(classed)
    is_wanted = table.labels and (request.labels or not classed)
    if request.labels == "folders" or not (differs or has_more or is_wanted):
        return [_with_table(folders, table, path, request)]

    covered = {folder for folder, _ in pairs}
    in_stores = all(map(_is_shelf, covered)) and any(made_of(name, STORES) for name in covered)
    shelves = in_stores or all(map(_is_shelf, classes))
    signs = shelves + _are_stores(classes) + table.headed  # any two: the folders are no classes
    table_wins = request.labels or not classed or signs > 1
    # With no headings, nothing says that a column of repeated values holds only other facts.
    unheaded = table.column.isdecimal() and (table.doubt or like_classes([*table.labels.values()]))
    if not (table_wins or shelves or table.headed or unheaded):
        say(f"The class folders are the labels, not {table.source}; to take that, give --labels.")
        return [_with_table(folders, table, path, request)]
    if table.doubt:
        raise Refusal(f"{table.doubt}{'; or use --labels folders' * bool(classed)}")
    splits = _from_rows(table, table.labels, trains=False)
    by_table = _Reading(table.source, f"--labels {table.column!r}", splits, tables=table.tables)
    by_table = by_table._replace(note=f"{path}: the labels are {table.source}.")
    return [by_table] if table_wins else [folders, by_table]


def _images_in(found: Any, path: Path) -> int:
    with quietly():
        splits = sort_arrays(found.arrays, str(path))[0] if found.arrays else {}
    return len(found.rows) + sum(found.arrays[s["x"]].shape[0] for s in splits.values() if s)


def _folders_or_foreign(
    folders: _Reading, foreign: Files, path: Path, request: Request
) -> list[_Reading]:
    """Arrays beside class folders are mostly a copy or a cache; but the folders may be figures."""
    try:
        found = read_formats(foreign, path, request)
        larger = _images_in(found, path) > len(folders.labels)
    except (ValueError, ModuleNotFoundError):
        return [folders]
    by_files = _Reading(
        path_below(path, next(iter(foreign))), "those files in a folder alone", found=found
    )
    extras = [made_of(name, f"{EXTRAS}|{STORES}") for name in set(folders.labels.values())]
    if request.labels or all(extras) or (larger and any(extras)):
        return [by_files]
    return [folders, by_files] if larger else [folders]


def _has_long_lines(opener: Any) -> bool:
    """As a table of pixels does, with at least the 81 numbers of the smallest image in one."""
    with opener() as file:
        lines = file.read(2**20).replace(b"\0", b"").splitlines()
    return any(len(re.findall(rb"\d+", line)) >= SMALLEST**2 for line in lines[:100])


def _is_a_project(files: Files, folders: _Reading) -> bool:
    """A name proves nothing, as notebooks can be photographed too. A repository also has code."""
    named = any(map(_OF_A_PROJECT.fullmatch, set(folders.labels.values())))
    depths = {label: len(file.parts) for file, label in folders.labels.items()}
    has_code = any(file.suffix in _OF_CODE for file in files)
    return named and (has_code or len(set(depths.values())) > 1)


def readings_of(files: Files, pictures: Files, path: Path, request: Request) -> list[_Reading]:
    """All that remain once names, headings and --labels have had their say."""
    stems = {file.stem for file in pictures}  # a file named like a picture is only about that one
    others = {f: files[f] for f in files if DATA_FILE.search(f.name) and f.stem not in stems}
    tables = {file: opener for file, opener in others.items() if TABLE_FILE.search(file.name)}
    foreign = {file: opener for file, opener in others.items() if file not in tables}
    splits, deeper, note = labelled_folders(pictures, path)
    classes = sorted({label for split in splits.values() for label in split.values()})
    names = ", ".join(classes[:3])
    folders = _Reading(f"the class folders (as {names})", "--labels folders", splits, note=note)
    table = _read_tables(tables, pictures, path, folders, request) if tables and pictures else None
    readings = _folders_or_table(folders, table, path, request) if table else [folders]
    readings = [reading for reading in readings if reading.splits]
    if request.labels == "folders" or (table and table.labels and request.labels):
        return readings
    if not readings:
        pixels = {f: tables[f] for f in tables if f.suffix.lower() != ".jsonl"}
        if own := foreign or {f: pixels[f] for f in pixels if _has_long_lines(pixels[f])}:
            return [_Reading("its files", "", found=read_formats(own, path, request))]
    elif [reading.way for reading in readings] == [folders.way]:
        readings = _folders_or_foreign(readings[0], foreign, path, request) if foreign else readings
        if request.labels and not readings[0].found:
            raise BadInput(
                f"no table in {path} has a column {request.labels!r}; try --labels folders"
            )
        if deeper and not readings[0].found:
            readings.append(_Reading(f"the folders in {deeper.name}", f"--data {deeper}"))
        elif not readings[0].found and _is_a_project(files, folders):
            readings.append(_Reading("a folder inside this project", "--data and that folder"))
    return readings
