"""A reader for each format.

It takes files that are already listed, and returns arrays that are not yet loaded, or a row for
each picture. An optional library is imported only when its format is met.
"""

import re
from pathlib import Path

from speedy_cifar.data.formats import hdf5, idx, matlab, numpy_files, parquet, pixel_table, stl10
from speedy_cifar.data.formats.found import Array, Found, Opener, naming
from speedy_cifar.data.listing import Files, path_below
from speedy_cifar.data.sets import Request
from speedy_cifar.messages import Refusal


def _ending_in(suffixes: str | tuple[str, ...], files: dict[str, Opener]) -> dict[str, Opener]:
    return {name: opener for name, opener in files.items() if name.lower().endswith(suffixes)}


def _upright(found: Found) -> Found:
    """EMNIST's IDX and CSV files hold each image column by column."""

    def turned(array: Array) -> Array:
        return array._replace(load=lambda: array.load().swapaxes(1, 2))

    own = {
        name: turned(array)
        for name, array in found.arrays.items()
        if re.search(r"(?i)(^|/)emnist-[^/]*(images|\.csv/.*)$", name)
        and array.shape[1:3] == (28, 28)
    }
    notes = ["EMNIST's files hold their images transposed; they are turned upright."] * bool(own)
    return found._replace(arrays={**found.arrays, **own}, notes=[*found.notes, *notes])


def _arrays(files: dict[str, Opener]) -> dict[str, Array]:
    mats = _ending_in("_32x32.mat", files)
    svhn = all(map(matlab.is_like_svhn, mats, mats.values()))  # the splits agree
    arrays: dict[str, Array] = {}
    for name, opener in files.items():
        with naming(name):
            match name.lower().rpartition(".")[2]:
                case "npy" | "npz":
                    arrays |= numpy_files.read(name, opener)
                case "mat":
                    arrays |= matlab.read(name, opener, svhn and name in mats)
                case "h5" | "hdf5":
                    arrays |= hdf5.read(name, opener)
                case "bin":
                    arrays |= stl10.read(name, opener)
                case _:
                    arrays |= idx.read(name, opener)
    return arrays


def read_formats(listed: Files, path: Path, request: Request) -> Found:
    files = {path_below(path, file) or file.name: opener for file, opener in listed.items()}
    if shards := _ending_in(".parquet", files):
        return parquet.read(shards, request, lone_file=path in listed)
    tables = _ending_in((".csv", ".tsv", ".txt"), files)
    if others := {name: opener for name, opener in files.items() if name not in tables}:
        found = Found(arrays=_arrays(others))
    else:
        found = pixel_table.read(tables, request, lone_file=path in listed)
    if not found.arrays:
        raise Refusal(f"it holds no {'arrays' if others else 'labelled images'}; check --data")
    return _upright(found)
