# ---- NumPy's .npy files, which main.py and the package speedy_formats both read ------------------

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from numpy.lib import format as npy


class _Array(NamedTuple):
    """An array that is known by its header, and is read only once it is known to fit."""

    shape: tuple[int, ...]
    itemsize: int
    load: Callable[[], Any]


def _npy(opener: Callable[[], IO[bytes]]) -> _Array:
    def load() -> Any:
        with opener() as file:
            # Given more than `read`, NumPy asks for a descriptor, which a tar's member lacks.
            return npy.read_array(SimpleNamespace(read=file.read), allow_pickle=False)

    with opener() as file:
        old = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return _Array(shape, dtype.itemsize, load)


def _npy_files(files: dict[str, Any], read: Callable[[Any], _Array] = _npy) -> dict[str, _Array]:
    """Of these names and their openers, the arrays, each under its name less the suffix."""
    return {name[:-4]: read(opener) for name, opener in files.items() if name.endswith(".npy")}
