# ---- What every fast path needs ------------------------------------------------------------------

from __future__ import annotations

import sys
import time
from collections.abc import Iterable

import torch
from torch import Tensor


def brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def _escaped(text: object) -> str:
    """A name's control characters must not reach a terminal, nor break a line or a table."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    print("\n".join(map(_escaped, str(message).split("\n"))), file=sys.stderr, flush=True)


def now(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _close(ours: Iterable[Tensor], plain: Iterable[Tensor], share: float) -> bool:
    pairs = ((a.double(), b.double()) for a, b in zip(ours, plain, strict=True))
    return all((a - b).norm() <= share * b.norm() + 1e-9 for a, b in pairs)
