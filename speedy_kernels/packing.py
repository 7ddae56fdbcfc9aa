"""Convolutions of small maps, packed so that they fill the matrix units of Intel's CPUs (AMX).

PyTorch gives those units one row of a map at a time, and a row of 3 or 7 pixels leaves most of
them idle. So a group of images becomes one volume, whose rows run across the images. A 3x3x1 filter
mixes nothing along those rows, so the sums are the same.

Shapes: B images in groups of G, C input channels and K output channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # the length of the sums that AMX takes at once, in bf16
WIDEST = 16  # pixels; a wider row fills enough of that, and packing costs a copy


def pack(maps: Tensor) -> Tensor:
    """(B, C, H, W) -> (B / G, C, H, W, G). Images of zeros fill the last group, and add nothing."""
    missing = -len(maps) % GROUP
    if missing:  # a pad of nothing would still copy
        maps = F.pad(maps, (0, 0, 0, 0, 0, 0, 0, missing))
    volumes = maps.unflatten(0, (-1, GROUP)).movedim(1, -1)
    return volumes.contiguous(memory_format=torch.channels_last_3d)


def unpack(volumes: Tensor, count: int) -> Tensor:
    """The first `count` images of these volumes, channels-last."""
    pixels = volumes.permute(0, 4, 2, 3, 1).flatten(0, 1)  # (B, H, W, C)
    return pixels[:count].contiguous().permute(0, 3, 1, 2)


def convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """(B, C, H, W) and (K, C, 3, 3) -> (B, K, H', W'), channels-last."""
    volumes = F.conv3d(pack(x), weight[..., None], padding=(padding, padding, 0))
    return unpack(volumes, len(x))


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, padding: int, for_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Of `x`, if asked, and of `weight`."""
    height = x.shape[2]
    # oneDNN 3.12's AVX-512 kernel gets the weight's gradient wrong for volumes of depth 2: it reads
    # memory that nothing wrote. A third row of zeros in both operands leaves the sums as they are.
    if height == 2:
        grad, x = F.pad(grad, (0, 0, 0, 1)), F.pad(x, (0, 0, 0, 1))
    x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        pack(grad),
        pack(x),
        weight[..., None],
        bias_sizes=None,
        stride=[1, 1, 1],
        padding=[padding, padding, 0],
        dilation=[1, 1, 1],
        transposed=False,
        output_padding=[0, 0, 0],
        groups=1,
        output_mask=[for_x, True, False],
    )
    weight_grad = weight_grad.squeeze(-1).contiguous(memory_format=torch.channels_last)
    return unpack(x_grad[:, :, :height], len(x)) if for_x else None, weight_grad
