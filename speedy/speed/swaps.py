# ---- The tuned net: Part 1's own, with faster equals swapped in for the length of a step ---------

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from speedy.recipe.any_model import _having
from speedy.recipe.loop import loss_of
from speedy.recipe.network import Conv, Group, Stem, _autocast, memory_format, plain_pool
from speedy.speed.basics import _close
from speedy.speed.pool import best_pool

_Swaps = list[tuple[dict[str, Any], str, Any]]  # where, which key, and what to put there


class PadTopLeft(torch.autograd.Function):
    """`F.pad(x, (1, 0, 1, 0))`, but its gradient is a view where F.pad's is a pass over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return F.pad(x, (1, 0, 1, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad[:, :, 1:, 1:]


def _trimmed(conv: Conv, x: Tensor) -> Tensor:
    """The pool drops an odd map's last row and column, so pad only the top and the left."""
    if not (x.shape[2] % 2 and x.shape[3] % 2):
        return Conv.forward(conv, x)
    return F.conv2d(PadTopLeft.apply(x), conv.weight, conv.bias, groups=conv.groups)


def _folded_filters(stem: Stem, x: Tensor) -> Tensor:
    """The whitening and the projection are one linear map, so skip the 12 channels between."""
    with _autocast(x, on=False):
        return torch.tensordot(stem.projection.weight, stem.filters, dims=1)


def _folded(stem: Stem, x: Tensor) -> Tensor:
    return F.conv2d(x, _folded_filters(stem, x).to(x.dtype, memory_format=memory_format(stem.h)))


def _hooked(*owners: Any) -> bool:
    """Whether anyone but the FLOP counter hooks these modules or optimizers, or all modules."""
    found = [item for owner in (*owners, nn.modules.module) for item in vars(owner).items()]
    hooks = [hook for key, table in found if key.endswith("_hooks") for hook in table.values()]
    watchers = {type(getattr(hook, "__self__", None)) for hook in hooks} - {ModuleTracker}
    return bool(watchers) or any(key == "forward" for key, _ in found)


def _swaps(net: nn.Module, tricks: set[str]) -> _Swaps:
    """Each trick goes only where the layers are still as it needs them, and nobody is watching."""
    swaps: _Swaps = []  # methods, not partials: torch 2.11 would recompile for each new partial
    if _hooked(*net.modules()):
        return swaps
    for module in net.modules():
        conv, linear = getattr(module, "conv1", None), getattr(module, "projection", None)
        if type(module) is Group and getattr(module, "pool", None) is plain_pool:
            if "mask_pool" in tricks:
                swaps.append((vars(module), "pool", best_pool))
            if "trim" in tricks and type(conv) is Conv and conv.trim:
                form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode
                if form == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros"):
                    swaps.append((vars(conv), "forward", MethodType(_trimmed, conv)))
        if "fold" in tricks and type(module) is Stem:
            if type(linear) is nn.Linear and linear.bias is None:
                swaps.append((vars(module), "_project", MethodType(_folded, module)))
    return swaps


@contextlib.contextmanager
def _swapped(swaps: _Swaps) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for table, key, value in swaps:
            if key in table:
                undo.callback(table.update, {key: table[key]})
            else:
                undo.callback(table.pop, key)
            table[key] = value
        yield


def _check_swaps(net: nn.Module, tricks: set[str], images: Tensor, classes: int) -> None:
    """Types cannot show that a class was edited in place. Numbers can, in fp64 even a small one."""
    twin = copy.deepcopy(net).to(images.device).double()
    for tensor in (*twin.parameters(), *(stem.filters for stem in _having(twin, "fit_whitening"))):
        tensor.data += 0.1 * torch.randn_like(tensor)  # identities and zeros would hide an edit
    targets = images.new_empty(len(images), classes).normal_().softmax(1)

    def loss_and_gradients(swaps: _Swaps) -> list[Tensor]:
        twin.zero_grad()
        torch.manual_seed(torch.initial_seed())  # any dropout drops the same both times
        with _swapped(swaps):
            loss = loss_of(twin, images, targets, 0.0)[0]
        loss.backward()
        return [loss, *(p.grad for p in twin.parameters() if p.grad is not None)]

    if not _close(loss_and_gradients(_swaps(twin, tricks)), loss_and_gradients([]), 1e-6):
        raise ValueError("its loss or gradients differ from those of your edit")
