"""Finding and loading main.py, or an edited copy of it, and telling one version from another."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from urllib.request import url2pathname

from speedy_cifar.messages import BadInput, blame

Hyp = dict[str, Any]
Mixin: Any = object  # a mixin's `super()` is the script's `Run`, which is not known until it runs

_PACKAGE = Path(__file__).resolve().parent
_TRAINING_CODE = "recipes/*", "speed/*", "runs/assembly", "runs/pieces", "data/selection"
_NEEDED = "hyp Run SpeedyResNet ACTIVATIONS best_dtype load_cifar10".split()
_LOADED: dict[str, "Script"] = {}  # by `source_hash`


def _sources(package: Path) -> dict[Path, bytes]:
    return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.py")}


def _clones() -> list[Path]:
    """The clone that pip installed us from, and any that the user is working in."""
    places = [Path.cwd(), *Path.cwd().parents]
    for installed in importlib.metadata.distributions(name="speedy-cifar"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "dir_info" in origin:
            places.append(Path(url2pathname(origin["url"].removeprefix("file://"))))
    return [p for p in places if (p / "speedy_cifar/scripts.py").exists() and p != _PACKAGE.parent]


@functools.cache
def stock_path() -> Path:
    """A wheel has a copy inside the package. A clone or an editable install has the original."""
    if not (_PACKAGE / "main.py").exists():
        return _PACKAGE.parent / "main.py"
    for clone in _clones():
        theirs = _sources(clone / "speedy_cifar")
        with contextlib.suppress(OSError):
            theirs[Path("main.py")] = (clone / "main.py").read_bytes()
        if theirs != _sources(_PACKAGE):
            problem = f"the installed speedy-cifar differs from the clone in {clone}"
            raise BadInput(f"{problem}; run `pip install -e .` there, so that edits count")
    return _PACKAGE / "main.py"


def _syntax(source: str | bytes) -> bytes:
    """Comments and layout change no run."""
    return ast.unparse(ast.parse(source)).encode()


@functools.cache
def _training_code() -> bytes:
    stock_path()  # it refuses a stale install
    files = [file for name in _TRAINING_CODE for file in sorted(_PACKAGE.glob(f"{name}.py"))]
    return b"".join(_syntax(file.read_bytes()) for file in files)


class Script:
    """A copy of main.py. Its names are looked up at each use, as a notebook may redefine them."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        if missing := [name for name in _NEEDED if name not in names]:
            way_out = "make your edit in a copy of today's main.py"
            raise BadInput(f"{names.get('__file__')} has no {missing[0]}; {way_out}")
        self.file = names["best_dtype"].__code__.co_filename
        linecache.checkcache(self.file)
        self.text = "".join(linecache.getlines(self.file))  # a notebook's cell is found there too
        self._syntax = _syntax(self.text)
        self._defined = re.findall(r"(?m)^(?:def|class) (\w+)", self.text) + ["ACTIVATIONS"]
        _LOADED[self.source_hash] = self

    @property
    def source_hash(self) -> str:
        """Of its text, of whatever has been defined again since, and of our code that trains."""
        code = self._syntax + "\n".join(self._live_code()).encode() + _training_code()
        _LOADED[found := hashlib.sha256(code).hexdigest()[:16]] = self
        return found

    def _live_code(self) -> Iterator[str]:
        """What its names stand for now, and what the code of later cells reads."""
        pending, met = [self.names.get(name) for name in self._defined], set()
        for value in pending:
            if isinstance(value, int | float | str | None):
                yield repr(value)
                continue
            if id(value) in met:
                continue
            met.add(id(value))
            value = inspect.unwrap(value) if inspect.isroutine(value) else value
            yield getattr(value, "__qualname__", type(value).__name__)
            if isinstance(value, dict):
                pending += value.values()
            elif inspect.isclass(value) and value.__module__ == self.names["__name__"]:
                pending += value.__bases__
                pending += [v for k, v in vars(value).items() if k[0] != "_" or callable(v)]
            elif getattr(value, "__globals__", None) is self.names:
                if value.__code__.co_filename != self.file:
                    pending += [value.__code__, value.__defaults__ or ()]
            elif isinstance(value, CodeType):
                yield value.co_code.hex() + repr(value.co_names)
                pending += [*value.co_consts, *map(self.names.get, value.co_names)]
            elif isinstance(value, tuple | list):
                pending += value

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"the script has no {name}")
        return self.names[name]


@functools.cache
def _stock() -> Script:
    return Script(vars(importlib.import_module("speedy_cifar.stock")))


@functools.cache
def _executed(path: Path, source: bytes) -> Script:
    """From its text, since a cached .pyc can miss an edit that is made within the same second."""
    module = ModuleType(f"speedy_script_{hashlib.sha256(source).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.cache.pop(str(path), None)
    exec(compile(source, path, "exec"), vars(module))
    return Script(vars(module))


def script_of(given: Any = None) -> Script:
    """From a file's path, a module or its `globals()`; by default, our own main.py."""
    if given is None or isinstance(given, Script):
        return given or _stock()
    if isinstance(given, ModuleType | dict):
        return Script(given if isinstance(given, dict) else vars(given))
    with blame(f"the script {given}", "correct it"):
        return _executed(Path(given).resolve(), Path(given).read_bytes())


def script_that_made(record: dict[str, Any]) -> Script:
    """If this process has loaded it; otherwise our own."""
    return _LOADED.get(record.get("source_hash", "")) or _stock()
