# ---- Calling the readers of other people's formats -----------------------------------------------

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from speedy.data.arrays import MAX_IMAGES, Levels, Size
from speedy.data.errors import BadInput
from speedy.data.files import Files, _below
from speedy.data.npz import _from_arrays
from speedy.data.pictures import _from_pictures, _Labelled
from speedy.data.selection import _How, _noted
from speedy.data.split_names import _split_of
from speedy.recipe.data import Data
from speedy.speed.basics import say
from speedy_formats._npy import _npy


def _formats(what: object) -> Any:
    """A lone copy of this file does not have them."""
    try:
        import speedy_formats
    except ModuleNotFoundError as error:
        way_out = 'in a clone of speedy-cifar, run pip install ".[formats]"'
        raise BadInput(f"reading {what} needs the package speedy_formats; {way_out}") from error
    return speedy_formats


def _read_foreign(files: Files, path: Path, how: _How) -> Any:
    """Only their headers and labels, so far."""
    formats = _formats(next(iter(files)))
    named = {_below(path, file) or file.name: opener for file, opener in files.items()}
    request = formats.Request(how.labels, _split_of, bool(how.release), lone_file=path in files)
    return formats.read_files(named, MAX_IMAGES, _npy, request)


def _by_split(rows: Any) -> _Labelled:
    splits: _Labelled = defaultdict(dict)
    for row in rows:
        splits[row.split][row.name] = row.label
    return splits


def _from_found(found: Any, name: str, size: Size, levels: Levels, how: _How) -> Data:
    """What a reader returned: arrays, or a row for each picture."""
    for note in found.notes:
        say(note)
    if found.source:  # it has chosen a column already
        say(f"{name}: the labels are {found.source}.")
        how = how._replace(labels=None)
    if found.arrays:
        data = _from_arrays(found.arrays, name, size, levels, how, found.classes)
    else:
        files, splits = {row.name: row.opener for row in found.rows}, _by_split(found.rows)
        if len(splits) == 1:  # a lone file is the whole set, whatever it is called
            splits = {"train": splits.popitem()[1]}
        data = _from_pictures(files, splits, name, size, levels, how, found.classes)
    return _noted(data, labels_from=found.source) if found.source else data
