# ---- Muon's momentum and update in Triton: one launch on each side of `orthogonalise` ------------

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from speedy.recipe.optimizers import orthogonalise
from speedy.speed.launch import launch_kernel, tl
from speedy.speed.muon import _stacked_muon_update, _stacks

_AT_ONCE = 4  # weights a launch: the widest stack of the recipes
_MUON_BLOCK = 512  # values of a filter that one program takes


def _tl_chosen(tensors: tl.tuple) -> tl.tensor:
    """This program's one of the launch's tensors."""
    chosen = tensors[0]
    for k in tl.static_range(1, len(tensors)):
        if tl.program_id(2) == k:
            chosen = tensors[k]
    return chosen


def _tl_places(shapes: tl.tensor, eights: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where this program's values lie in its weight and in the stack, and which exist in each."""
    row, which = tl.program_id(0), tl.program_id(2)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = tl.load(shapes + 2 * which), 8 * tl.load(shapes + 2 * which + 1)
    slot = (which * tl.num_programs(0) + row) * (8 * eights) + col
    live = col < tl.where(row < rows, columns, 0)  # a row of padding has no columns
    return row * columns + col, live, slot, col < 8 * eights


def _gather_momentum(
    grads: tl.tuple,
    velocities: tl.tuple,
    momentum: tl.tensor,
    stack: tl.tensor,  # (weights, rows, 8 * eights)
    shapes: tl.tensor,  # (weights, 2): each one's own rows and eights
    eights: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Nesterov's update goes into the stack, with zeros round it."""
    place, live, slot, in_stack = _tl_places(shapes, eights, BLOCK)
    grad = tl.load(_tl_chosen(grads) + place, live, 0.0)
    velocity = _tl_chosen(velocities) + place
    faster = momentum * tl.load(velocity, live, 0.0) + grad
    tl.store(velocity, faster, live)
    tl.store(stack + slot, grad + momentum * faster, in_stack)


def _apply_update(
    weights: tl.tuple,
    rate: tl.tensor,
    decay: tl.tensor,
    stack: tl.tensor,
    shapes: tl.tensor,
    eights: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    place, live, slot, _ = _tl_places(shapes, eights, BLOCK)
    weight, lr = _tl_chosen(weights) + place, tl.load(rate)
    moved = tl.load(weight, live) - lr * tl.load(stack + slot, live).to(tl.float32)
    tl.store(weight, moved * (1 - lr * decay), live)


@functools.cache
def _table_of(shapes: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Uploaded once, in the warm-up, and kept: graphs hold its address."""
    return torch.tensor(shapes, dtype=torch.int32, device=device)


def _launch_on_stack(kernel: Any, stack: Tensor, lists: list[list[Tensor]], *numbers: Any) -> None:
    """Each list has a tensor for each matrix of the stack. Short launches repeat their first."""
    for first in range(0, len(stack), _AT_ONCE):
        part = slice(first, first + _AT_ONCE)
        shapes = _table_of(tuple((len(t), t[0].numel() // 8) for t in lists[0][part]), stack.device)
        tensors = [(*each[part], *[each[first]] * _AT_ONCE)[:_AT_ONCE] for each in lists]
        grid = stack.shape[1], math.ceil(stack.shape[2] / _MUON_BLOCK), len(shapes)
        layout = stack[part], shapes, stack.shape[2] // 8, _MUON_BLOCK
        launch_kernel(kernel, grid, *tensors, *numbers, *layout)


def _muon_suits(tensors: list[Tensor]) -> bool:
    """All in one layout, so that a filter's values lie in the same order in each."""
    return all(
        t.dtype == torch.float32
        and t.ndim == 4
        and t.is_contiguous(memory_format=torch.channels_last)
        and t[0].numel() % 8 == 0
        for t in tensors
    )


def _fused_muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    rate: Any,
    momentum: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    """`_stacked_muon_update`, in two passes over the weights."""
    if not _muon_suits(weights + grads + velocities):
        return _stacked_muon_update(weights, grads, velocities, rate, momentum, decay, dtype)
    rate = rate if torch.is_tensor(rate) else weights[0].new_full((), rate)  # one build for both
    for alike in _stacks(weights):
        ws, gs, vs = ([each[i] for i in alike] for each in (weights, grads, velocities))
        stack = ws[0].new_empty(len(ws), max(map(len, ws)), max(w[0].numel() for w in ws))
        _launch_on_stack(_gather_momentum, stack, [gs, vs], float(momentum))
        steps = orthogonalise(stack, dtype).contiguous()
        _launch_on_stack(_apply_update, steps, [ws], rate, float(decay))
