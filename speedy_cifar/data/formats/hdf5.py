"""HDF5 files, whose datasets are named as the arrays of an .npz are."""

import functools
from importlib import import_module
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Opener, naming
from speedy_cifar.messages import Refusal


def read(name: str, opener: Opener) -> dict[str, Array]:
    h5py = import_module("h5py")
    arrays: dict[str, Array] = {}
    elsewhere: list[str] = []

    def load(key: str) -> Any:
        with naming(name), opener() as stream, h5py.File(stream) as file:
            if h5py.check_string_dtype(file[key].dtype):
                return np.array(file[key].asstr("utf-8")[()], str)
            return file[key][()]

    def visit(key: str, link: Any) -> None:
        item: Any = file[key] if isinstance(link, h5py.HardLink) else None
        is_array = isinstance(item, h5py.Dataset)
        if isinstance(link, h5py.ExternalLink) or (is_array and (item.is_virtual or item.external)):
            elsewhere.append(key)
        elif is_array and item.shape:
            array = Array(item.shape, item.dtype.itemsize, functools.partial(load, key))
            arrays[f"{name.rpartition('.')[0]}/{key}"] = array

    with opener() as stream, h5py.File(stream) as file:
        file.visititems_links(visit)
    if elsewhere:
        problem = f"{elsewhere[0]!r} is an external link, whose data is in another file"
        raise Refusal(f"{problem}; copy that array into this one")
    return arrays
