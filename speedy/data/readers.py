# ---- Choosing a set's reader ---------------------------------------------------------------------

from __future__ import annotations

import contextlib
from pathlib import Path

from speedy.data.arrays import Levels, Size
from speedy.data.cifar import CIFARS, read_cifar
from speedy.data.errors import BadInput, blame
from speedy.data.files import _ARCHIVE, _FOREIGN, _TABLE, Files, _below, list_files
from speedy.data.folders import _no_classes
from speedy.data.formats import _from_found, _read_foreign
from speedy.data.npz import read_npz
from speedy.data.old_readings import _OLD_READINGS
from speedy.data.pictures import _from_pictures, _only_pictures
from speedy.data.readings import _decided, _Reading, _readings
from speedy.data.selection import _USUALLY, _How, _noted
from speedy.data.split_names import _split_of
from speedy.recipe.data import Data


def _old_reading(files: Files, pictures: Files, path: Path, how: _How) -> list[_Reading]:
    source = f"the reading of release {how.release}"
    if splits := pictures and _OLD_READINGS[str(how.release)](files, pictures, path):
        return [_Reading(source, "", splits)]
    foreign = {f: files[f] for f in files if _FOREIGN.search(f.name) and not _TABLE.search(f.name)}
    foreign = {f: foreign[f] for f in foreign if f.suffix.lower() not in (".h5", ".hdf5", ".bin")}
    return [_Reading(source, "", found=_read_foreign(foreign, path, how))] if foreign else []


def read_folders(
    files: Files, path: Path, size: Size, levels: Levels = None, how: _How = _USUALLY
) -> Data:
    """Images that class folders or a table label, or the other formats."""
    pictures = _only_pictures(files)
    readings = (_old_reading if how.release else _readings)(files, pictures, path, how)
    if not readings:
        tables = [f for f in files if _TABLE.search(f.name) and f.suffix.lower() != ".txt"]
        if pictures and tables and how.labels != "folders":
            problem = f"{path} has no class folders, and {tables[0].name} labels none of its images"
            raise BadInput(f"{problem}; give it a column of their file names, and one of labels")
        if pictures or how.labels == "folders":
            raise _no_classes(path)
        raise BadInput(f"{path} holds no images, arrays or Parquet files; check --data")
    reading = _decided(path, readings)
    if reading.found:
        return _from_found(reading.found, str(path), size, levels, how)
    listed = {file: opener for file, opener in files.items() if file not in reading.tables}
    data = _from_pictures(listed, reading.splits, str(path), size, levels, how)
    return _noted(data, labels_from=reading.source)


def read_path(path: Path, size: Size, levels: Levels = None, how: _How = _USUALLY) -> Data:
    """Tell by what it holds which reader a folder or an archive needs."""
    with blame(path), contextlib.ExitStack() as stack:
        files = list_files(path, stack)
        cifars = [(f.parent, layout) for layout in CIFARS for f in files if f.name in layout[1]]
        if len({layout[0] for _, layout in cifars}) > 1:
            raise BadInput(f"{path} holds CIFAR-10 and CIFAR-100; give --data the folder of one")
        if cifars:
            if how.labels:
                raise BadInput(f"{path} is CIFAR, whose labels are fixed; leave out --labels")
            folder, (classes, parts, meta) = cifars[0]
            if how.only_scored and not any(folder / part in files for part in parts[:-1]):
                parts = parts[-1:]
            return read_cifar(files, folder, (classes, parts, meta), size)
        if path.is_file() and path not in files and any(file.suffix == ".npy" for file in files):
            return read_npz(files, path, size, levels, how)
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
                return read_path(Path(packed[0]), size, levels, how)
        return read_folders(files, path, size, levels, how)
