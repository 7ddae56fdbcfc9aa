"""Readers of other people's formats, for speedy-cifar's main.py. See docs/data.md.

A reader takes files that are already listed, and returns arrays that are not yet loaded, or a row
for each picture. Choosing splits, decoding and the limits are main.py's. Bad input is a ValueError.
"""

import re
from collections.abc import Callable

from speedy_formats import hdf5, idx, matlab, numpy_files, parquet, pixel_table, stl10
from speedy_formats.dataset import read_datasets
from speedy_formats.found import USUAL, Array, Found, Opener, Request, naming
from speedy_formats.labelling import read_labels
from speedy_formats.table import read_tables

__all__ = ["Request", "read_datasets", "read_files", "read_labels", "read_tables"]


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


def _arrays(
    files: dict[str, Opener], npy: Callable[[Opener], Array], as_released: bool
) -> dict[str, Array]:
    mats = _ending_in("_32x32.mat", files)
    svhn = as_released or all(map(matlab.is_like_svhn, mats, mats.values()))  # the splits agree
    arrays: dict[str, Array] = {}
    for name, opener in files.items():
        with naming(name):
            match name.lower().rpartition(".")[2]:
                case "npy" | "npz":
                    arrays |= numpy_files.read(name, opener, npy)
                case "mat":
                    arrays |= matlab.read(name, opener, svhn and name in mats)
                case "h5" | "hdf5":
                    arrays |= hdf5.read(name, opener)
                case "bin":
                    arrays |= stl10.read(name, opener)
                case _:
                    arrays |= idx.read(name, opener)
    return arrays


def read_files(
    files: dict[str, Opener], most: int, npy: Callable[[Opener], Array], request: Request = USUAL
) -> Found:
    """`files` are named by their paths within the set. `npy` is main.py's reader of one array."""
    if shards := _ending_in(".parquet", files):
        return parquet.read(shards, most, request)
    tables = _ending_in((".csv", ".tsv"), files)
    if others := {name: opener for name, opener in files.items() if name not in tables}:
        found = Found(arrays=_arrays(others, npy, request.as_released))
    else:
        found = pixel_table.read(tables, request)
    if not found.arrays:
        raise ValueError("it holds no arrays" if others else "it holds no labelled images")
    return found if request.as_released else _upright(found)
