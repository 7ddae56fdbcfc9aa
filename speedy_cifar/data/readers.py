"""Choosing a listed set's reader, by what it holds."""

import contextlib
from pathlib import Path, PurePath

from speedy_cifar.data.folders import no_classes
from speedy_cifar.data.formats.cifar import cifars_among, read_cifar
from speedy_cifar.data.formats.found import Found
from speedy_cifar.data.formats.numpy_files import arrays_in
from speedy_cifar.data.interpretations import decided, readings_of
from speedy_cifar.data.listing import (
    ARCHIVE_FILE,
    TABLE_FILE,
    Files,
    list_files,
    path_below,
    without_pattern,
)
from speedy_cifar.data.named_arrays import from_arrays
from speedy_cifar.data.pictures import (
    Labelled,
    from_pictures,
    only_pictures,
    refuse_twins,
    without_masks,
)
from speedy_cifar.data.sets import Data, Request
from speedy_cifar.data.split_names import split_of
from speedy_cifar.messages import BadInput, blame, say


def from_found(found: Found, name: str, request: Request) -> Data:
    for note in found.notes:
        say(note)
    if found.source:  # the reader has chosen a column already
        say(f"{name}: the labels are {found.source}.")
        request = request._replace(labels=None)
    if found.arrays:
        data = from_arrays(dict(found.arrays), name, request, found.classes)
    else:
        splits: Labelled = {}
        for row in found.rows:
            splits.setdefault(row.split, {})[row.name] = row.label
        if len(splits) == 1:  # a lone file is the whole set, whatever it is called
            splits = {"train": splits.popitem()[1]}
        files = {row.name: row.opener for row in found.rows}
        data = from_pictures(files, splits, name, request, found.classes)
    return data.noting(labels_from=found.source) if found.source else data


def _read_archive(packed: list[PurePath], path: Path, request: Request) -> Data:
    if len(packed) > 1:
        raise BadInput(f"{path} holds several sets; give --data one, such as {packed[0]}")
    return read_path(Path(packed[0]), request)


def _read_folders(files: Files, path: Path, request: Request) -> Data:
    """Images that class folders or a table label, or the other formats."""
    pictures = without_masks(only_pictures(files), request.ending)
    readings = readings_of(files, pictures, path, request)
    if not readings:
        if path.is_dir() and (packed := [file for file in files if ARCHIVE_FILE.search(file.name)]):
            return _read_archive(packed, path, request)  # what lies beside it is no dataset
        tables = [f for f in files if TABLE_FILE.search(f.name) and f.suffix.lower() != ".txt"]
        if pictures and tables and request.labels != "folders":
            problem = f"{path} has no class folders, and {tables[0].name} labels none of its images"
            raise BadInput(f"{problem}; give it a column of their file names, and one of labels")
        if pictures or request.labels == "folders":
            raise no_classes(path)
        raise BadInput(f"{path} holds no images, arrays or Parquet files; check --data")
    reading = decided(path, readings)
    if reading.found:
        return from_found(reading.found, str(path), request)
    refuse_twins(path, reading.labels)
    listed = {file: opener for file, opener in files.items() if file not in reading.tables}
    data = from_pictures(listed, reading.splits, str(path), request)
    return data.noting(labels_from=reading.source)


def read_listed(files: Files, path: Path, request: Request) -> Data:
    """`files` are those of the folder or archive `path`."""
    with blame(path), contextlib.ExitStack() as stack:
        cifars = cifars_among(files)
        if len({layout[0] for _, layout in cifars}) > 1:
            raise BadInput(f"{path} holds CIFAR-10 and CIFAR-100; give --data the folder of one")
        if cifars:
            if request.labels:
                raise BadInput(f"{path} is CIFAR, whose labels are fixed; leave out --labels")
            folder, (classes, parts, meta) = cifars[0]
            if request.only_scored and not any(folder / part in files for part in parts[:-1]):
                parts = parts[-1:]
            return read_cifar(files, folder, (classes, parts, meta), request)
        if path.is_file() and path not in files and any(file.suffix == ".npy" for file in files):
            arrays = arrays_in({path_below(path, file): opener for file, opener in files.items()})
            return from_arrays(arrays, str(path), request)
        packed = [file for file in files if ARCHIVE_FILE.search(file.name)]
        if path.is_dir() and packed and all(f.parent == path or f in packed for f in files):
            splits = {split_of(path_below(path, file)) for file in packed}
            tables = any(file.suffix.lower() in (".csv", ".tsv") for file in files)
            zips = [file for file in packed if file.suffix != ".npz"]
            if "train" in splits and (len(packed) > 1 or (zips and tables)):  # a file a split
                files = {file: opener for file, opener in files.items() if file not in zips}
                for file in zips:
                    with blame(file):
                        files |= list_files(Path(file), stack)
            else:
                return _read_archive(packed, path, request)
        return _read_folders(files, path, request)


def read_path(path: Path, request: Request) -> Data:
    path, ending = without_pattern(path)
    with blame(path), contextlib.ExitStack() as stack:
        return read_listed(list_files(path, stack), path, request._replace(ending=ending))
