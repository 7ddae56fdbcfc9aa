# ---- The families of fused kernels, and when each may run ----------------------------------------

from __future__ import annotations

import copy
import gc
import hashlib
import inspect
import math
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from speedy.recipe.network import BatchNorm, Conv, Group, Stem, plain_pool
from speedy.recipe.optimizers import Muon, muon_update
from speedy.recipe.schedule import Phase
from speedy.speed.basics import brief
from speedy.speed.block import _fused_group
from speedy.speed.casts import _with_half_copies
from speedy.speed.muon import _stacked_muon_update
from speedy.speed.muon_kernels import _fused_muon_update
from speedy.speed.stem import _fused_stem
from speedy.speed.swaps import _hooked, _Swaps
from speedy.speed.trials import (
    _agree,
    _Case,
    _cast_pairs,
    _group_pairs,
    _inputs_of,
    _muon_pairs,
    _Pair,
    _seconds_in_a_graph,
    _stem_pairs,
)

_KERNEL_DEVICES = ("cuda",)

# The kernels stand in for these, so they would undo an edit, and not every edit shows in a trial.
# If you change one for good, make the kernels agree, and put its new `_hash_of_code` here.
_STOCK_CODE = {
    "Group": "0cc935a3",
    "BatchNorm": "ca7ab0a3",
    "plain_pool": "32fac660",
    "Stem": "b575a49c",
    "Conv": "98e322f1",
    "Muon": "cf02ec34",
    "muon_update": "4bc875b7",
}


def _hash_of_code(thing: Any) -> str:
    """Of a function's text, or that of a class's methods, less comments and empty lines."""

    def text_of(function: Any) -> str:
        if not inspect.isfunction(function):
            return repr(function)
        if function.__globals__.get("__name__", "").startswith("torch."):  # as `no_grad` wraps it
            return text_of(getattr(function, "__wrapped__", None))
        return inspect.getsource(function.__code__)

    parts = vars(thing).values() if inspect.isclass(thing) else [thing]
    text = "".join(text_of(part) for part in parts if callable(part))
    lines = (line.partition("#")[0].rstrip() for line in text.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:8]


def _stock_code() -> dict[str, Any]:
    """Looked up anew each time, as a notebook may define any of them again."""
    things = Group, BatchNorm, plain_pool, Stem, Conv, Muon, muon_update
    return dict(zip(_STOCK_CODE, things, strict=True))


def _of_kind(kind: type, things: Iterable[Any]) -> list[Any]:
    return [thing for thing in things if type(thing) is kind]


def _sequences_of_groups(net: nn.Module, muons: list[Any]) -> list[Any]:
    sequences = _of_kind(nn.Sequential, net.modules())
    return [layers for layers in sequences if len(_of_kind(Group, layers)) == len(layers) > 0]


class _Family(NamedTuple):
    name: str
    code: tuple[str, ...]  # of `_STOCK_CODE`
    members: Callable[[nn.Module, list[Any]], list[Any]]  # of a net and its Muons
    fused: Any  # a member's `forward`, or Muon's `update`
    pairs: Callable[..., list[_Pair]]  # what to compare and time, for one member

    def swaps(self, net: nn.Module, muons: list[Any]) -> _Swaps | None:
        """None if a member is watched: its hooks would not be called, or see other things."""
        swaps: _Swaps = []
        for member in self.members(net, muons):
            layer = isinstance(member, nn.Module)
            if _hooked(*member.modules()) if layer else _hooked(member):
                return None
            if layer:
                swaps.append((vars(member), "forward", MethodType(self.fused, member)))
            elif member.update is _stacked_muon_update:
                swaps.append((vars(member), "update", self.fused))
        return swaps


_FAMILIES = (
    _Family(
        name="groups",
        code=("Group", "BatchNorm", "plain_pool"),
        members=lambda net, muons: _of_kind(Group, net.modules()),
        fused=_fused_group,
        pairs=_group_pairs,
    ),
    _Family(
        name="stem",
        code=("Stem",),
        members=lambda net, muons: _of_kind(Stem, net.modules()),
        fused=_fused_stem,
        pairs=_stem_pairs,
    ),
    _Family(
        name="casts",
        code=("Group", "Conv"),
        members=_sequences_of_groups,
        fused=_with_half_copies,
        pairs=_cast_pairs,
    ),
    _Family(
        name="muon",
        code=("Muon", "muon_update"),
        members=lambda net, muons: _of_kind(Muon, muons),
        fused=_fused_muon_update,
        pairs=_muon_pairs,
    ),
)


def _check_untouched(family: _Family, net: nn.Module, muons: list[Any]) -> None:
    for name in family.code:
        if _hash_of_code(_stock_code()[name]) != _STOCK_CODE[name]:
            raise ValueError(f"{name} was edited")
    swaps = family.swaps(net, muons)
    if swaps is None:
        raise ValueError("there is a hook")
    if not swaps:
        raise ValueError("it needs Muon's stacking")
    if any(isinstance(module, nn.DataParallel) for module in net.modules()):
        raise ValueError("DataParallel copies the layers to other devices")


def _twin_of(net: nn.Module) -> nn.Module:
    """A copy to try things on, without the ones, zeros and identities that would hide a fault."""
    twin = copy.deepcopy(net)
    filters = [stem.filters for stem in _of_kind(Stem, twin.modules())]
    vectors = [t for t in twin.state_dict().values() if t.ndim == 1 and t.is_floating_point()]
    for tensor in filters + vectors:
        tensor.data += 0.2 * torch.rand_like(tensor)
    return twin


def _cases_of(run: Any) -> list[_Case]:
    cases = [_Case(phase, True, steps) for phase, steps in run.phases.items()]
    images = len(run.data.test_labels)
    batch = max(2, min(images, run.schedule.batch))
    return [*cases, _Case(Phase(batch, run.schedule.size, False), False, math.ceil(images / batch))]


def _time_both_ways(family: _Family, run: Any) -> list[float]:
    """The seconds that its work would take over the run, fused and plain. Raises if they differ."""
    gc.collect()  # an old graph that is collected during a capture spoils it
    twin, seconds = _twin_of(run.net), [0.0, 0.0]
    channels = run.data.train_images.shape[1]
    for phase, training, times in _cases_of(run):
        images = torch.randn(phase.batch, channels, *phase.size, device=run.device)
        inputs = _inputs_of(twin, images.to(run.dtype, memory_format=torch.channels_last))
        for stem in _of_kind(Stem, twin.modules()):
            stem.bias_learns = phase.bias_learns
        members = family.members(twin.train(training), run.muons if training else [])
        tricks = run._tricks if training else run._tricks & {"mask_pool"}
        pairs = [pair for m in members for pair in family.pairs(m, inputs, run.dtype, tricks)]
        if not all(_agree(fused(), plain(), run.dtype) for fused, plain in pairs):
            raise ValueError("its values differ from Part 1's")
        for way, calls in enumerate(zip(*pairs, strict=True)):
            seconds[way] += times * _seconds_in_a_graph(list(calls), run.device)
    return seconds


_TIMES: dict[str, list[float]] = {}  # a battery or a search tries each family once for its shapes


def _times_of(family: _Family, run: Any) -> list[float]:
    groups = [(group.activation, group.residual) for group in _of_kind(Group, run.net.modules())]
    weights = [(p.shape, p.requires_grad) for p in run.net.parameters()]
    layers = [type(module).__name__ for module in run.net.modules()]
    shapes = _cases_of(run), layers, groups, weights, sorted(run._tricks)
    key = repr([family.name, run.device, run.dtype, shapes])
    if key not in _TIMES:
        _TIMES[key] = _time_both_ways(family, run)
    return _TIMES[key]


def _verdict(family: _Family, run: Any) -> tuple[dict[str, Any], str | None]:
    """Its entry in the record; and if it is off, though it would have work to do, the reason."""
    try:
        _check_untouched(family, run.net, run.muons)
        if run.device.type == "meta":  # the lab counts there, where nothing can be compared
            return {"used": True}, None
        fused, plain = _times_of(family, run)
    except Exception as error:
        return {"used": False}, brief(error)
    entry = {"used": fused < plain, "seconds": fused, "plain_seconds": plain}
    return entry, "it is no faster here" if 0 < plain <= fused else None
