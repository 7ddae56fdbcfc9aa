# ---- Trying a fused layer against Part 1's, on the run's own device and shapes -------------------

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speedy.recipe.network import Group, Stem, _autocast, forward
from speedy.recipe.schedule import Phase
from speedy.speed.basics import now
from speedy.speed.block import _block_suits, _fused_group
from speedy.speed.casts import _HalfCopies, _learning_convs
from speedy.speed.graphs import cuda_graph
from speedy.speed.muon import _stacked_muon_update
from speedy.speed.muon_kernels import _fused_muon_update, _muon_suits
from speedy.speed.stem import _fused_stem, _stem_suits
from speedy.speed.swaps import _swapped, _swaps

_Call = Callable[[], list[Tensor]]  # does some work, and gives all that came of it
_Pair = tuple[_Call, _Call]  # the fused way, and the plain way


class _Case(NamedTuple):
    """One shape of batch that a run meets, and how often."""

    phase: Phase
    training: bool
    times: int


def _inputs_of(twin: nn.Module, images: Tensor) -> dict[nn.Module, Tensor]:
    """What each module is given first, in a pass over these images."""
    inputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, given: Any) -> None:
        if type(module) in (Stem, Group):
            inputs.setdefault(module, given[0])

    with nn.modules.module.register_module_forward_pre_hook(keep), torch.no_grad():
        forward(twin.train(), images)
    return inputs


def _there_and_back(function: Any, layer: Any, x: Tensor, tricks: set[str]) -> _Call:
    """`function(layer, x)` on a copy of the layer; in training, its gradients too."""
    layer = copy.deepcopy(layer)
    learning = [t for t in (x, *layer.parameters()) if t.requires_grad]

    @functools.cache
    def pull(shape: torch.Size) -> Tensor:
        """Both ways get the same, and it is small enough for its sums to fit fp16."""
        rng = torch.Generator(x.device).manual_seed(0)
        noise = 1 + torch.randn(shape, device=x.device, generator=rng)
        noise /= math.sqrt(noise[:, 0].numel())
        return noise.to(x.dtype, memory_format=torch.channels_last)

    def call() -> list[Tensor]:
        with torch.set_grad_enabled(layer.training), _swapped(_swaps(layer, tricks)), _autocast(x):
            y = function(layer, x)
        if not y.requires_grad:
            return [y, *layer.buffers()]
        return [y.detach(), *torch.autograd.grad(y, learning, pull(y.shape)), *layer.buffers()]

    return call


def _group_pairs(group: Any, inputs: Any, dtype: torch.dtype, tricks: set[str]) -> list[_Pair]:
    x = inputs[group].detach().requires_grad_()
    with torch.no_grad(), _autocast(x):
        maps = group.conv1(x)
        halves = (group.norm1, maps, True), (group.norm2, maps, False)
        if not any(_block_suits(group, *half, None) for half in halves):
            return []
    fused, plain = (_there_and_back(f, group, x, tricks) for f in (_fused_group, Group.forward))
    return [(fused, plain)]


def _stem_pairs(stem: Any, inputs: Any, dtype: torch.dtype, tricks: set[str]) -> list[_Pair]:
    x = inputs[stem]
    with torch.set_grad_enabled(stem.training):
        if not _stem_suits(stem, x):
            return []
    fused, plain = (_there_and_back(f, stem, x, tricks) for f in (_fused_stem, Stem.forward))
    return [(fused, plain)]


def _cast_pairs(groups: Any, inputs: Any, dtype: torch.dtype, tricks: set[str]) -> list[_Pair]:
    weights = [conv.weight for conv in _learning_convs(groups)]

    def casting(together: bool) -> list[Tensor]:
        halves = _HalfCopies.apply(dtype, *weights) if together else [w.to(dtype) for w in weights]
        values = [half.detach() for half in halves]
        return [*values, *torch.autograd.grad(halves, weights, values)]

    pair = functools.partial(casting, True), functools.partial(casting, False)
    return [pair] if groups.training and weights and dtype.itemsize == 2 else []


def _muon_pairs(muon: Any, inputs: Any, dtype: torch.dtype, tricks: set[str]) -> list[_Pair]:
    """Against the stacks, which have been shown to equal Part 1's update, and are faster."""
    noise = [[torch.randn_like(weight) for weight in muon.weights] for _ in range(3)]
    rate = torch.full((), 0.2, device=noise[0][0].device)

    def updating(update: Any) -> _Call:
        weights, grads, velocities = ([t / 100 for t in each] for each in noise)  # steps show

        def call() -> list[Tensor]:
            update(weights, grads, velocities, rate, 0.6, 0.5, muon.dtype)
            return weights + velocities

        return call

    pair = updating(_fused_muon_update), updating(_stacked_muon_update)
    return [pair] if _muon_suits(muon.weights) else []


def _agree(fused: list[Tensor], plain: list[Tensor], dtype: torch.dtype) -> bool:
    """To rounding, both on the whole and in the worst place. NaN agrees with nothing."""
    share = 0.1 if dtype == torch.bfloat16 else 0.02
    return all(
        (a.float() - b.float()).norm(p) <= share * b.float().norm(p)
        for a, b in zip(fused, plain, strict=True)
        for p in (2, math.inf)
    )


def _seconds_in_a_graph(calls: list[_Call], device: torch.device) -> float:
    """Of all the calls together, and without Python's time to launch them."""
    anchor = torch.zeros((), device=device)  # tells `cuda_graph` the device
    pool = torch.cuda.graph_pool_handle()
    replay = cuda_graph(lambda _: [call() for call in calls], nn.Identity(), anchor, pool=pool)
    laps = []
    for _ in range(2):  # the first may meet a card that is still waking
        started = now(device)
        for _ in range(10):
            replay(anchor)
        laps.append((now(device) - started) / 10)
    return min(laps)
