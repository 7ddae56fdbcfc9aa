# ---- Choosing a set's reader ---------------------------------------------------------------------

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from speedy.data.arrays import MAX_IMAGES, Levels, Size
from speedy.data.cifar import CIFARS, read_cifar
from speedy.data.errors import BadInput, blame
from speedy.data.files import _ARCHIVE, _FOREIGN, _TABLE, Files, _below, list_files
from speedy.data.folders import _labelled_folders, _no_classes
from speedy.data.npz import _from_arrays, read_npz
from speedy.data.pictures import _from_pictures, _Labelled, _only_pictures
from speedy.data.split_names import _split_of
from speedy.recipe.data import Data
from speedy.speed.basics import say
from speedy_formats._npy import _npy

# A folder such as test or images_part_1 is taken for a class only if no table says better.
_SHELF = re.compile(r"(?i)test|(train_?)?(images?|imgs?|part|batch)([-_ ]?(part|\d+))*")


def _formats(what: object) -> Any:
    """The readers of other people's formats. A lone copy of this file does not have them."""
    try:
        import speedy_formats
    except ModuleNotFoundError as error:
        way_out = 'in a clone of speedy-cifar, run pip install ".[formats]"'
        raise BadInput(f"reading {what} needs the package speedy_formats; {way_out}") from error
    return speedy_formats


def _from_found(found: Any, name: str, size: Size, levels: Levels) -> Data:
    """What a reader of speedy_formats returned: arrays, or a row for each picture."""
    if found.arrays:
        return _from_arrays(found.arrays, name, size, levels, found.classes)
    files, splits = {row.name: row.opener for row in found.rows}, _by_split(found)
    if len(splits) == 1:  # a lone file is the whole set, whatever it is called
        splits = {"train": splits.popitem()[1]}
    return _from_pictures(files, splits, name, size, levels, found.classes)


def _by_split(found: Any) -> _Labelled:
    for note in found.notes:
        say(note)
    splits: _Labelled = defaultdict(dict)
    for row in found.rows:
        splits[row.split][row.name] = row.label
    return splits


def _from_tables(files: Files, pictures: Files, found: _Labelled, path: Path) -> _Labelled:
    """Labels for the splits that class folders do not give."""
    tables = {file: opener for file, opener in files.items() if _TABLE.search(file.name)}
    if not tables:
        return found
    classes = {label for split in found.values() for label in split.values()}
    shelves = not found or any(_SHELF.fullmatch(label) for label in classes)
    labelled = set() if shelves else {file for split in found.values() for file in split}
    tables = {f: tables[f] for f in tables if shelves or _split_of(_below(path, f)) != "train"}
    loose = {file: opener for file, opener in pictures.items() if file not in labelled}
    if not tables or not loose or (len(found) > 1 and not shelves):
        return found
    try:
        formats = _formats(f"a table of labels, such as {next(iter(tables))},")
        read = _by_split(formats.read_tables(tables, loose, path, _split_of))
    except (ValueError, ModuleNotFoundError) as error:
        if not found:
            raise
        say(f"No table is used: {error}")  # the class folders are enough
        return found
    if shelves and read:
        return read
    return found | {split: rows for split, rows in read.items() if _split_of(split) != "train"}


def read_folders(files: Files, path: Path, size: Size, levels: Levels = None) -> Data:
    """Images that class folders or a table label; and where there are none, the other formats."""
    pictures = _only_pictures(files)
    by_folder = _labelled_folders(pictures, path)
    found = _from_tables(files, pictures, by_folder, path)
    if found:
        listed = files if found == by_folder else pictures  # a table that was read is not skipped
        return _from_pictures(listed, found, str(path), size, levels)
    foreign = [f for f in files if _FOREIGN.search(f.name) and not _TABLE.search(f.name)]
    if foreign:
        named = {_below(path, file) or file.name: files[file] for file in foreign}
        read = _formats(foreign[0]).read_files(named, MAX_IMAGES, _npy)
        return _from_found(read, str(path), size, levels)
    if pictures:
        raise _no_classes(path)
    raise BadInput(f"{path} holds no images, arrays or Parquet files; check --data")


def read_path(path: Path, size: Size, levels: Levels = None) -> Data:
    """Tell by what it holds which reader a folder or an archive needs."""
    with blame(path), contextlib.ExitStack() as stack:
        files = list_files(path, stack)
        cifars = [(f.parent, layout) for layout in CIFARS for f in files if f.name in layout[1]]
        if len({layout[0] for _, layout in cifars}) > 1:
            raise BadInput(f"{path} holds CIFAR-10 and CIFAR-100; give --data the folder of one")
        if cifars:
            return read_cifar(files, *cifars[0], size)
        if path.is_file() and path not in files and any(file.suffix == ".npy" for file in files):
            return read_npz(files, path, size, levels)
        packed = [file for file in files if _ARCHIVE.search(file.name)]
        if path.is_dir() and packed and all(f.parent == path or f in packed for f in files):
            splits = {_split_of(_below(path, file)) for file in packed}
            tables = any(file.suffix.lower() in (".csv", ".tsv") for file in files)
            zips = [file for file in packed if file.suffix != ".npz"]
            if "train" in splits and (len(packed) > 1 or (zips and tables)):  # a file a split
                for file in zips:
                    with blame(file):
                        files |= list_files(Path(file), stack)
                    del files[file]
            elif len(packed) > 1:
                raise BadInput(f"{path} holds several sets; give --data one, such as {packed[0]}")
            else:
                return read_path(Path(packed[0]), size, levels)
        return read_folders(files, path, size, levels)
