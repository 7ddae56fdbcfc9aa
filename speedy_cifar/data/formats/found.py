"""What the readers return, and how they fail."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from speedy_cifar.messages import Refusal

Opener = Callable[[], Any]  # gives an open binary file


class Array(NamedTuple):
    """An array that is known by its header, and is read only once it is known to fit."""

    shape: tuple[int, ...]
    itemsize: int
    load: Callable[[], Any]


class Row(NamedTuple):
    name: Any  # one of its own, for messages
    opener: Opener  # this one may give a PIL image in place of a file
    label: int | str
    split: str  # as the set calls it


class Found(NamedTuple):
    arrays: Mapping[str, Array] = {}  # by names such as train/images
    rows: Sequence[Row] = ()
    classes: Sequence[str] = ()  # if labels are numbers and the format has names for them
    notes: Sequence[str] = ()  # lines for the user
    source: str = ""  # where the rows' labels are from, in words


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """A set has many files, so an error says which."""
    try:
        yield
    except (ModuleNotFoundError, MemoryError, PermissionError, FileNotFoundError):
        raise  # the file is not at fault
    except Exception as error:
        problem = str(error).removeprefix(f"{file}: ")
        kind = Refusal if isinstance(error, Refusal) else ValueError
        raise kind(f"{file}: {problem}") from error
