"""Launching a Triton kernel.

Kernels are plain functions until they are first launched, as Windows and macOS have no Triton.
"""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

try:
    import triton.language as tl
except Exception:
    tl = None


@functools.cache
def jitted(kernel: Any) -> Any:
    """It may call the helpers named `tl_*`. Its `tl.int32` arguments never cause a new build."""
    import triton

    names = dict(kernel.__globals__, tl=triton.language)
    names |= {name: jitted(names[name]) for name in kernel.__code__.co_names if name[:3] == "tl_"}
    function = FunctionType(kernel.__code__, names)
    function.__annotations__ = kernel.__annotations__
    sizes = [name for name, kind in kernel.__annotations__.items() if kind == "tl.int32"]
    return triton.jit(function, do_not_specialize=sizes)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> Any:
    """Returns Triton's build of it."""
    return jitted(kernel)[grid](*arguments)


def kernels_take(maps: Tensor) -> bool:
    """They count in int32, compute in fp32, and move channels eight at a time."""
    floats = torch.float16, torch.bfloat16, torch.float32
    return maps.dtype in floats and maps.shape[1] % 8 == 0 and 0 < maps.numel() < 2**30


def as_rows(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H, W, C), which is how a channels-last map lies already."""
    return x.permute(0, 2, 3, 1).contiguous()
