# ---- Optimizers and Lookahead-EMA ----------------------------------------------------------------

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from speedy.recipe.settings import Hyp


def orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[fast] Push every singular value of each (rows, columns) matrix in a stack towards 1.

    Three Newton-Schulz steps do it roughly, which is enough, and with matrix products alone.
    """
    a, b, c = 3.4576, -4.7391, 2.0843  # a step turns a singular value s into as + bs^3 + cs^5
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)  # now small enough for fp16
    for _ in range(3):
        gram = x @ x.mT
        mix = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, mix, x, beta=a)  # a * x + mix @ x
    return x


def muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    rate: Any,
    momentum: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    for weight, grad, velocity in zip(weights, grads, velocities, strict=True):
        velocity.mul_(momentum).add_(grad)
        update = grad + momentum * velocity  # Nesterov
        update = orthogonalise(update.flatten(1)[None], dtype)  # a row for each filter
        weight -= rate * update.view(weight.shape).to(weight.dtype)
        weight *= 1 - rate * decay


class Muon(Optimizer):
    """[fast] Momentum whose update is orthogonalised, so that rare directions learn as fast."""

    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(weights, defaults)
        self.dtype, self.rescaled_at = dtype, 0
        self.update = muon_update  # Part 2 has a faster one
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


def _parameters_by_role(net: nn.Module, h: Hyp) -> dict[str, list[Tensor]]:
    """Mostly by shape, so that a layer that you add finds its place."""
    stems = [layer for layer in net.modules() if hasattr(layer, "fit_whitening")]
    in_a_stem = {p for stem in stems for p in stem.parameters(recurse=False)}
    roles: dict[str, list[Tensor]] = {}
    for p in net.parameters():
        if not p.requires_grad:
            continue
        if p.ndim == 4 and h["muon"]:
            role = "filters"
        elif p.ndim > 1:
            role = "weights"
        elif p in in_a_stem:
            role = "stem.bias"
        else:
            role = "biases"
        roles.setdefault(role, []).append(p)
    return roles


def make_optimizers(net: nn.Module, h: Hyp, dtype: torch.dtype, fused: bool) -> list[Optimizer]:
    """SGD, with Muon beside it if asked. CUDA graphs need `fused`: its rate is on the device."""
    shrink = h["weight_decay"] * h["batch_size"]
    # PyTorch multiplies the decay by the rate; dividing first makes all shrink equally fast.
    weights = {"lr": h["lr"], "weight_decay": shrink / h["lr"]}
    biases = {"lr": h["bias_lr"], "weight_decay": shrink / h["bias_lr"]}
    options = {"weights": weights, "biases": biases, "stem.bias": biases | {"settles": True}}
    roles = _parameters_by_role(net, h)
    filters = roles.pop("filters", [])
    groups = [{"name": role, "params": params, **options[role]} for role, params in roles.items()]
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
