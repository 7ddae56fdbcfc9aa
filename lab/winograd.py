"""`main.py` in fp32 at about twice the speed, for CPUs without bf16. It takes main.py's flags.

Wide convolutions run by Winograd's method. A convolution multiplies polynomials, so evaluate the
tile and the filter at a few points, multiply there, and interpolate: a 7x7 map then takes 81
products for each pair of channels, where the direct sum takes 441.
"""

import functools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from speedy_cifar.command import main

POINTS = 9  # for a tile's side at most; with more, fp32's rounding shows
FEWEST_PAIRS = 6000  # inputs x outputs; with fewer, the transforms cost more than they save
CHUNK = 256  # images at a time: enough for the products to run at full speed


class Transforms(NamedTuple):
    """For one side of the map. Each has a row for every point of every tile."""

    inputs: Tensor
    filter: Tensor
    outputs: Tensor


def powers(points: int, terms: int) -> Tensor:
    """(points, terms): a polynomial's values. Points on a circle keep the inverse well behaved."""
    angles = torch.arange(points, dtype=torch.float64)[:, None] * math.pi / points
    exponents = torch.arange(terms)
    return angles.sin() ** exponents * angles.cos() ** exponents.flip(0)


@functools.cache
def transforms(side: int, kernel: int, padding: int) -> Transforms:
    """The padding and the cutting into tiles are linear too, and so part of the matrices."""
    padded = F.pad(torch.eye(side, dtype=torch.float64), (0, 0, padding, padding))
    outputs = torch.eye(len(padded) - kernel + 1, dtype=torch.float64)
    tiles = math.ceil(len(outputs) / (POINTS - kernel + 1))
    blocks = []
    for tile in torch.arange(len(outputs)).tensor_split(tiles):
        points = len(tile) + kernel - 1
        window = padded[tile[0] : tile[0] + points]
        to_inputs = powers(points, points).inverse().T @ window
        to_outputs = powers(points, len(tile)) @ outputs[tile]
        blocks.append((to_inputs, powers(points, kernel), to_outputs))
    return Transforms(*(torch.cat(column).float() for column in zip(*blocks, strict=True)))


def on_both_sides(matrix: Tensor, x: Tensor) -> Tensor:
    """(P, S) and (n, S * S, C) -> (n, P * P, C): along the columns, then along the rows."""
    (points, side), count = matrix.shape, len(x)
    x = matrix.expand(count, -1, -1).bmm(x.reshape(count, side, -1))
    x = matrix.expand(count * points, -1, -1).bmm(x.view(count * points, side, -1))
    return x.view(count, points * points, -1)


def chunks(maps: Tensor) -> tuple[Tensor, ...]:
    """(B, C, S, S) -> pieces of (n, S * S, C)."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2).split(CHUNK)


def joined(pieces: list[Tensor]) -> Tensor:
    side = math.isqrt(pieces[0].shape[1])
    return torch.cat(pieces).unflatten(1, (side, side)).permute(0, 3, 1, 2)


def mix_channels(x: Tensor, filters: Tensor) -> Tensor:
    """(n, points, C) and (points, C, K) -> (n, points, K), written in that order."""
    mixed = x.new_empty(*x.shape[:2], filters.shape[2])
    torch.bmm(x.transpose(0, 1), filters, out=mixed.transpose(0, 1))
    return mixed


def filters_at_points(weight: Tensor, t: Transforms) -> Tensor:
    """(K, C, k, k) -> (points, K, C)."""
    taps = weight.permute(2, 3, 0, 1).reshape(-1, len(weight) * weight.shape[1])
    return (t.filter.kron(t.filter) @ taps).view(-1, *weight.shape[:2])


def convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    t = transforms(x.shape[2], weight.shape[2], padding)
    filters, pieces = filters_at_points(weight, t).mT, []
    for part in chunks(x):
        products = mix_channels(on_both_sides(t.inputs, part), filters)
        pieces.append(on_both_sides(t.outputs.T, products))
    return joined(pieces)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, padding: int, for_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Of `x`, if asked, and of `weight`: the same three matrices, transposed."""
    t = transforms(x.shape[2], weight.shape[2], padding)
    filters, pieces = filters_at_points(weight, t), []
    sums = torch.zeros_like(filters)
    for grad_part, part in zip(chunks(grad), chunks(x), strict=True):
        at_points = on_both_sides(t.outputs, grad_part)
        sums.baddbmm_(at_points.permute(1, 2, 0), on_both_sides(t.inputs, part).transpose(0, 1))
        if for_x:
            pieces.append(on_both_sides(t.inputs.T, mix_channels(at_points, filters)))
    taps = t.filter.kron(t.filter).T @ sums.flatten(1)  # (k * k, K * C)
    for_weight = taps.view(*weight.shape[2:], *weight.shape[:2]).permute(2, 3, 0, 1)
    return joined(pieces) if for_x else None, for_weight


def suits(x: Tensor, weight: Tensor, bias: bool, form: tuple[Any, ...]) -> bool:
    """Only a plain square convolution in fp32 on the CPU, and only where this is faster."""
    stride, padding, dilation, transposed, _, groups = form
    if x.ndim != 4 or x.dtype != torch.float32 or not x.is_cpu:
        return False
    plain = {*stride, *dilation, groups} == {1} and not transposed and not bias
    square = x.shape[2] == x.shape[3] and len(set(padding)) == 1
    small_kernel = weight.shape[2:] in ((2, 2), (3, 3))
    return plain and square and small_kernel and len(weight) * weight.shape[1] >= FEWEST_PAIRS


class Winograd(TorchDispatchMode):
    """Inside it, convolutions take that path. A run still counts the FLOPs of direct ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            x, weight, bias, *form = args
            if suits(x, weight, bias is not None, tuple(form)):
                return convolve(x, weight, padding=form[1][0])
        if func is torch.ops.aten.convolution_backward.default:
            grad, x, weight, _, *form, (for_x, _, for_bias) = args
            if suits(x, weight, for_bias, tuple(form)):
                return *gradients(grad, x, weight, form[1][0], for_x), None
        return func(*args, **(kwargs or {}))


if __name__ == "__main__":
    with Winograd():
        sys.exit(main([*sys.argv[1:], "--device", "cpu", "--precision", "fp32"]))
