"""HDF5 files, whose datasets are named as the arrays of an .npz are."""

import functools
from importlib import import_module
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Opener, naming


def read(name: str, opener: Opener) -> dict[str, Array]:
    h5py, arrays = import_module("h5py"), {}

    def load(key: str) -> Any:
        with naming(name), opener() as stream, h5py.File(stream) as file:
            if h5py.check_string_dtype(file[key].dtype):
                return np.array(file[key].asstr("utf-8")[()], str)
            return file[key][()]

    def visit(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            array = Array(item.shape, item.dtype.itemsize, functools.partial(load, key))
            arrays[f"{name.rpartition('.')[0]}/{key}"] = array

    with opener() as stream, h5py.File(stream) as file:
        file.visititems(visit)
    return arrays
