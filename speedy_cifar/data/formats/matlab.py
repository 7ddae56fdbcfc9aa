"""MATLAB's .mat files as SVHN has them: `X` is (H, W, C, N) and `y` is (N, 1)."""

import functools
from importlib import import_module
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Opener, naming


def is_like_svhn(name: str, opener: Opener) -> bool:
    """SVHN's labels are from 1 to 10, and 10 is the digit 0."""
    if not name.endswith("_32x32.mat"):
        return False
    with naming(name), opener() as file:
        labels = import_module("scipy.io").loadmat(file, variable_names=["y"]).get("y", [0])
    return bool(np.isin(labels, range(1, 11)).all())


def read(name: str, opener: Opener, ten_is_zero: bool | None = None) -> dict[str, Array]:
    io = import_module("scipy.io")
    ten_is_zero = is_like_svhn(name, opener) if ten_is_zero is None else ten_is_zero
    with opener() as file:
        variables = {key: (shape, kind) for key, shape, kind in io.whosmat(file)}
    counts = {max(shape) for shape, _ in variables.values() if len(shape) == 2 and 1 in shape}

    def axes(shape: tuple[int, ...]) -> tuple[int, ...]:
        """The axis that is as long as the labels goes first. MATLAB's habit is to put it last."""
        order = tuple(range(len(shape)))
        last = shape[-1] in counts and (len(shape) > 2 or shape[0] not in counts)
        return order[-1:] + order[:-1] if last else order

    def load(key: str) -> Any:
        with naming(name), opener() as file:
            array = io.loadmat(file, variable_names=[key])[key]
        if key == "y" and ten_is_zero:
            array = np.where(array == 10, 0, array)
        return array.transpose(axes(array.shape))

    arrays = {}
    for key, (shape, kind) in variables.items():
        itemsize = 1 if kind in ("uint8", "int8", "logical") else 8  # at most
        turned = tuple(shape[axis] for axis in axes(shape))
        arrays[f"{name[: -len('.mat')]}/{key}"] = Array(
            turned, itemsize, functools.partial(load, key)
        )
    return arrays
