# ---- The convolutions' weights in half precision: one launch, where autocast takes one each ------
# They are made as a step begins, and not as Muon ends the one before. So they follow every change
# between the two: a rescale, the EMA, or a callback's write to `.data`, which nothing could detect.

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from speedy.recipe.network import Conv
from speedy.speed.swaps import _swapped


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _HalfCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)  # an unused weight keeps having no gradient
        return tuple(_copies(weights, dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        wide = iter(_copies([grad for grad in grads if grad is not None], torch.float32))
        return None, *(None if grad is None else next(wide) for grad in grads)


def _learning_convs(groups: nn.Module) -> list[Any]:
    convs = [layer for layer in groups.modules() if type(layer) is Conv]
    return [c for c in convs if c.weight.requires_grad and c.weight.dtype == torch.float32]


def _with_half_copies(groups: Any, x: Tensor) -> Tensor:
    """`nn.Sequential.forward`, with the copies in the weights' places."""
    convs = _learning_convs(groups)
    if not convs or x.dtype.itemsize > 2:
        return nn.Sequential.forward(groups, x)
    halves = _HalfCopies.apply(x.dtype, *(conv.weight for conv in convs))
    with _swapped([(c._parameters, "weight", half) for c, half in zip(convs, halves, strict=True)]):
        return nn.Sequential.forward(groups, x)
