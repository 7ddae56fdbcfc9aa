"""Two faster ways to convolve on a CPU, and the convolutions that each takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedy_kernels import packing, winograd

# Below these, rearranging the feature maps costs more than it saves.
FEWEST_PAIRS = 1500  # of an input channel and an output channel
FEWEST_IMAGES = 64

_MODULES: dict[str, Any] = {"winograd": winograd, "packing": packing}
DTYPES = {"winograd": torch.float32, "packing": torch.bfloat16}


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def methods(winograd: bool, packing: bool) -> tuple[str, ...]:
    """Those that are switched on, and that pay on this CPU."""
    wanted = {"winograd": winograd, "packing": packing and has_amx()}
    return tuple(method for method, is_on in wanted.items() if is_on)


def is_wide(weight: Tensor) -> bool:
    return weight.shape[2:] == (3, 3) and len(weight) * weight.shape[1] >= FEWEST_PAIRS


def method_for(batch: Tensor, dtype: torch.dtype, methods: Sequence[str]) -> str | None:
    """Which of them suits a batch of this size that is convolved in this precision."""
    if not (batch.is_cpu and batch.ndim and len(batch) >= FEWEST_IMAGES):
        return None
    return next((method for method in methods if DTYPES[method] == dtype), None)


def takes(method: str, x: Tensor) -> bool:
    """Whether it suits feature maps of this height and width."""
    return min(x.shape[2:]) >= 3 if method == "winograd" else x.shape[3] <= packing.WIDEST


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: int, method: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding, ctx.method = padding, _MODULES[method]
        return ctx.method.convolve(x, weight, padding).detach()  # a view could not be written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        for_x = ctx.needs_input_grad[0]
        return *ctx.method.gradients(grad, *ctx.saved_tensors, ctx.padding, for_x), None, None


def convolve(x: Tensor, weight: Tensor, padding: int, method: str) -> tuple[Tensor]:
    """A plain 3x3 convolution of channels-last feature maps."""
    dtype = DTYPES[method]
    return (_Convolution.apply(x.to(dtype), weight.to(dtype), padding, method),)
