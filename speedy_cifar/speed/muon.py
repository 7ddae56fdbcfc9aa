"""Muon's momentum and update in Triton, on each side of a graph of `orthogonalise`."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from speedy_cifar.recipes.muon import Muon
from speedy_cifar.speed.check import require_equal
from speedy_cifar.speed.graphs import Pool
from speedy_cifar.speed.launch import launch_kernel, tl

_AT_ONCE = 4  # weights a launch: the widest stack of the recipes
_MUON_BLOCK = 512  # values of a filter that one program takes


def tl_chosen(tensors: tl.tuple) -> tl.tensor:
    """This program's one of the launch's tensors."""
    chosen = tensors[0]
    for k in tl.static_range(1, len(tensors)):
        if tl.program_id(2) == k:
            chosen = tensors[k]
    return chosen


def tl_places(shapes: tl.tensor, eights: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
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
    place, live, slot, in_stack = tl_places(shapes, eights, BLOCK)
    grad = tl.load(tl_chosen(grads) + place, live, 0.0)
    velocity = tl_chosen(velocities) + place
    faster = momentum * tl.load(velocity, live, 0.0) + grad
    tl.store(velocity, faster, live)
    tl.store(stack + slot, grad + momentum * faster, in_stack)


def _apply_update(
    weights: tl.tuple,
    lr: tl.tensor,
    decay: tl.tensor,
    stack: tl.tensor,
    shapes: tl.tensor,
    eights: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    place, live, slot, _ = tl_places(shapes, eights, BLOCK)
    weight = tl_chosen(weights) + place
    moved = tl.load(weight, live) - lr * tl.load(stack + slot, live).to(tl.float32)
    tl.store(weight, moved * (1 - lr * decay), live)


@functools.cache
def _table_of(shapes: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Uploaded once, in the warm-up, so that no step waits for a copy."""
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


def _suit(tensors: list[Any]) -> bool:
    """All in one layout, so that a filter's values lie in the same order in each."""
    return all(
        t is not None
        and t.dtype == torch.float32
        and t.is_contiguous(memory_format=torch.channels_last)
        and t.numel() // len(t) % 8 == 0
        for t in tensors
    )


class TunedMuon(Muon):
    """In the place of a `Muon` that has taken no step. Raises if their steps differ."""

    def __init__(self, plain: Muon, fused: bool, graphed: bool) -> None:
        super().__init__(plain.weights, plain.dtype, **plain.defaults)
        self.fused, self.replay = fused and _suit(self.weights), None
        if graphed:  # the rehearsal has done any lazy set-up
            self.replay, self.updates = Pool().capture(super().orthogonalised)
        require_equal(_trial(self), _trial(plain), self.dtype, "its step")

    def gather(self, weights: list[Tensor], stack: Tensor) -> None:
        grads: list[Any] = [weight.grad for weight in weights]
        if not (self.fused and _suit(grads)):
            return super().gather(weights, stack)
        velocities = [self.state[weight]["momentum_buffer"] for weight in weights]
        momentum = float(self.param_groups[0]["momentum"])
        _launch_on_stack(_gather_momentum, stack, [grads, velocities], momentum)

    def orthogonalised(self) -> list[Tensor]:
        if not self.replay:
            return super().orthogonalised()
        self.replay()
        return self.updates

    def apply(self, weights: list[Tensor], updates: Tensor) -> None:
        if not (self.fused and _suit([weight.grad for weight in weights] + weights)):
            return super().apply(weights, updates)
        numbers = (float(self.param_groups[0][key]) for key in ("lr", "decay"))
        _launch_on_stack(_apply_update, updates, [weights], *numbers)


@torch.no_grad()
def _trial(muon: Muon) -> list[Tensor]:
    """How two steps on noise move the weights and the momentum. They are then undone."""
    state = muon.weights + [muon.state[weight]["momentum_buffer"] for weight in muon.weights]
    before = [tensor.clone() for tensor in state]
    torch.manual_seed(0)
    try:
        for _ in range(2):
            for weight in muon.weights:
                weight.grad = torch.randn_like(weight)
            muon.step()
        return list(map(torch.sub, state, before))
    finally:
        torch._foreach_copy_(state, before)
        muon.zero_grad()
