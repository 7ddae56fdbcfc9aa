"""The stem and its GELU as one kernel: three channels fill no tensor core of cuDNN's."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.speed.block_kernels import tl_gate, tl_tile
from speedy_cifar.speed.launch import as_rows, kernels_take, launch_kernel, tl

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


def stem_suits(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> bool:
    """The kernel has no backward pass: it serves once the stem has stopped learning."""
    given = [x, filters] if bias is None else [x, filters, bias]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        return False
    usual = filters.shape[1:] == (x.shape[1], 2, 2) and x.shape[1] <= len(filters)
    return usual and kernels_take(x, len(filters))


def plain_stem(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(F.conv2d(x, filters, bias))


def folded(whitening: Tensor, projection: Tensor) -> Tensor:
    """A 2x2 convolution and a 1x1 after it are one linear map. These are its filters."""
    return (projection.flatten(1) @ whitening.flatten(1)).unflatten(1, whitening.shape[1:])


def stem(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):  # it would cast the images for a convolution
        x = x.to(torch.get_autocast_dtype(x.device.type), memory_format=torch.channels_last)
    if not stem_suits(x, filters, bias):
        return plain_stem(x, filters, bias)
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, height - 1, width - 1, len(filters))
    count = y[..., 0].numel()
    grid = math.ceil(count / _STEM_TILE[0]), math.ceil(len(filters) / _STEM_TILE[1])
    sizes = count, height, width, channels, len(filters) // 8
    launch_kernel(_stem_kernel, grid, as_rows(x), as_rows(filters), bias, y, *sizes, *_STEM_TILE)
    return y.permute(0, 3, 1, 2)
