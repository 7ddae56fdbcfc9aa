"""How the net of `fast` starts: whitening in both signs, Dirac filters and a head of unit size."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.recipes.phases import phase_of
from speedy_cifar.scripts import Hyp, Mixin


class BothSigns(nn.Module):
    """A frozen projection to each filter and its negative, as GELU drops what is negative."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        identity = torch.eye(filters)
        self.weight = nn.Buffer(torch.cat([identity, -identity]), persistent=False)
        self.bias = nn.Parameter(torch.empty(2 * filters).uniform_(-1, 1) / math.sqrt(filters))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


def stems_of(net: nn.Module) -> list[Any]:
    """By what they hold, since every copy of the script has a `Stem` of its own."""
    return [m for m in net.modules() if hasattr(m, "filters") and hasattr(m, "projection")]


def is_whitened(stem: Any) -> bool:
    filters = stem.filters.flatten(1).cpu()
    return not filters.equal(torch.eye(*filters.shape, dtype=filters.dtype))


def stem_ratio(channels: int, width: int) -> float:
    """The `widen_stem` that gives this many channels. The script rounds up."""
    return (channels - 0.5) / width


def net_settings(h: Hyp, channels: int) -> Hyp:
    """`h` as the script's net must be given it, before `restart`."""
    if h["both_signs"]:
        h = h | {"widen_stem": stem_ratio(8 * channels, h["width"])}
    if h["unit_head"]:  # it takes the mean over its inputs, not the sum
        h = h | {"logit_scale": h["logit_scale"] / math.ceil(h["width"] * h["widen_third"])}
    return h


def restart(net: Any, h: Hyp) -> Any:
    """Give the script's net the start that `h` asks for."""
    if h["both_signs"]:
        net.stem.projection = BothSigns(len(net.stem.filters))
    for layer in net.modules():
        if h["dirac"] and isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight.data[: layer.in_channels])
    if h["unit_head"]:
        nn.init.normal_([m for m in net.modules() if isinstance(m, nn.Linear)][-1].weight)
    return net


class FastStart(Mixin):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        biases = [layer.bias for layer in self.net.modules() if isinstance(layer, BothSigns)]
        self.stem_biases = [bias for bias in biases if bias.requires_grad]

    def make_net(self) -> nn.Module:
        return restart(super().make_net(), self.h)

    def make_optimizers(self) -> list[Any]:
        """The stem's bias has a schedule of its own, and so needs a group of its own."""
        optimizers = super().make_optimizers()
        biases = {layer.bias for layer in self.net.modules() if isinstance(layer, BothSigns)}
        for optimizer in optimizers:
            for group in list(optimizer.param_groups):
                if found := [p for p in group["params"] if p in biases]:
                    group["params"] = [p for p in group["params"] if p not in biases]
                    optimizer.add_param_group(group | {"params": found, "settles": True})
        return optimizers

    def whiten(self, stem: Any, images: Tensor) -> None:
        stride = len(images) // (self.h["whiten_images"] or len(images))
        super().whiten(stem, images[:: max(1, stride)])
        if self.h["dirac"]:
            # Grey saved as RGB has patterns that never vary. A Dirac start would hand their
            # constant output to BatchNorm, which would multiply its gradient by a million.
            variances = 1 / stem.filters.square().sum((1, 2, 3)) - self.h["whiten_eps"]
            varying = stem.filters[variances >= variances.max().clamp(max=1e-5)]  # CIFAR has 6e-4
            stem.filters.copy_(varying[torch.arange(len(stem.filters)) % len(varying)])

    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        for bias in self.stem_biases:
            bias.requires_grad = phase_of(self, self.step).bias_learns
        return super().augment(ids)

    def set_learning_rates(self, progress: float) -> None:
        """The fall may end before the run does. The stem's bias settles in its first steps."""
        h = self.h
        if progress > h["warmup"]:
            fallen = min(1, (progress - h["warmup"]) / max(h["decay_until"] - h["warmup"], 1e-9))
            progress = h["warmup"] + fallen * (1 - h["warmup"])
        super().set_learning_rates(progress)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            if group.get("settles"):
                group["lr"] = group["peak_lr"] * max(0, 1 - self.step / (h["stem_bias_steps"] or 1))
