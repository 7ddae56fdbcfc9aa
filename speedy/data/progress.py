# ---- Progress ------------------------------------------------------------------------------------

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterator
from typing import Any

from speedy.speed.basics import say


def _on_a_screen() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress(label: str, done: float, total: float, started: float, log: bool = False) -> None:
    """A bar with the time left, on terminals and in notebooks; gone when done.

    Other outputs get nothing, or with `log` a line.
    """
    share = done / max(total, 1)
    left = f"{(time.perf_counter() - started) * (1 - share) / max(share, 1e-9):,.0f} s left"
    if _on_a_screen():
        bar = f"{label} [{'#' * int(24 * share):24}] {share:4.0%}, {left}"
        print(f"{bar if share < 1 else '':79}", end="\r", file=sys.stderr, flush=True)
    elif log:
        say(f"{label}, {left}")


def counted(items: Collection[Any], label: str) -> Iterator[Any]:
    started = time.perf_counter()
    for done, item in enumerate(items, 1):
        yield item
        if done % (len(items) // 100 + 1) == 0 or done == len(items):
            progress(label, done, len(items), started)
