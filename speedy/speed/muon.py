# ---- Muon in two stacks: 18 matrix products a step, where one weight at a time takes 54 ----------

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from speedy.recipe.optimizers import muon_update, orthogonalise
from speedy.speed.basics import _close

_STOCK_MUON_UPDATE = muon_update  # a notebook or a program may put another under that name


def _orthogonalise_filters(updates: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """All in one stack, a row for each filter. Padding with zeros changes no result."""
    banks = [update.movedim(1, -1) for update in updates]  # (filters, 3, 3, C), as they are stored
    rows, columns = max(map(len, banks)), max(bank[0].numel() for bank in banks)
    stack = banks[0].new_zeros(len(banks), rows, columns)

    def slots(stack: Tensor) -> list[Tensor]:
        return [stack[i, : len(b), : b[0].numel()].view(b.shape) for i, b in enumerate(banks)]

    torch._foreach_copy_(slots(stack), banks)
    return [slot.movedim(-1, 1) for slot in slots(orthogonalise(stack, dtype).to(stack.dtype))]


def _stacks(weights: list[Tensor]) -> list[list[int]]:
    """Which weights go together: the widest apart from the rest, so that little is padding."""
    widest = max(map(len, weights))
    narrow = [i for i, weight in enumerate(weights) if len(weight) < widest]
    wide = [i for i, weight in enumerate(weights) if len(weight) == widest]
    return [narrow, wide] if narrow else [wide]


def _stacked_muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    rate: Any,
    momentum: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    """`muon_update`, with each operation on many weights at once."""
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, grads)
    updates = torch._foreach_add(grads, velocities, alpha=momentum)
    for alike in _stacks(weights):
        steps = _orthogonalise_filters([updates[i] for i in alike], dtype)
        torch._foreach_sub_([weights[i] for i in alike], torch._foreach_mul(steps, rate))
    torch._foreach_mul_(weights, 1 - rate * decay)


def _check_stacking(shapes: list[torch.Size], device: torch.device) -> None:
    """One update of noise, in fp64, both ways."""
    noise = [torch.randn(3, *shape, dtype=torch.float64, device=device) for shape in shapes]

    def after(update: Any) -> list[Tensor]:
        weights, grads, velocities = ([each[k].clone() for each in noise] for k in range(3))
        update(weights, grads, velocities, 0.2, 0.6, 0.1, torch.float64)
        return weights + velocities

    if not _close(after(_stacked_muon_update), after(muon_update), 1e-9):
        raise ValueError("its update differs from that of your edit")
