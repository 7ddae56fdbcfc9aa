"""MNIST's IDX files: two zero bytes, a type, the number of sides, each side, and the values."""

import contextlib
import gzip
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Opener, naming

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@contextlib.contextmanager
def _unzipped(opener: Opener) -> Iterator[Any]:
    """By its first bytes, as browsers unzip a download and leave its name."""
    with opener() as file:
        zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield gzip.GzipFile(fileobj=file) if zipped else file


def _header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    start = file.read(4)
    if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in TYPES:
        raise ValueError("it is not an IDX file")
    return struct.unpack(f">{start[3]}I", file.read(4 * start[3])), np.dtype(TYPES[start[2]])


def read(name: str, opener: Opener) -> dict[str, Array]:
    with _unzipped(opener) as file:
        shape, dtype = _header(file)
    length = math.prod(shape) * dtype.itemsize
    qmnist = shape[1:] == (8,) and dtype.itemsize == 4  # the class, and seven facts of its writer

    def load() -> Any:
        with naming(name), _unzipped(opener) as file:
            _header(file)
            raw = file.read(length)
            if len(raw) < length or file.read(1):
                raise ValueError("its length is not that which its header gives")
        array = np.frombuffer(raw, dtype).reshape(shape)
        return array[:, 0] if qmnist else array

    # torchvision keeps each file both zipped and not, and Kaggle also in a folder of its own name.
    # Such copies get one name here, so only one is read.
    parts = [re.sub(r"(?i).idx\d.(ubyte|int)(\.gz)?$", "", part) for part in name.split("/")]
    return {
        "/".join(dict.fromkeys(parts)): Array(shape[:1] if qmnist else shape, dtype.itemsize, load)
    }
