"""Telling the caller's pieces apart, so that only runs with the same ones are pooled."""

import contextlib
import functools
import hashlib
import inspect
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from speedy_cifar.messages import BadInput

_VALUES = int | float | str | bytes | tuple | np.generic | np.ndarray | torch.Tensor | PurePath


def check_pieces(**pieces: Any) -> None:
    for name, piece in pieces.items():
        if piece is not None and not callable(piece):
            example = f", such as lambda done: {piece}" if name == "rate" else ""
            raise BadInput(f"{name} must be a function{example}, not a {type(piece).__name__}")


def _text_of(piece: Any) -> str:
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(piece)
    return ""


def _carried(piece: Any) -> list[Any]:
    """What decides a callable's result besides its text: what it closes over, reads or holds."""
    if isinstance(piece, functools.partial):
        return [piece.func, piece.args, piece.keywords]
    if inspect.ismethod(piece):
        return [piece.__self__]
    if inspect.isbuiltin(piece) or inspect.isclass(piece):
        return []
    if not inspect.isfunction(piece):
        return [getattr(piece, "__dict__", {})]
    carried: list[Any] = [piece.__defaults__, piece.__kwdefaults__]
    with contextlib.suppress(ValueError):  # a variable that it closes over may not be set yet
        outer = inspect.getclosurevars(piece)
        # A global list or dict is more often a log, which grows from seed to seed, than a setting.
        values = {k: v for k, v in outer.globals.items() if isinstance(v, _VALUES)}
        carried += [outer.nonlocals, dict(sorted(values.items()))]
    if piece.__name__ == "<lambda>" or not _text_of(piece):  # lambdas may share a line
        carried.append([piece.__code__.co_code, piece.__code__.co_names, piece.__code__.co_consts])
    return [part for part in carried if part]


def _described(value: Any, seen: dict[int, Any]) -> str:
    """The same in every process, so it has no addresses. `seen` ends loops."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if value is None or (isinstance(value, _VALUES) and not isinstance(value, tuple)):
        return repr(value)
    name = str(getattr(value, "__qualname__", type(value).__name__))
    if id(value) in seen or len(seen) > 10_000 or inspect.ismodule(value):
        return name
    seen[id(value)] = value
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, set | frozenset):
        parts = sorted(_described(item, seen) for item in value)
    else:
        parts = [_text_of(value), *_carried(value)]
    return f"{name}({','.join(_described(part, seen) for part in parts)})"


def name_of(piece: Any) -> str:
    """A function's name, and a hash of its text and of the values that it carries."""
    name = getattr(piece, "__name__", type(piece).__name__)
    text = _text_of(piece)
    with contextlib.suppress(RecursionError):
        text += "".join(_described(part, {}) for part in _carried(piece))
    return f"{name} {hashlib.sha256(text.encode()).hexdigest()[:8]}" if text else name
