# ---- How the releases labelled pictures. Only the runs that they stored are read this way --------

from __future__ import annotations

import os
import re
from pathlib import Path, PurePath

from speedy.data.files import Files, _below
from speedy.data.folders import _labelled_folders
from speedy.data.formats import _by_split, _formats
from speedy.data.pictures import _Labelled
from speedy.data.split_names import _is_plain_split, _split_of


def _as_1e4843c(files: Files, pictures: Files, path: Path) -> _Labelled:
    """The first level with several folders has the classes, or the plainly named splits."""
    depth = len(PurePath(os.path.commonpath({file.parent for file in pictures})).parts)
    below = {file: file.parts[depth:-1] for file in pictures if file.parts[depth:-1]}
    splits: _Labelled = {}
    for file, (top, *inside) in below.items():
        if inside and _is_plain_split(top):
            splits.setdefault(top, {})[file] = inside[0]
    return splits or {"train": {file: folders[0] for file, folders in below.items()}}


def _as_bdd57f2(files: Files, pictures: Files, path: Path) -> _Labelled:
    """Tables label what class folders do not; or all, if one folder is named like a shelf."""
    found = _labelled_folders(pictures, path, as_released=True).splits
    shelf = r"(?i)test|(train_?)?(images?|imgs?|part|batch)([-_ ]?(part|\d+))*"
    classes = {label for split in found.values() for label in split.values()}
    shelves = not found or any(re.fullmatch(shelf, label) for label in classes)
    labelled = set() if shelves else {file for split in found.values() for file in split}
    tables = {f: files[f] for f in files if f.suffix.lower() in (".csv", ".tsv", ".txt")}
    tables = {f: tables[f] for f in tables if shelves or _split_of(_below(path, f)) != "train"}
    loose = {file: opener for file, opener in pictures.items() if file not in labelled}
    if not tables or not loose or (len(found) > 1 and not shelves):
        return found
    try:
        read = _by_split(_formats("a table").read_tables(tables, loose, path, _split_of).rows)
    except (ValueError, ModuleNotFoundError):
        return found
    if shelves and read:
        return read
    return found | {split: rows for split, rows in read.items() if _split_of(split) != "train"}


_OLD_READINGS = {"bdd57f2": _as_bdd57f2, "1e4843c": _as_1e4843c}
