"""An .npy for each array, or an .npz for each split."""

import contextlib
import functools
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

from speedy_formats._npy import _npy_files
from speedy_formats.found import Array, Opener, naming


@contextlib.contextmanager
def _whole_file(file: str, opener: Opener) -> Iterator[IO[bytes]]:
    with naming(file), opener() as stream:
        yield stream


@contextlib.contextmanager
def _member(file: str, opener: Opener, member: str) -> Iterator[IO[bytes]]:
    with _whole_file(file, opener) as stream, zipfile.ZipFile(stream) as archive:
        with archive.open(member) as array:
            yield array


def read(name: str, opener: Opener, npy: Callable[[Opener], Array]) -> dict[str, Array]:
    stem = name[: -len(".npy")]
    if name.lower().endswith(".npy"):
        return {stem: npy(functools.partial(_whole_file, name, opener))}
    with opener() as stream, zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
    members = {f"{stem}/{n}": functools.partial(_member, name, opener, n) for n in names}
    return _npy_files(members, npy)
