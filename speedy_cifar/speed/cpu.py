"""Two faster ways to convolve on a CPU, and the convolutions that each takes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from speedy_cifar.presets import Hyp
from speedy_cifar.speed import packing, winograd

# Below these, rearranging the maps costs more than it saves.
FEWEST_PAIRS = 1500  # of an input channel and an output channel
FEWEST_IMAGES = 64


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def is_wide(weight: Tensor) -> bool:
    return weight.shape[2:] == (3, 3) and len(weight) * weight.shape[1] >= FEWEST_PAIRS


class Convolutions(TorchDispatchMode):
    """It swaps single operations below autograd, so it follows any edit of the net or the loop."""

    method: Any  # a module that has `convolve` and `gradients`
    dtype: torch.dtype
    narrowest = 1  # of the maps that the method takes
    widest = math.inf
    paused = False

    supports_higher_order_operators = True  # `torch.cond` and its like pass through

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so `torch.compile` still compiles, and its convolutions come here

    def suits(self, x: Tensor, weight: Tensor, form: list[Any]) -> bool:
        """Only a plain, wide 3x3 convolution of many channels-last images, on the CPU."""
        stride, padding, dilation, transposed, _, groups = form
        plain = {*stride, *dilation, groups} == {1} and {*padding} in ({0}, {1}) and not transposed
        if not (plain and is_wide(weight) and x.is_cpu and x.dtype == self.dtype):
            return False
        fits = x.shape[1] == weight.shape[1] and min(x.shape[2:]) >= self.narrowest
        pays = len(x) >= FEWEST_IMAGES and x.shape[3] <= self.widest
        return (
            fits and pays and not self.paused and x.is_contiguous(memory_format=torch.channels_last)
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            x, weight, bias, *form = args
            if bias is None and self.suits(x, weight, form):
                return self.method.convolve(x, weight, padding=form[1][0])
        if func is torch.ops.aten.convolution_backward.default:
            grad, x, weight, _, *form, (for_x, for_weight, for_bias) = args
            if for_weight and not for_bias and self.suits(x, weight, form):
                return *self.method.gradients(grad, x, weight, form[1][0], for_x), None
        return func(*args, **(kwargs or {}))


class Winograd(Convolutions):
    method = winograd
    dtype = torch.float32
    narrowest = 3


class Packing(Convolutions):
    method = packing
    dtype = torch.bfloat16
    widest = packing.WIDEST


@contextlib.contextmanager
def pytorchs_own() -> Iterator[None]:
    """For the caller's code between steps, which should round as it does outside a run."""
    before, Convolutions.paused = Convolutions.paused, True
    try:
        yield
    finally:
        Convolutions.paused = before


def convolutions(
    device: torch.device, dtype: torch.dtype, batch_size: int, switches: Hyp
) -> contextlib.AbstractContextManager[Any]:
    """The mode adds Python to every operation, so a run that cannot gain goes without it."""
    if device.type == "cpu" and batch_size >= FEWEST_IMAGES:
        if switches["winograd"] and dtype == Winograd.dtype:
            return Winograd()
        if switches["packing"] and dtype == Packing.dtype and has_amx():
            return Packing()
    return contextlib.nullcontext()
