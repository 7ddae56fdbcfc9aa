"""The start-up check: each stage of the tuned path against the one before it.

It runs in the run's own precision and shapes, so cuDNN has nothing new to search for.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from speedy_cifar.speed.block import block, block_suits, plain_block
from speedy_cifar.speed.calls import buffers_kept
from speedy_cifar.speed.stem import plain_stem, stem, stem_suits


def gradients(outputs: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Of a fixed random sum of the outputs, which is small enough for fp16."""
    learning = [tensor for tensor in inputs if tensor.requires_grad]
    if not outputs.requires_grad:
        return []
    torch.manual_seed(0)
    pull = (1 + torch.randn(outputs.shape, device=outputs.device)) / outputs[:, 0].numel() ** 0.5
    with torch.autocast(outputs.device.type, enabled=False):
        grads = torch.autograd.grad(outputs, learning, pull.to(outputs.dtype), allow_unused=True)
    return [grad for grad in grads if grad is not None]


def outcome(work: Callable[[], Tensor], net: nn.Module, *inputs: Tensor) -> list[Tensor]:
    """All that comes of a pass: its outputs, the buffers and the gradients."""
    with buffers_kept(net):
        torch.manual_seed(0)  # any dropout drops the same each time
        outputs = work()
        grads = gradients(outputs, [*inputs, *net.parameters()])
        return [outputs.detach(), *(buffer.clone() for buffer in net.buffers()), *grads]


def is_close(ours: Tensor, plain: Tensor, allowed: float) -> bool:
    """Both on the whole and in the worst place. NaN is close to nothing."""
    error, plain = ours.float() - plain.float(), plain.float()
    return all(error.norm(p) <= allowed * plain.norm(p) + 1e-6 for p in (2, math.inf))


def require_equal(ours: list[Tensor], plain: list[Tensor], dtype: torch.dtype, what: str) -> None:
    rounding = 0.1 if dtype == torch.bfloat16 else 0.02
    if not all(is_close(a, b, rounding) for a, b in zip(ours, plain, strict=True)):
        raise ValueError(f"{what} differs from plain PyTorch")


class KernelCheck(fx.Interpreter):
    """Runs a fused trace, and gives each kernel and its plain layers the very same input.

    Whole nets cannot be compared so closely: a rounding difference can change which value wins a
    maximum, and that moves a gradient by several per cent.
    """

    def __init__(self, trace: fx.GraphModule) -> None:
        super().__init__(trace)
        self.extra_traceback = False
        self.places = 0  # how many the kernels take

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is block and block_suits(*args):
            self.places += 1
            norm, *maps = args[:3]
            norm = copy.deepcopy(norm)
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                vector.data += 0.2 * torch.rand_like(vector)  # ones and zeros would hide a fault
            maps = [x if x is None else x.detach().requires_grad_() for x in maps]
            given = [x for x in maps if x is not None]
            both = [
                outcome(lambda f=f: f(norm, *maps, *args[3:]), norm, *given)  # type: ignore[misc]
                for f in (block, plain_block)
            ]
            require_equal(both[0], both[1], given[0].dtype, "their output")
        if target is stem and stem_suits(*args):
            self.places += 1
            plain = plain_stem(*args)
            require_equal([stem(*args)], [plain], plain.dtype, "its output")
        return super().call_function(target, args, kwargs)
