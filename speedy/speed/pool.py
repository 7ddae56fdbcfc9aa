# ---- The max-pool --------------------------------------------------------------------------------
# PyTorch's saves an int64 index for each window, as many bytes as its whole fp16 input. One byte
# naming the winning corner is enough. As in PyTorch, NaN or the first of equals wins.

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speedy.speed.basics import brief, now, say
from speedy.speed.launch import tl


def pool_kernel(
    big: tl.tensor,  # (B, H, W, C)
    small: tl.tensor,  # (B, H/2, W/2, C)
    mask: tl.tensor,  # the same, in bytes
    count: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    C: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Triton: pool `big` into `small`, or tile the gradient `small` through the mask into `big`."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    row, col = i // C // (W // 2), i // C % (W // 2)  # rows count on through the batch
    window = big + ((row // (H // 2) * H + row % (H // 2) * 2) * W + col * 2) * C + i % C
    if BACKWARD:
        grad, winner = tl.load(small + i, live), tl.load(mask + i, live)
        for k in tl.static_range(4):
            tl.store(window + (k // 2 * W + k % 2) * C, tl.where(winner == k, grad, 0.0), live)
    else:
        best, winner = tl.load(window, live), tl.zeros((BLOCK,), tl.uint8)
        for k in tl.static_range(1, 4):
            value = tl.load(window + (k // 2 * W + k % 2) * C, live)
            wins = (value > best) | (value != value)
            best, winner = tl.where(wins, value, best), tl.where(wins, k, winner)
        tl.store(small + i, best, live)
        tl.store(mask + i, winner, live)


@functools.cache
def jitted_pool_kernel() -> Any:
    import triton

    return triton.jit(pool_kernel)


def launch_pool(big: Tensor, small: Tensor, mask: Tensor, backward: bool) -> None:
    count, block = small.numel(), 1024  # 8 values a thread: 16-byte loads in fp16
    kernel = jitted_pool_kernel()[(math.ceil(count / block),)]
    kernel(big, small, mask, count, *big.shape[1:], backward, block)


class MaskPool(torch.autograd.Function):
    """2x2 max-pool of (B, H, W, C): by the kernel, or in operations that Inductor can fuse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = batch, height, width, channels = x.shape
        mask = x.new_empty(batch, height // 2, width // 2, channels, dtype=torch.uint8)
        if torch.compiler.is_compiling():
            corners = [x[:, i : height - 1 + i : 2, j : width - 1 + j : 2] for i, j in CORNERS]
            best, mask = corners[0], torch.zeros_like(mask)
            for k, value in enumerate(corners[1:], 1):
                wins = (value > best) | value.isnan()
                best, mask = torch.where(wins, value, best), torch.where(wins, k, mask)
        else:
            best = torch.empty_like(mask, dtype=x.dtype)
            launch_pool(x.contiguous(), best, mask, backward=False)
        ctx.save_for_backward(mask)
        ctx.compiled = torch.compiler.is_compiling()
        return best

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (mask,), (batch, height, width, channels) = ctx.saved_tensors, ctx.shape
        if ctx.compiled:  # tiles are (B, H/2, 2, W/2, 2, C)
            corner = torch.arange(4, dtype=torch.uint8, device=grad.device).view(2, 1, 2, 1)
            tiles = torch.where(mask[:, :, None, :, None] == corner, grad[:, :, None, :, None], 0)
            even = tiles.reshape(batch, height // 2 * 2, width // 2 * 2, channels)
            return F.pad(even, (0, 0, 0, width % 2, 0, height % 2))
        big = grad.new_empty(ctx.shape)
        if height % 2:  # the kernel writes all but a row and a column that no window covers
            big[:, -1].zero_()
        if width % 2:
            big[:, :, -1].zero_()
        launch_pool(big, grad.contiguous(), mask, backward=True)
        return big


CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
KERNEL_PASSED: set[tuple[torch.device, torch.dtype]] = set()  # filled by `check_pool_kernel`


def mask_pool(x: Tensor) -> Tensor:
    return MaskPool.apply(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def best_pool(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return mask_pool(x)
    passed = (x.device, x.dtype) in KERNEL_PASSED and x.numel() < 2**31  # it counts in int32
    return mask_pool(x) if passed else F.max_pool2d(x, 2)


@functools.cache
def check_pool_kernel(device: torch.device, dtype: torch.dtype, batch: int = 512) -> str | None:
    """Allow the kernel if it equals PyTorch's pool on this device and is faster, or say why not."""

    def trial(pool: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor, float]:
        started = now(device)
        for _ in range(10):  # a queue of them, or the time is mostly Python's
            y = pool(x)
            (grad,) = torch.autograd.grad(y, x, y.detach())
        return y, grad, now(device) - started

    try:
        for side in (7, 30):  # odd, then even; few values, so ties and all-negative windows abound
            x = torch.randint(-4, 3, (batch, side, side, 64), device=device, dtype=dtype)
            x = x.permute(0, 3, 1, 2).requires_grad_()
            ours, theirs = trial(mask_pool, x), trial(nn.MaxPool2d(2), x)
            if not (ours[0].equal(theirs[0]) and ours[1].equal(theirs[1])):
                raise ValueError("its values are wrong")
        if trial(mask_pool, x)[2] > trial(nn.MaxPool2d(2), x)[2]:  # again, now that both are built
            raise ValueError("it is slower here")
    except Exception as error:
        note = f"The Triton max-pool is off ({brief(error)}); using PyTorch's."
        say(note)
        return note
    KERNEL_PASSED.add((device, dtype))
    return None
