# ---- The network ---------------------------------------------------------------------------------

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speedy.recipe.data import Scale
from speedy.recipe.settings import Hyp


def memory_format(h: Hyp) -> torch.memory_format:
    return torch.channels_last if h["channels_last"] else torch.contiguous_format


def _autocast(x: Tensor, on: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Half-precision `x` turns autocast on. Weights stay fp32, so that small updates count."""
    if (on and x.dtype.itemsize > 2) or x.is_meta:  # that device has no autocast
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, x.dtype, enabled=on, cache_enabled=False)


def whitening_filters(images: Tensor, scale: Scale, eps: float, centre: bool) -> Tensor:
    """(4C, C, 2, 2) filters whose outputs are uncorrelated and of about unit variance.

    Neighbouring pixels are nearly equal, so a few directions hold almost all of a patch's variance,
    and gradient descent would crawl along the rest.
    """
    sums, products = [], []
    for part in images.split(max(1, 2**21 // images[0].numel())):
        windows = scale(part).unfold(2, 2, 1).unfold(3, 2, 1)  # (n, C, H-1, W-1, 2, 2)
        patches = windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)  # (n, 4C, positions)
        sums.append(patches.mean(2).sum(0))
        products.append((patches @ patches.mT).sum(0) / patches.shape[2])
    # One covariance for the whole set. It is tiny, so the CPU takes it: not every GPU has `eigh`.
    mean, moments = (torch.stack(s).cpu().double().sum(0) / len(images) for s in (sums, products))
    values, vectors = torch.linalg.eigh(moments - mean.outer(mean) if centre else moments)
    return (vectors / (values.clamp(min=0) + eps).sqrt()).T.reshape(len(mean), -1, 2, 2).float()


def _without_blind(filters: Tensor, eps: float) -> Tensor:
    """[fast] Put copies of the other filters in place of any that see no variance.

    Grey saved as RGB has such directions. A Dirac start would hand their constant output to
    BatchNorm, which would multiply its gradient by a million.
    """
    variance = 1 / filters.square().sum((1, 2, 3)) - eps  # ascending; CIFAR-10's least is 6e-4
    seeing = filters[variance >= variance.max().clamp(max=1e-5)]
    return seeing[torch.arange(len(filters)) % len(seeing)]


class Stem(nn.Module):
    """Frozen whitening, then a learnt projection or [fast] both signs and a bias; then GELU."""

    filters: Tensor
    bias_learns = True  # a flag, because torch.compile can miss a change of `requires_grad`

    def __init__(self, h: Hyp, channels: int) -> None:
        super().__init__()
        self.h, patch = h, 4 * channels
        self.outputs = 2 * patch if h["both_signs"] else max(1, h["width"] // 2)
        self._unfitted = torch.eye(patch).view(patch, channels, 2, 2)
        self.register_buffer("filters", self._unfitted.clone())
        if h["both_signs"]:
            self.bias = nn.Parameter(torch.empty(self.outputs).uniform_(-1, 1) / math.sqrt(patch))
        else:
            self.projection = nn.Linear(patch, self.outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with _autocast(x):
            return F.gelu(self._both_signs(x) if self.h["both_signs"] else self._project(x))

    def _project(self, x: Tensor) -> Tensor:
        white = F.conv2d(x, self.filters)  # (B, 12, 31, 31)
        return self.projection(white.movedim(1, -1)).movedim(-1, 1)

    def _both_signs(self, x: Tensor) -> Tensor:
        """[fast] GELU all but drops what is negative; each filter's twin carries it."""
        bias = self.bias if self.bias_learns else self.bias.detach()
        return F.conv2d(x, torch.cat([self.filters, -self.filters]), bias.to(x.dtype))

    @property
    def whitened(self) -> bool:
        return not self.filters.to(self._unfitted).equal(self._unfitted)

    def fit_whitening(self, images: Tensor, scale: Scale, h: Hyp) -> None:
        """Only once, as trained weights depend on these filters; and only if it reads images."""
        if self.h["whiten"] and not self.whitened and images.shape[1] == self.filters.shape[1]:
            sample = images[:: max(1, len(images) // (h["whiten_images"] or len(images)))]
            filters = whitening_filters(sample, scale, h["whiten_eps"], centre=not h["both_signs"])
            self.filters.copy_(_without_blind(filters, h["whiten_eps"]) if h["dirac"] else filters)


class Conv(nn.Conv2d):
    def __init__(self, h: Hyp, inputs: int, outputs: int, pooled: bool) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)
        self.trim = pooled and h["trim"]  # for Part 2
        if h["dirac"]:
            nn.init.dirac_(self.weight.data[:inputs])

    def forward(self, x: Tensor) -> Tensor:
        with _autocast(x):
            return super().forward(x)


class BatchNorm(nn.BatchNorm2d):
    """In fp32, where an eps of 1e-12 is not zero. The scale is frozen, as cuDNN needs one."""

    def __init__(self, h: Hyp, channels: int) -> None:
        super().__init__(channels, eps=1e-12, momentum=h["bn_momentum"])
        self.weight.requires_grad = False


def plain_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 2)


class Group(nn.Module):
    """Convolve, halve the map, convolve. Pooling first leaves BatchNorm a quarter of the work."""

    def __init__(self, h: Hyp, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = Conv(h, inputs, outputs, pooled=True)
        self.pool = plain_pool
        self.norm1 = BatchNorm(h, outputs)
        self.conv2 = Conv(h, outputs, outputs, pooled=False)
        self.norm2 = BatchNorm(h, outputs)
        self.activation = getattr(F, h["activation"])
        self.residual = h["residual"]

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.norm1(self.pool(self.conv1(x))))
        y = self.activation(self.norm2(self.conv2(x)))
        return x + y if self.residual else y


class SpeedyResNet(nn.Module):
    """Scaled images, in any precision, to fp32 logits. Shapes are those of `speedy` on CIFAR-10."""

    _precise: Tensor  # has the weights' type, whichever layers you replace

    def __init__(self, h: Hyp, channels: int = 3, classes: int = 10) -> None:
        super().__init__()
        a, b, c = (math.ceil(h["width"] * k) for k in (1, h["widen_second"], h["widen_third"]))
        self.stem = Stem(h, channels)  # (B, 32, 31, 31)
        self.groups = nn.Sequential(
            Group(h, self.stem.outputs, a),  # (B, 64, 15, 15)
            Group(h, a, b),  # (B, 256, 7, 7)
            Group(h, b, c),  # (B, 512, 3, 3)
        )
        self.head = nn.Linear(c, classes, bias=False)
        self.logit_scale = h["logit_scale"] / (c if h["unit_head"] else 1)
        if h["unit_head"]:
            nn.init.normal_(self.head.weight)
        self.register_buffer("_precise", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with _autocast(x):
            x = self.groups(self.stem(x))
        # The maximum over the map, taken so that its gradient is channels-last too: (B, 512).
        features = x.permute(0, 2, 3, 1).flatten(1, 2).max(1).values.to(self._precise.dtype)
        if type(self.head) is nn.Identity:  # there are no logits to scale
            return features
        with _autocast(features, on=False):  # the head is tiny, so fp32 costs nothing
            return self.head(features) * self.logit_scale

    @torch.no_grad()
    def normalise_rows(self) -> None:
        """p-norm weight normalisation: the rows may turn, but not grow or shrink."""
        for layer, p in ((getattr(self.stem, "projection", None), 2.2), (self.head, 5)):
            if layer is not None:
                layer.weight.div_(layer.weight.norm(p, dim=1, keepdim=True))


def forward(net: nn.Module, x: Tensor) -> Tensor:
    """Logits of any model, computed in the precision of `x` and returned in fp32 at least."""
    with _autocast(x):
        return net(x).to(torch.promote_types(x.dtype, torch.float32))
