# ---- Errors --------------------------------------------------------------------------------------

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator

from speedy.speed.basics import brief


class BadInput(ValueError):
    """A setting or a file that the user can put right. The command exits with status 2."""


class Diverged(RuntimeError):
    """The network's numbers are no longer finite. The command exits with status 1."""


@contextlib.contextmanager
def blame(path: object) -> Iterator[None]:
    """Parsers fail in many ways on a damaged file. Turn them all into one line that names it."""
    try:
        yield
    except BadInput:
        raise
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise BadInput(f"reading {path} needs {package}; run pip install {package}") from error
    except Exception as error:
        if getattr(error, "has_way_out", False):  # a reader of speedy_formats has said it all
            raise BadInput(f"cannot use {path}: {error}") from error
        raise BadInput(f"cannot use {path}: {brief(error)}; mend or replace it") from error


def _quietly() -> contextlib.AbstractContextManager[object]:
    """For a reading that is only tried."""
    return contextlib.redirect_stderr(io.StringIO())
