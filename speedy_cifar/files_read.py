"""Which of the user's files a script reads as it runs, and whether they have changed since.

An audit hook sees each file that Python opens, whether by `import`, `open` or `np.load`.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speedy_cifar import code_hash

Hashes = dict[str, str | None]  # by file; None if what was read cannot be known

_BESIDE = "<script>/"  # so that a project that has been copied or moved checks its own files
_SYSTEM = "/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/lib"
_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
_watches: list["_Watch"] = []


def _hash(file: Path) -> str | None:
    with contextlib.suppress(OSError):
        if file.suffix == ".py":
            with contextlib.suppress(SyntaxError, ValueError):
                return hashlib.sha256(code_hash.syntax(file.read_bytes())).hexdigest()[:16]
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:16]
    return None


def are_unchanged(hashes: Hashes, folder: Path) -> bool:
    """`folder` is the script's."""
    files = (folder / n.removeprefix(_BESIDE) if n.startswith(_BESIDE) else Path(n) for n in hashes)
    return all(old and old == _hash(file) for file, old in zip(files, hashes.values(), strict=True))


def _is_the_users(file: Path) -> bool:
    """The libraries read their own files, the system's, and their caches of built kernels."""
    caches = [*filter(None, map(os.environ.get, _CACHES))]
    in_a_cache = any(part.startswith((".triton", "torchinductor_")) for part in file.parts)
    elsewhere = any(map(file.is_relative_to, [*_SYSTEM, *caches]))
    return not (in_a_cache or elsewhere or code_hash.is_a_librarys(file))


class _Watch:
    def __init__(self, hashes: Hashes, folder: Path) -> None:
        self.hashes, self.folder, self.started = hashes, folder, time.time()
        self.recent: dict[str, Path] = {}  # those that were written after it had started
        # Tracebacks and Dynamo read the text of modules that are running already.
        modules = list(sys.modules.values())
        self.passed = {getattr(module, "__dict__", {}).get("__file__") for module in modules}

    def opened(self, given: Path, flags: int) -> None:
        file, compiled = given, None
        if given.parent.name == "__pycache__" and given.suffix == ".pyc":
            file, compiled = Path(importlib.util.source_from_cache(given)), given
        if str(whole := file.absolute()) in self.passed or not _is_the_users(whole):
            return
        if flags & (os.O_WRONLY | os.O_CREAT):  # what the run writes is no input, even if read back
            self.passed.add(str(whole))
        elif given.is_file() and file.is_file():
            # Python takes a compiled file for fresh if its source has the same size and second.
            is_stale = compiled and file.stat().st_mtime > compiled.stat().st_mtime
            beside = file.is_absolute() and file.is_relative_to(self.folder)
            name = _BESIDE + file.relative_to(self.folder).as_posix() if beside else str(file)
            self.hashes[name] = None if is_stale else _hash(file)
            if file.stat().st_mtime > self.started - 2:  # some disks round their times
                self.recent[name] = whole


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watches and not isinstance(arguments[0], int):
        with _only_watching(None) as watch, contextlib.suppress(OSError, ValueError):
            watch.opened(Path(os.fsdecode(arguments[0])), arguments[2])


@contextlib.contextmanager
def _only_watching(watch: _Watch | None) -> Iterator[Any]:
    """Yields the watch that it takes the place of."""
    before, _watches[:] = _watches[:], filter(None, [watch])
    try:
        yield before and before[0]
    finally:
        _watches[:] = before


@functools.cache
def _install() -> None:
    sys.addaudithook(_on_event)  # a hook cannot be removed


@contextlib.contextmanager
def noted_in(hashes: Hashes, folder: Path) -> Iterator[Hashes]:
    """Each of the user's files that is read in here goes into `hashes`, as it was at that time."""
    _install()
    with _only_watching(watch := _Watch(hashes, folder)):
        yield hashes
    for name, file in watch.recent.items():
        if not file.exists():  # it was temporary, as a compiler's output is
            del hashes[name]
