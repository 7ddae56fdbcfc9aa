# ---- The stem and its GELU as one kernel: three channels fill no tensor core of cuDNN's ----------

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from speedy.recipe.network import Stem
from speedy.speed.block_kernels import _tl_gate, _tl_tile
from speedy.speed.launch import _kernels_take, _rows, launch_kernel, tl
from speedy.speed.swaps import _folded_filters

_STEM_TILE = 128, 32  # positions by outputs


def _stem_kernel(
    x: tl.tensor,  # (B, H, W, C)
    filters: tl.tensor,  # (distinct, 2, 2, C); any outputs beyond those are their negatives
    bias: tl.tensor,  # or None
    y: tl.tensor,  # (B, H - 1, W - 1, outputs)
    count: tl.int32,
    H: tl.int32,
    W: tl.int32,
    C: tl.int32,
    distinct: tl.int32,
    eights: tl.int32,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A matrix product of patches and filters, sixteen of a patch's values at a time."""
    outputs = 8 * eights
    row, out, live = _tl_tile(tl.program_id(0) * ROWS, count, outputs, ROWS, LANES)
    line = row // (W - 1)  # lines count on through the batch
    corner = x + ((line // (H - 1) * H + line % (H - 1)) * W + row % (W - 1)) * C
    z, first = tl.zeros((ROWS, LANES), tl.float32), 0 * C
    while first < 4 * C:
        k = first + tl.arange(0, 16)
        place = k // (2 * C) * W * C + k % (2 * C)  # a patch is two runs of 2C values
        patches = tl.load(corner + place, (row < count) & (k < 4 * C), 0.0).to(tl.float32)
        weights = tl.load(filters + out % distinct * 4 * C + k[:, None], k[:, None] < 4 * C, 0.0)
        weights = weights.to(x.dtype.element_ty).to(tl.float32)  # rounded, as autocast would
        if x.dtype.element_ty == tl.float32:
            z += tl.dot(patches, weights, input_precision="ieee")
        else:  # tf32 holds every value of fp16 and bf16
            z += tl.dot(patches, weights, input_precision="tf32")
        first += 16
    z = tl.where(out < distinct, z, -z)
    if bias is not None:
        z += tl.load(bias + out, out < outputs, 0.0)
    tl.store(y + row * outputs + out, z * _tl_gate(z, True)[0], live)


def _stem_suits(stem: Any, x: Tensor) -> bool:
    """The kernel has no backward pass, so nothing here may need a gradient."""
    if stem.h["both_signs"]:
        outputs, learns = 2 * len(stem.filters), stem.bias_learns and stem.bias.requires_grad
    elif type(stem.projection) is nn.Linear and stem.projection.bias is None:
        outputs, learns = len(stem.projection.weight), stem.projection.weight.requires_grad
    else:
        return False
    if torch.is_grad_enabled() and (learns or x.requires_grad or stem.filters.requires_grad):
        return False
    usual = stem.filters.dtype == torch.float32 and stem.filters.shape[1:] == (x.shape[1], 2, 2)
    return usual and x.shape[1] <= outputs and _kernels_take(x, outputs)


def _launch_stem(x: Tensor, filters: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, height - 1, width - 1, outputs)
    count = y[..., 0].numel()
    grid = math.ceil(count / _STEM_TILE[0]), math.ceil(outputs / _STEM_TILE[1])
    sizes = count, height, width, channels, len(filters), outputs // 8
    launch_kernel(_stem_kernel, grid, _rows(x), _rows(filters), bias, y, *sizes, *_STEM_TILE)
    return y.permute(0, 3, 1, 2)


def _fused_stem(stem: Any, x: Tensor) -> Tensor:
    """`Stem.forward`, once it has stopped learning, and in evaluation."""
    if not _stem_suits(stem, x):
        return Stem.forward(stem, x)
    if stem.h["both_signs"]:
        return _launch_stem(x, stem.filters, stem.bias, 2 * len(stem.filters))
    filters = _folded_filters(stem, x)
    return _launch_stem(x, filters, None, len(filters))
