"""Pool, BatchNorm, activation and residual sum as one function, by the Triton kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from speedy_kernels.block_kernels import (
    finish_statistics,
    normalise_and_activate,
    pool_and_measure,
    spread_gradient,
    sum_gradient,
)
from speedy_kernels.launch import as_rows, launch_kernel

_TILE = 32, 64  # positions by channels: each of 128 threads takes 16 bytes of fp16, twice
_MOST_PROGRAMS = 1024  # of a pass that sums: enough to fill a GPU, and few enough to add up in one


def _grid(x: Tensor, summing: bool = False) -> tuple[int, int]:
    """The programs for a (B, H, W, C) map. In a pass that sums, each takes many tiles."""
    down, across = math.ceil(x[..., 0].numel() / _TILE[0]), math.ceil(x.shape[3] / _TILE[1])
    return min(down, math.ceil(_MOST_PROGRAMS / across)) if summing else down, across


class _Block(torch.autograd.Function):
    """On (B, H, W, C). The kernels' `norm` is (mean, variance, weight, bias)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Any, weight: Tensor, bias: Tensor, *how: Any
    ) -> Tensor:
        running, momentum, ctx.eps, pool, ctx.activation = how
        ctx.shape, channels = x.shape, x.shape[3]
        small = x.new_empty(len(x), x.shape[1] // 2, x.shape[2] // 2, channels) if pool else x
        mask = torch.empty_like(small, dtype=torch.uint8) if pool else None
        ctx.sizes = small[..., 0].numel(), x.shape[1], x.shape[2], channels // 8
        grid = _grid(small, summing=True)
        partial = weight.new_empty(3, channels, grid[0])
        tensors = x, small if pool else None, mask, partial
        launch_kernel(pool_and_measure, grid, *tensors, *ctx.sizes, *_TILE)

        statistics = weight.new_empty(2, channels)
        blend = momentum, grid[0], _MOST_PROGRAMS
        launch_kernel(finish_statistics, (channels,), partial, statistics, *running, *blend)
        norm = *statistics, weight, bias
        ctx.save_for_backward(small, mask, *norm)
        y = torch.empty_like(small)
        numbers = ctx.eps, ctx.sizes[0], channels // 8, ctx.activation
        launch_kernel(normalise_and_activate, _grid(y), small, shortcut, y, norm, *numbers, *_TILE)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        small, mask, *norm = ctx.saved_tensors
        dy, grid = dy.contiguous(), _grid(small, summing=True)
        count, _, _, eights = ctx.sizes
        partial = norm[0].new_empty(2, small.shape[3], grid[0])
        arguments = small, dy, partial, tuple(norm), ctx.eps, count, eights, ctx.activation, *_TILE
        launch_kernel(sum_gradient, grid, *arguments)

        totals, dx = partial.sum(2), dy.new_empty(ctx.shape)
        tensors = small, dy, mask, dx, totals, tuple(norm)
        numbers = ctx.eps, *ctx.sizes, ctx.activation, *_TILE
        launch_kernel(spread_gradient, _grid(small), *tensors, *numbers)
        for_shortcut = dy if ctx.needs_input_grad[1] else None
        return dx, for_shortcut, totals[1], totals[0], *[None] * 5


def block(
    x: Tensor,
    shortcut: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
    pool: bool,
    activation: str,  # "gelu", "silu" or "identity"
) -> Tensor:
    """`shortcut + activation(batch_norm(max_pool2d(x, 2)))`, in training."""
    shortcut = None if shortcut is None else as_rows(shortcut)
    how = (running_mean, running_var), float(momentum), float(eps), pool, activation
    return _Block.apply(as_rows(x), shortcut, weight, bias, *how).permute(0, 3, 1, 2)
