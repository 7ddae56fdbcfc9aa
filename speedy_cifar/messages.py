"""What the package tells its user: errors, notes and progress."""

import contextlib
import io
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

# A parser cannot tell a damaged file from a sound one of another kind.
_EITHER = "check that it is whole, and the right kind of file"
# Controls, line breaks, marks that reorder the text, and bytes that are not text.
_HARMFUL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class BadInput(ValueError):
    """A setting or a file that the user can put right. The command exits with status 2."""


class Diverged(RuntimeError):
    """The network's numbers are no longer finite. The command exits with status 1."""


class Refusal(ValueError):
    """A reader's error that already names the way out, so `blame` shows it whole."""


@contextlib.contextmanager
def blame(path: object, way_out: str = _EITHER) -> Iterator[None]:
    """Parsers fail in many ways. Turn them all into one line that names the file."""
    try:
        yield
    except (BadInput, MemoryError):
        raise
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise BadInput(f"reading {path} needs {package}; run pip install {package}") from error
    except Refusal as error:
        raise BadInput(f"cannot use {path}: {error}") from error
    except Exception as error:
        if isinstance(error, OSError) and error.filename:  # the system's complaint, not a parser's
            way_out = "check the path and its permissions"
        raise BadInput(f"cannot use {path}: {brief(error)}; {way_out}") from error


def brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def escaped(text: object) -> str:
    """A name's control characters must not reach a terminal, nor break a line or a table."""
    return _HARMFUL.sub(lambda found: repr(found[0])[1:-1], str(text))


def show(*texts: object, file: Any = None) -> None:
    """Print each text on lines of its own. They may hold a user's names and paths."""
    lines = (line for text in texts for line in str(text).split("\n"))
    print(*map(escaped, lines), sep="\n", file=file, flush=True)


def say(message: str) -> None:
    show(message, file=sys.stderr)


def quietly() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stderr(io.StringIO())


def counted(items: Iterable[Any] | None, label: str, total: int | None = None) -> Any:
    """With a progress bar on a terminal or in a notebook, but not in a log."""
    hidden = False if "ipykernel" in sys.modules else None  # None leaves it to `isatty`
    return tqdm(items, label, total, leave=False, disable=hidden)
