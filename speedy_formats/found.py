"""What the readers return, and how they fail."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from speedy_formats._npy import _Array

Array = _Array
Opener = Callable[[], Any]  # gives an open binary file
SplitOf = Callable[[str], str | None]  # main.py's: "train", "test", "val" or None for a path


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


class Request(NamedTuple):
    """What main.py asks of a reader, beyond its files."""

    labels: str | None = None  # the column that the user chose
    split_of: SplitOf = lambda _: None
    as_released: bool = False  # as bdd57f2 read them, for the runs that it stored
    lone_file: bool = False  # the user gave this very file, and so wants no others


USUAL = Request()


class Refusal(ValueError):
    """Its message names the way out, so main.py shows it whole and adds none."""

    has_way_out = True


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
        kind = Refusal if isinstance(error, Refusal) else ValueError
        raise kind(f"{file}: {problem}") from error
