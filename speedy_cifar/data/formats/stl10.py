"""STL-10's train_X.bin and train_y.bin: bare bytes, each colour of an image column by column."""

import io
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Opener, naming

_SIDE = 96


def read(name: str, opener: Opener) -> dict[str, Array]:
    with opener() as file:
        length = file.seek(0, io.SEEK_END)
    each = (3, _SIDE, _SIDE) if name.lower().endswith("x.bin") else ()
    count, rest = divmod(length, 3 * _SIDE**2 if each else 1)
    if rest:
        raise ValueError(f"its {length:,} bytes are not whole images of STL-10")

    def load() -> Any:
        with naming(name), opener() as file:
            array = np.frombuffer(file.read(), np.uint8).reshape(count, *each)
        return array.swapaxes(2, 3) if each else array

    return {name[: -len(".bin")]: Array((count, *each), 1, load)}
