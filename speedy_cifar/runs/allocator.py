"""Every step on a CPU allocates its maps afresh. On Linux, this spares it the page faults."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import torch

from speedy_cifar.data.sets import ram
from speedy_cifar.runs.device import peak_memory

# PyTorch reads this when it makes its first tensor, so it is set at import.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, for large tensors

# Whoever has tuned glibc has chosen for the whole process, and we could not put their choice back.
_OURS_TO_TUNE = platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ

_M_TRIM_THRESHOLD = -1  # from malloc.h: how much free memory the heap may keep at its end
_M_MMAP_MAX = -4  # how many large blocks may bypass the heap, and go back to the system when freed
_USUAL_MMAP_MAX = 65536


def can_keep_memory() -> bool:
    """Kept blocks fragment the heap, which can double the process's peak. So there must be room."""
    return _OURS_TO_TUNE and 3 * (peak_memory(torch.device("cpu")) or 0) < ram()


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Blocks that are allocated in here stay with the process once freed, for the next step."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)  # this stays, or the heap would shrink between steps
    mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
