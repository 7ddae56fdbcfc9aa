"""An .npy for each array, or an .npz for each split."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

from numpy.lib import format as npy

from speedy_cifar.data.formats.found import Array, Opener, naming


@contextlib.contextmanager
def _whole_file(file: str, opener: Opener) -> Iterator[IO[bytes]]:
    with naming(file), opener() as stream:
        yield stream


@contextlib.contextmanager
def _member(file: str, opener: Opener, member: str) -> Iterator[IO[bytes]]:
    with _whole_file(file, opener) as stream, zipfile.ZipFile(stream) as archive:
        with archive.open(member) as array:
            yield array


def _array(opener: Opener) -> Array:
    def load() -> Any:
        with opener() as file:
            # Given more than `read`, NumPy asks for a descriptor, which a tar's member lacks.
            return npy.read_array(SimpleNamespace(read=file.read), allow_pickle=False)

    with opener() as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    return Array(shape, dtype.itemsize, load)


def arrays_in(files: dict[str, Opener]) -> dict[str, Array]:
    """Those of these files that are arrays, each under its name less the suffix."""
    return {name[:-4]: _array(opener) for name, opener in files.items() if name.endswith(".npy")}


def read(name: str, opener: Opener) -> dict[str, Array]:
    stem = name[: -len(".npy")]
    if name.lower().endswith(".npy"):
        return {stem: _array(functools.partial(_whole_file, name, opener))}
    with opener() as stream, zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
    return arrays_in({f"{stem}/{n}": functools.partial(_member, name, opener, n) for n in names})
