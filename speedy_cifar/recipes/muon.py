"""Muon for the convolutions. reference/fast.py has it in its plainest form, with the reasons."""

import math
from typing import Any

import torch
from torch import Tensor

from speedy_cifar.scripts import Mixin

_STEPS = 3  # of Newton-Schulz


def orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value of each (rows, columns) matrix in a stack roughly towards 1."""
    a, b, c = 3.4576, -4.7391, 2.0843  # a step turns a singular value s into as + bs^3 + cs^5
    norms = x.norm(dim=(1, 2), keepdim=True) + 1e-7
    x = torch.div(x, norms, out=torch.empty_like(x, dtype=dtype))  # now small enough for fp16
    for _ in range(_STEPS):
        gram = x @ x.mT
        mix = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, mix, x, beta=a)  # a * x + mix @ x
    return x


def _slot(stack: Tensor, place: int, weight: Tensor) -> Tensor:
    """A weight's part of a stack, in the weight's shape: a row for each channels-last filter."""
    filters, channels, *kernel = weight.shape
    rows = stack[place, :filters, : weight[0].numel()]
    return rows.unflatten(1, (*kernel, channels)).movedim(-1, 1)


class Muon(torch.optim.Optimizer):
    """It works on two stacks of weights: 18 matrix products a step, where one by one takes 54."""

    def __init__(self, weights: list[Tensor], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(weights, defaults)
        self.weights, self.dtype, self.rescaled_at = weights, dtype, -1
        for weight in weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        # Padding with zeros changes no result. The widest go apart, so that there is little of it.
        widest = max(map(len, weights))
        narrow = [weight for weight in weights if len(weight) < widest]
        wide = [weight for weight in weights if len(weight) == widest]
        self.stacked = [narrow, wide] if narrow else [wide]
        self.stacks = [
            ws[0].new_zeros(len(ws), max(map(len, ws)), max(w[0].numel() for w in ws))
            for ws in self.stacked
        ]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for weights, stack in zip(self.stacked, self.stacks, strict=True):
            self.gather(weights, stack)
        for weights, updates in zip(self.stacked, self.orthogonalised(), strict=True):
            self.apply(weights, updates)

    def gather(self, weights: list[Tensor], stack: Tensor) -> None:
        """Put each weight's Nesterov update in the stack."""
        momentum = self.param_groups[0]["momentum"]
        for place, weight in enumerate(weights):
            if weight.grad is not None:
                velocity = self.state[weight]["momentum_buffer"].mul_(momentum).add_(weight.grad)
                _slot(stack, place, weight).copy_(weight.grad.add(velocity, alpha=momentum))

    def orthogonalised(self) -> list[Tensor]:
        return [orthogonalise(stack, self.dtype) for stack in self.stacks]

    def apply(self, weights: list[Tensor], updates: Tensor) -> None:
        lr, decay = self.param_groups[0]["lr"], self.param_groups[0]["decay"]
        for place, weight in enumerate(weights):
            if weight.grad is not None:
                weight.sub_(_slot(updates, place, weight), alpha=lr).mul_(1 - lr * decay)

    @torch.no_grad()
    def rescale(self, step: int) -> None:
        """Reset each weight's norm: often at first, then rarely, so that growth lets it settle."""
        if step - self.rescaled_at >= 2 + step // 18:
            self.rescaled_at = step
            for weight in self.weights:
                weight.mul_(math.sqrt(len(weight)) / weight.norm().clamp(min=1e-12))  # zeros stay

    def flops_per_step(self) -> int:
        shapes = (stack.shape for stack in self.stacks)
        return sum(2 * _STEPS * n * rows**2 * (2 * columns + rows) for n, rows, columns in shapes)


class WithMuon(Mixin):
    def make_optimizers(self) -> list[Any]:
        """The script's own optimizer keeps everything but the filters."""
        h, optimizers = self.h, super().make_optimizers()
        filters = [p for p in self.net.parameters() if p.ndim == 4 and p.requires_grad]
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [p for p in group["params"] if p.ndim != 4]
        numbers = {"lr": h["muon_lr"], "momentum": h["muon_momentum"]}
        numbers["decay"] = h["weight_decay"] * self.batch_size
        return [*optimizers, Muon(filters, self.dtype, **numbers)] if filters else optimizers

    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """This comes before the forward pass, so BatchNorm's statistics see the new scale."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon) and self.h["muon_rescale"]:
                optimizer.rescale(self.step)
        return super().augment(ids)
