"""What the readers return, and how they fail."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from speedy_formats._npy import _Array

Array = _Array
Opener = Callable[[], Any]  # gives an open binary file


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


def library(module: str) -> Any:
    """Imported only when its format is met, so that each is needed only by those who use it."""
    return importlib.import_module(module)


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """A set has many files, so an error says which."""
    try:
        yield
    except ModuleNotFoundError:
        raise  # the file is not at fault
    except Exception as error:
        problem = str(error).removeprefix(f"{file}: ")
        raise ValueError(f"{file}: {problem}") from error
