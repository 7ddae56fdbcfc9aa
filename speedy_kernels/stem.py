"""The stem and its GELU as one kernel: three channels fill no tensor core of cuDNN's."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_kernels.block_kernels import tl_gate, tl_tile
from speedy_kernels.launch import as_rows, launch_kernel, tl

_STEM_TILE = 128, 32  # positions by outputs


def _stem_kernel(
    x: tl.tensor,  # (B, H, W, C)
    filters: tl.tensor,  # (outputs, 2, 2, C)
    bias: tl.tensor,  # or None
    y: tl.tensor,  # (B, H - 1, W - 1, outputs)
    count: tl.int32,
    H: tl.int32,
    W: tl.int32,
    C: tl.int32,
    eights: tl.int32,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A matrix product of patches and filters, sixteen of a patch's values at a time."""
    outputs = 8 * eights
    row, out, live = tl_tile(tl.program_id(0) * ROWS, count, outputs, ROWS, LANES)
    line = row // (W - 1)  # lines count on through the batch
    corner = x + ((line // (H - 1) * H + line % (H - 1)) * W + row % (W - 1)) * C
    z, first = tl.zeros((ROWS, LANES), tl.float32), 0 * C
    while first < 4 * C:
        k = first + tl.arange(0, 16)
        place = k // (2 * C) * W * C + k % (2 * C)  # a patch is two runs of 2C values
        patches = tl.load(corner + place, (row < count) & (k < 4 * C), 0.0)
        exists = (out < outputs) & (k[:, None] < 4 * C)
        weights = tl.load(filters + out * 4 * C + k[:, None], exists, 0.0)
        weights = weights.to(x.dtype.element_ty)  # rounded, as autocast would
        if x.dtype.element_ty == tl.float16:
            z += tl.dot(patches, weights)
        else:  # not every card has a faster product that holds these values
            z += tl.dot(patches.to(tl.float32), weights.to(tl.float32), input_precision="ieee")
        first += 16
    if bias is not None:
        z += tl.load(bias + out, out < outputs, 0.0)
    tl.store(y + row * outputs + out, z * tl_gate(z, "gelu")[0], live)


def _operands(x: Tensor, filters: Tensor, projection: Any, dtype: Any) -> tuple[Tensor, Tensor]:
    """A 2x2 convolution and a 1x1 `projection` after it are one linear map."""
    if projection is not None:
        filters = (projection.flatten(1) @ filters.flatten(1)).unflatten(1, filters.shape[1:])
    return x.to(dtype, memory_format=torch.channels_last), filters


def folded_convolution(x: Tensor, filters: Tensor, projection: Any, bias: Any, dtype: Any) -> Any:
    """For a stem that still learns, since the kernel has no backward pass."""
    return (F.conv2d(*_operands(x, filters, projection, dtype), bias),)


def stem(x: Tensor, filters: Tensor, projection: Any, bias: Any, dtype: Any) -> tuple[Tensor]:
    x, filters = _operands(x, filters, projection, dtype)
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, height - 1, width - 1, len(filters))
    count = y[..., 0].numel()
    grid = math.ceil(count / _STEM_TILE[0]), math.ceil(len(filters) / _STEM_TILE[1])
    sizes = count, height, width, channels, len(filters) // 8
    bias = None if bias is None else bias.contiguous()
    launch_kernel(_stem_kernel, grid, as_rows(x), as_rows(filters), bias, y, *sizes, *_STEM_TILE)
    return (y.permute(0, 3, 1, 2),)
