"""Pool, BatchNorm, activation and residual sum as one function, by the Triton kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Form(NamedTuple):
    """All about a block that is no tensor."""

    momentum: float
    eps: float
    pool: bool
    activation: str  # "gelu", "silu" or "identity"
    is_forked: bool = False  # whether it gives its output twice: once more for a later shortcut


def _pooled(x: Tensor) -> Tensor:
    return x.new_empty(len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3])


def _sizes(x: Tensor, y: Tensor) -> tuple[int, ...]:
    """The kernels' `count`, `H`, `W` and `eights`, for a block from `x` to `y`."""
    return y[..., 0].numel(), x.shape[1], x.shape[2], x.shape[3] // 8


class _Block(torch.autograd.Function):
    """On (B, H, W, C). The kernels' `norm` is (mean, variance, weight, bias)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shortcut: Any, weight: Tensor, bias: Tensor, *how: Any) -> Any:
        *running, form = how
        small = _pooled(x) if form.pool else x
        mask = torch.empty_like(small, dtype=torch.uint8) if form.pool else None
        ctx.form, ctx.shape, ctx.sizes = form, x.shape, _sizes(x, small)
        grid, channels = _grid(small, summing=True), x.shape[3]
        partial = weight.new_empty(3, channels, grid[0])
        tensors = x, small if form.pool else None, mask, partial
        launch_kernel(pool_and_measure, grid, *tensors, *ctx.sizes, *_TILE)

        statistics = weight.new_empty(2, channels)
        blend = form.momentum, grid[0], _MOST_PROGRAMS
        launch_kernel(finish_statistics, (channels,), partial, statistics, *running, *blend)
        norm = *statistics, weight, bias
        ctx.save_for_backward(small, mask, *norm)
        y = torch.empty_like(small)
        numbers = form.eps, *ctx.sizes, False, form.activation
        launch_kernel(normalise_and_activate, _grid(y), small, shortcut, y, norm, *numbers, *_TILE)
        # Autograd would take a pass of its own to add the gradients of an output's two users.
        return (y, y.detach()) if form.is_forked else (y,)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        small, mask, *norm = ctx.saved_tensors
        form, grid = ctx.form, _grid(small, summing=True)
        dys = tuple(dy.contiguous() for dy in dys)
        count, _, _, eights = ctx.sizes
        partial = norm[0].new_empty(2, small.shape[3], grid[0])
        arguments = small, dys, partial, tuple(norm), form.eps, count, eights, form.activation
        launch_kernel(sum_gradient, grid, *arguments, *_TILE)

        totals, dx = partial.sum(2), small.new_empty(ctx.shape)
        tensors = small, dys, mask, dx, totals, tuple(norm)
        numbers = form.eps, *ctx.sizes, form.activation, *_TILE
        launch_kernel(spread_gradient, _grid(small), *tensors, *numbers)
        for_shortcut = sum(dys[1:], dys[0]) if ctx.needs_input_grad[1] else None
        return dx, for_shortcut, totals[1], totals[0], None, None, None


def block(x: Tensor, shortcut: Any, norm: Sequence[Tensor], *form: Any) -> tuple[Tensor, ...]:
    """`shortcut + activation(batch_norm(max_pool2d(x, 2)))` in training.

    `norm` is the running mean and variance, the weight and the bias.
    """
    shortcut = None if shortcut is None else as_rows(shortcut)
    outputs = _Block.apply(as_rows(x), shortcut, *norm[2:], *norm[:2], Form(*form))
    return tuple(y.permute(0, 3, 1, 2) for y in outputs)


def frozen_block(x: Tensor, shortcut: Any, norm: Sequence[Tensor], *form: Any) -> tuple[Tensor]:
    """The same by the running statistics, in one pass, and with no gradient."""
    _, eps, pool, activation, _ = Form(*form)
    x, shortcut = as_rows(x), None if shortcut is None else as_rows(shortcut)
    y = _pooled(x) if pool else torch.empty_like(x)
    numbers = eps, *_sizes(x, y), pool, activation
    launch_kernel(normalise_and_activate, _grid(y), x, shortcut, y, tuple(norm), *numbers, *_TILE)
    return (y.permute(0, 3, 1, 2),)
