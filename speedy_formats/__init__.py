"""Readers of other people's formats, for speedy-cifar's main.py. See docs/data.md.

A reader takes files that are already listed, and returns arrays that are not yet loaded, or a row
for each picture. Choosing splits, decoding and the limits are main.py's. Bad input is a ValueError.
"""

from collections.abc import Callable

from speedy_formats import idx, matlab, numpy_files, parquet
from speedy_formats.dataset import read_datasets
from speedy_formats.found import Array, Found, Opener, naming
from speedy_formats.table import read_tables

__all__ = ["read_datasets", "read_files", "read_tables"]


def read_files(files: dict[str, Opener], most: int, npy: Callable[[Opener], Array]) -> Found:
    """`files` are named by their paths within the set. `npy` is main.py's reader of one array."""
    tables = {name: opener for name, opener in files.items() if name.lower().endswith(".parquet")}
    if tables:
        return parquet.read(tables, most)
    arrays: dict[str, Array] = {}
    for name, opener in files.items():
        with naming(name):
            if name.lower().endswith((".npy", ".npz")):
                arrays |= numpy_files.read(name, opener, npy)
            elif name.lower().endswith(".mat"):
                arrays |= matlab.read(name, opener)
            else:
                arrays |= idx.read(name, opener)
    if not arrays:
        raise ValueError("it holds no arrays")
    return Found(arrays=arrays)
