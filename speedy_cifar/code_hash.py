"""The hash of the code that trains a run: the script, the user's own modules, and the package.

Each is hashed as it was executed. Where that cannot be known, the hash is random, so that no stored
run ever stands in for a run of that code.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import logging
import math
import os
import site
import sysconfig
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = Path(__file__).resolve().parent
KERNELS = PACKAGE.with_name("speedy_kernels")
# PyTorch imports `logging` as a process begins, and a log record tells how long ago that was.
STARTED_AT = time.time() - logging.makeLogRecord({}).relativeCreated / 1000
_TRAINING = "hyperparameters presets scripts runs/*".split()
_TRAINING += "data/selection data/splits data/near_copies".split()
# They are read now, while they are being imported, since they may be edited before the first run.
_OUR_CODE = [file.read_bytes() for name in _TRAINING for file in sorted(PACKAGE.glob(f"{name}.py"))]
_OUR_CODE += [file.read_bytes() for file in sorted(KERNELS.glob("*.py"))]
_LIBRARIES = [PACKAGE, KERNELS, Path(sysconfig.get_path("stdlib")).resolve()]
_LIBRARIES += [Path(site.getusersitepackages()).resolve()]

_executed_text: weakref.WeakKeyDictionary[ModuleType, bytes | None] = weakref.WeakKeyDictionary()


@functools.cache
def syntax(source: str | bytes) -> bytes:
    """Comments, docstrings and layout change no run."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            if ast.get_docstring(node) is not None:
                del node.body[0]
    return ast.unparse(tree).encode()


def is_a_librarys(file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & {*file.parts, *file.resolve().parts}
    return bool(installed) or any(map(file.resolve().is_relative_to, _LIBRARIES))


def _is_own(file: str | None) -> bool:
    """Whether this is the user's Python, and not a library's."""
    return str(file).endswith(".py") and not is_a_librarys(Path(str(file)))


def is_own(module: Any) -> bool:
    return _is_own(getattr(module, "__dict__", {}).get("__file__"))


def _imported_names(source: str | bytes, package: str | None) -> Iterator[str]:
    """Of every import statement, even one in a function that has not run yet."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _own_modules_on_the_way_to(name: str) -> Iterator[ModuleType]:
    """It imports them, so that what runs later is what has been hashed."""
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        # The last part may be no module, and an optional import may fail.
        with contextlib.suppress(Exception):
            spec = importlib.util.find_spec(prefix := ".".join(parts[:length]))
            if spec is None or (spec.origin and not _is_own(spec.origin)):
                return
            if spec.origin:  # a folder without __init__.py has no code
                yield importlib.import_module(prefix)


def own_modules(source: str | bytes, names: dict[str, Any]) -> list[ModuleType]:
    """The user's modules that a script with these globals imports, directly or through others."""
    found: list[ModuleType] = []
    pending = [(source, names)]
    for text, its_names in pending:
        # Its globals show what it imported by other means than a statement.
        held = [v for v in its_names.values() if callable(v) or inspect.ismodule(v)]
        modules = [inspect.getmodule(value) for value in held]
        for name in _imported_names(text, its_names.get("__package__")):
            modules += _own_modules_on_the_way_to(name)
        for module in filter(None, modules):
            is_new = module not in found and vars(module) is not names
            if is_new and is_own(module):
                found.append(module)
                pending.append((Path(str(module.__file__)).read_bytes(), vars(module)))
    return found


def executed_text(module: ModuleType, imported_after: float) -> bytes | None:
    """None if its file may have been saved after Python had read it, or had compiled it."""
    if module not in _executed_text:
        file, compiled = Path(str(module.__file__)), Path(vars(module).get("__cached__") or "")
        read_at = min(imported_after, compiled.stat().st_mtime if compiled.is_file() else math.inf)
        _executed_text[module] = file.read_bytes() if file.stat().st_mtime <= read_at else None
    return _executed_text[module]


def hash_of(texts: list[Any]) -> str:
    """Of these sources and our own. None stands for one that is not known."""
    if None in texts:
        return f"unknown-{os.urandom(4).hex()}"
    return hashlib.sha256(b"\0".join(map(syntax, [*texts, *_OUR_CODE]))).hexdigest()[:16]
