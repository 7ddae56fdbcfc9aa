# ---- Progress ------------------------------------------------------------------------------------

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterator
from typing import Any


def _on_a_screen() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def progress(label: str, done: float, total: float, started: float) -> None:
    """A bar with the time remaining, on terminals and in notebooks only. Gone when done."""
    if _on_a_screen():
        share = done / max(total, 1)
        left = (time.perf_counter() - started) * (1 - share) / max(share, 1e-9)
        bar = f"{label} [{'#' * int(30 * share):30}] {share:4.0%}, {left:.0f} s left"
        print(f"{bar if share < 1 else '':79}", end="\r", file=sys.stderr, flush=True)


def counted(items: Collection[Any], label: str) -> Iterator[Any]:
    started = time.perf_counter()
    for done, item in enumerate(items, 1):
        yield item
        if done % (len(items) // 100 + 1) == 0 or done == len(items):
            progress(label, done, len(items), started)
