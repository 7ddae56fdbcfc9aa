"""What each operation would cost an A100.

The prices are round numbers, chosen before any published speedrun was simulated, and never fitted.
Never change one to improve a figure of ours.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lab.simulator.memory import CONVOLUTIONS, MATRIX_PRODUCTS

PEAK = 312e12  # FLOPs a second, in fp16
PRODUCTS = 1.0e12  # bytes a second, of the operands of a convolution or a matrix product
POOLS = 0.7e12  # of PyTorch's max-pool
STREAMS = 1.3e12  # of every other kernel
KERNEL = 2e-6  # seconds of the GPU's time, however small the kernel
LAUNCH = 12e-6  # seconds of the host's time, for each kernel outside a graph

_BATCH_NORMS = "cudnn_batch_norm native_batch_norm _native_batch_norm _batch_norm_with_update"
_OVERWRITES = "copy_ _foreach_copy_ fill_ zero_ uniform_ normal_ random_ exponential_".split()
_GATHERS = "index index_select gather embedding".split()


class Work(NamedTuple):
    name: str
    kernels: int = 0
    bytes: int = 0
    flops: int = 0
    bandwidth: float = STREAMS

    @property
    def seconds(self) -> float:
        """Of the GPU's time."""
        return self.flops / PEAK + self.bytes / self.bandwidth + self.kernels * KERNEL


def size(*trees: Any) -> int:
    """The bytes of these tensors on the GPU. A broadcast is read once."""
    found = [t for t in tree_leaves(trees) if isinstance(t, Tensor) and t.is_cuda]
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in found)


def _convolution(name: str, kernels: int, args: Any, out: Any) -> Work:
    """One product for the forward pass, and one for each gradient that is asked for."""
    is_backward = name == "convolution_backward"
    y, x, weight = args[:3] if is_backward else (out, *args[:2])
    products = sum(args[-1][:2]) if is_backward else 1
    outputs, inputs = (8 * math.ceil(n / 8) for n in weight.shape[:2])  # tensor cores pad to 8
    positions, taps = y.numel() // y.shape[1], math.prod(weight.shape[2:])
    flops = positions * outputs * inputs * taps * x.itemsize  # fp32 has half of the rate
    moved = size(x, weight, y)
    if not (x.stride(1) == 1 or weight.stride(1) == 1):
        moved *= 2  # cuDNN transposes channels-first feature maps on the way in and out
    return Work(name, kernels, moved * products, flops * products, PRODUCTS)


def price(name: str, kernels: int, args: Any, kwargs: Any, out: Any) -> Work:
    moved = size(args, kwargs, out)
    if name in CONVOLUTIONS:
        return _convolution(name, kernels, args, out)
    if name in MATRIX_PRODUCTS:
        a, b = [t for t in args if isinstance(t, Tensor)][-2:]
        slowdown = 1 if a.itemsize == 2 else 16  # fp32 does not use the tensor cores
        return Work(name, kernels, moved, 2 * a.numel() * b.shape[-1] * slowdown, PRODUCTS)
    if name.startswith("max_pool2d"):
        if "backward" in name:  # it first fills its output with zeros, and never reads the input
            moved += size(out) - size(args[1])
        return Work(name, kernels, moved, bandwidth=POOLS)
    if name.startswith(tuple(_BATCH_NORMS.split())):  # in training it reads its inputs twice
        if "backward" in name:
            moved += size(args[:2])
        elif any(arg is True for arg in args):
            moved += size(args[0])
    elif name in _OVERWRITES:
        moved = size(args)
    elif name.startswith("_foreach") and name.endswith("_"):  # it returns nothing, but writes
        moved += size(args[0])
    elif name in _GATHERS:  # it reads only what it takes
        moved = 2 * size(out) + min(size(args[1:]), size(out))
    elif name in ("index_put_", "_index_put_impl_"):
        moved = size(args[1]) + 2 * size(args[2])
    return Work(name, kernels, moved)
