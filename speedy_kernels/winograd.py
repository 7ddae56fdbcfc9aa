"""Convolutions by Winograd's method, which is the fast way for a CPU in fp32.

A convolution multiplies polynomials. So evaluate a tile of the map and the filter at a few points,
multiply the values there, and interpolate: a 7x7 map then takes 81 products for each pair of
channels, where the direct sum takes 441.

Shapes: B images, C input channels, K output channels, and P x Q points in a tile.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

POINTS = 10  # along a tile's side, at most; the error is then under 1e-4, and fp16's is 5e-4
CHUNK = 2**22  # values in a chunk of images, which should stay in the processor's cache


class Span(NamedTuple):
    """A tile along one side of the map. Each matrix has a row for each point."""

    reads: slice
    writes: slice
    inputs: Tensor
    taps: Tensor
    outputs: Tensor


def powers(points: int, terms: int) -> Tensor:
    """(points, terms): a polynomial's values. Points on a circle keep the inverse well behaved."""
    angles = torch.arange(points, dtype=torch.float64)[:, None] * math.pi / points
    exponents = torch.arange(terms)
    return angles.sin() ** exponents * angles.cos() ** exponents.flip(0)


@functools.cache
def spans(side: int, outputs: int, padding: int) -> list[Span]:
    """Cut one side of a 3x3 convolution into as few tiles as `POINTS` allows."""
    count = math.ceil(outputs / (POINTS - 2))
    edges = [0, *(outputs * (index + 1) // count for index in range(count))]
    result = []
    for start, stop in itertools.pairwise(edges):
        points, first = stop - start + 2, start - padding
        reads = slice(max(first, 0), min(first + points, side))
        # The padding is zero, so its columns are left out.
        inputs = powers(points, points).inverse().T[:, reads.start - first : reads.stop - first]
        matrices = inputs, powers(points, 3), powers(points, stop - start)
        result.append(Span(reads, slice(start, stop), *(m.float().contiguous() for m in matrices)))
    return result


def to_points(down: Tensor, across: Tensor, tile: Tensor) -> Tensor:
    """(P, H), (Q, W) and (B, C, H, W) -> (P * Q, B, C)."""
    count, channels, height, width = tile.shape
    x = down @ tile.permute(2, 3, 0, 1).reshape(height, -1)
    x = across.expand(len(down), -1, -1).bmm(x.view(len(down), width, -1))
    return x.view(-1, count, channels)


def from_points(down: Tensor, across: Tensor, values: Tensor) -> Tensor:
    """The transpose of `to_points`: (P * Q, B, C) -> (B, C, H, W)."""
    x = across.T.expand(len(down), -1, -1).bmm(values.view(len(down), len(across), -1))
    x = down.T @ x.flatten(1)
    return x.view(len(x), -1, *values.shape[1:]).permute(2, 3, 0, 1)


def tiles(x: Tensor, size: Sequence[int], padding: int) -> Iterator[tuple[Span, Span]]:
    """Those that cover the first `size` rows and columns of the output."""
    rows = spans(x.shape[2], size[0], padding)
    columns = spans(x.shape[3], size[1], padding)
    return itertools.product(rows, columns)


def chunks(count: int, filters: Tensor) -> list[slice]:
    """Equal runs of images, each with at most about `CHUNK` values at the points."""
    pieces = math.ceil(count * len(filters) * max(filters.shape[1:]) / CHUNK)
    size = math.ceil(count / pieces)
    return [slice(start, start + size) for start in range(0, count, size)]


def convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """(B, C, H, W) and (K, C, 3, 3) -> (B, K, H', W'), channels-last."""
    size = [side + 2 * padding - 2 for side in x.shape[2:]]
    y = x.new_empty(len(x), *size, len(weight)).permute(0, 3, 1, 2)
    for row, column in tiles(x, size, padding):
        filters = to_points(row.taps, column.taps, weight)  # (P * Q, K, C)
        x_tile, y_tile = x[..., row.reads, column.reads], y[..., row.writes, column.writes]
        for images in chunks(len(x), filters):
            values = to_points(row.inputs, column.inputs, x_tile[images])
            y_tile[images] = from_points(row.outputs, column.outputs, values @ filters.mT)
    return y


def live_size(grad: Tensor) -> list[int]:
    """A pool drops an odd map's last row and column, so their zero gradients can be skipped."""
    return [grad.shape[dim] - (not grad.select(dim, -1).any()) for dim in (2, 3)]


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, padding: int, for_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Of `x`, if asked, and of `weight`: the same matrices, transposed."""
    x_grad = torch.zeros_like(x) if for_x else None
    weight_grad = torch.zeros_like(weight, memory_format=torch.channels_last)
    for row, column in tiles(x, live_size(grad), padding):
        filters = to_points(row.taps, column.taps, weight)  # (P * Q, K, C)
        filter_grads = torch.zeros_like(filters)
        x_tile, grad_tile = x[..., row.reads, column.reads], grad[..., row.writes, column.writes]
        for images in chunks(len(x), filters):
            values = to_points(row.inputs, column.inputs, x_tile[images])  # (P * Q, B, C)
            grads = to_points(row.outputs, column.outputs, grad_tile[images])  # (P * Q, B, K)
            filter_grads.baddbmm_(grads.mT, values)
            if x_grad is not None:
                share = from_points(row.inputs, column.inputs, grads @ filters)
                x_grad[images, :, row.reads, column.reads].add_(share)  # the tiles' inputs overlap
        weight_grad += from_points(row.taps, column.taps, filter_grads)
    return x_grad, weight_grad
