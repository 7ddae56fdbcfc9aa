# ---- Optimizers and Lookahead-EMA ----------------------------------------------------------------

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedy.recipe.network import (
    _having,
)
from speedy.recipe.settings import Hyp


def orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[fast] Push every singular value of each (rows, columns) matrix in a stack towards 1.

    Three Newton-Schulz steps do it roughly, which is enough, and with matrix products alone.
    """
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)  # now small enough for fp16
    for _ in range(3):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7391, alpha=2.0843), x, beta=3.4576)
    return x


def _orthogonalise_filters(updates: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """[fast] All in one stack, a row for each filter. Padding with zeros changes no result."""
    banks = [update.movedim(1, -1) for update in updates]  # (filters, 3, 3, C), as they are stored
    rows, columns = max(map(len, banks)), max(bank[0].numel() for bank in banks)
    stack = banks[0].new_zeros(len(banks), rows, columns)

    def slots(stack: Tensor) -> list[Tensor]:
        return [stack[i, : len(b), : b[0].numel()].view(b.shape) for i, b in enumerate(banks)]

    torch._foreach_copy_(slots(stack), banks)
    return [slot.movedim(-1, 1) for slot in slots(orthogonalise(stack, dtype).to(stack.dtype))]


def muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    rate: Any,
    momentum: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, grads)
    updates = torch._foreach_add(grads, velocities, alpha=momentum)  # Nesterov
    widest = max(map(len, weights))
    for wide in {len(w) == widest for w in weights}:  # two stacks, so that little is padding
        alike = [i for i, w in enumerate(weights) if (len(w) == widest) == wide]
        steps = _orthogonalise_filters([updates[i] for i in alike], dtype)
        torch._foreach_sub_([weights[i] for i in alike], torch._foreach_mul(steps, rate))
    torch._foreach_mul_(weights, 1 - rate * decay)


class Muon(Optimizer):
    """[fast] Momentum whose update is orthogonalised, so that rare directions learn as fast."""

    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(weights, defaults)
        self.dtype, self.update, self.rescaled_at = dtype, muon_update, 0
        self.weights = self.param_groups[0]["params"]
        for weight in self.weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group, weights = self.param_groups[0], [w for w in self.weights if w.grad is not None]
        velocities = [self.state[w]["momentum_buffer"] for w in weights]
        numbers = group["lr"], group["momentum"], group["decay"]
        self.update(weights, [w.grad for w in weights], velocities, *numbers, self.dtype)

    @torch.no_grad()
    def rescale(self, step: int) -> None:
        """Reset each weight's norm: often at first, then rarely, so growth lowers the real rate."""
        if step + 1 - self.rescaled_at >= 2 + step // 18:
            self.rescaled_at = step + 1
            for weight in self.weights:
                weight.mul_(math.sqrt(len(weight)) / weight.norm())


def make_optimizers(net: nn.Module, h: Hyp, dtype: torch.dtype, fused: bool) -> list[Optimizer]:
    """SGD, with Muon beside it if asked. CUDA graphs need `fused`: its rate is on the device."""
    shrink = h["weight_decay"] * h["batch_size"]
    resting = {p for stem in _having(net, "fit_whitening") for p in stem.parameters(recurse=False)}
    members: dict[str, list[Tensor]] = {}
    for p in (p for p in net.parameters() if p.requires_grad):
        kind = "muon" if h["muon"] and p.ndim == 4 else "weights" if p.ndim > 1 else "biases"
        members.setdefault("stem.bias" if p in resting and p.ndim == 1 else kind, []).append(p)
    filters, groups = members.pop("muon", []), []
    for name, params in members.items():
        rate = h["lr"] if name == "weights" else h["bias_lr"]
        # PyTorch multiplies the decay by the rate; dividing first makes all shrink equally fast.
        groups.append({"name": name, "params": params, "lr": rate, "weight_decay": shrink / rate})
    sgd = torch.optim.SGD(
        groups, momentum=h["momentum"], nesterov=h["momentum"] > 0, foreach=not fused, fused=fused
    )
    if not filters:
        return [sgd]
    return [sgd, Muon(filters, dtype, lr=h["muon_lr"], momentum=h["muon_momentum"], decay=shrink)]


class LookaheadEMA:
    """A running average of the net, from which the net restarts after every blend."""

    def __init__(self, net: nn.Module) -> None:
        # These share the net's memory, and include BatchNorm's running statistics.
        self.live = {k: t for k, t in net.state_dict().items() if t.is_floating_point()}
        self.average: dict[str, Tensor] = {}

    def blend(self, decay: float) -> None:
        self.average = self.average or {name: t.clone() for name, t in self.live.items()}
        live, average = list(self.live.values()), list(self.average.values())
        torch._foreach_lerp_(average, live, 1 - decay)
        torch._foreach_copy_(live, average)  # in place: the optimizers hold these very tensors
