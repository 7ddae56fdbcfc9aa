# ---- The tuned run -------------------------------------------------------------------------------

from __future__ import annotations

import copy
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from speedy.recipe.any_model import Loop
from speedy.recipe.augmentation import resize
from speedy.recipe.data import Data
from speedy.recipe.loop import loss_of
from speedy.recipe.network import (
    BatchNorm,
    Conv,
    Group,
    SpeedyResNet,
    Stem,
    memory_format,
    plain_pool,
)
from speedy.recipe.optimizers import LookaheadEMA, Muon, muon_update
from speedy.recipe.schedule import Phase
from speedy.recipe.settings import Hyp, hyp
from speedy.speed.basics import _close, brief, now, say
from speedy.speed.families import _FAMILIES, _KERNEL_DEVICES, _Family, _verdict
from speedy.speed.graphs import GRAPH_DEVICES, cuda_graph
from speedy.speed.muon import _STOCK_MUON_UPDATE, _check_stacking, _stacked_muon_update
from speedy.speed.pool import check_pool_kernel
from speedy.speed.resize import _STOCK_RESIZE, _check_deep_resize, _deep_resize
from speedy.speed.swaps import _check_swaps, _hooked, _swapped, _Swaps, _swaps

_STOCK_TYPES = (SpeedyResNet, Stem, Group, Conv, BatchNorm, nn.Sequential, nn.Linear)
_STOCK_FUNCTIONS = (plain_pool, F.gelu, F.silu)
_STOCK_OPTIMIZERS = (torch.optim.SGD, Muon)
_CHANGING = ("lr", "initial_lr", "peak", "bias_learns", "rescaled_at")  # graphs allow for these


def _noise_like(data: Data) -> Data:
    rng = torch.Generator(data.train_images.device)
    x, x_test = (torch.empty_like(t).random_(256, generator=rng) for t in data[0:4:2])
    y, y_test = (torch.empty_like(t).random_(len(data.classes), generator=rng) for t in data[1:4:2])
    return Data(x, y, x_test, y_test, data.classes, "noise")


class Run(Loop):
    """Part 1's loop with its step tuned, and a `warm_up` before `start`. Callbacks get this."""

    def __init__(
        self, net: nn.Module, data: Data, h: Hyp, dtype: torch.dtype, make_optimizer: Any = None
    ) -> None:
        super().__init__(net, data, hyp | h, dtype, make_optimizer)
        self.phases = Counter(map(self.schedule.phase, range(self.schedule.steps)))
        self.notes: list[str] = []  # fast paths that stepped aside
        self.kernels: dict[str, dict[str, Any]] = {}  # for each family, how its trial went
        self._families: list[_Family] = []
        self._tricks = self._choose_tricks()
        self._stacks_muon = self._passes("Muon's stacking", self._try_stacking)
        self._resizes_deep = self._passes("The deep resize", self._try_deep_resize)
        self.use(compiled=False)

    def _note(self, message: str) -> None:
        self.notes.append(message)
        say(message)

    def _choose_tricks(self) -> set[str]:
        tricks = {key for key in ("trim", "fold", "mask_pool") if self.h[key]}
        if self.device.type in ("cuda", "mps") and not self.h["trim_on_gpu"]:
            tricks.discard("trim")
        if _swaps(self.net, tricks) and self._passes("The tuned net", self._try_swaps, tricks):
            return tricks
        return set()

    def _passes(self, name: str, trial: Callable[..., None], *args: Any) -> bool:
        """Whether a fast path equals Part 1's. `trial` gets a device that has fp64."""
        try:
            if self.device.type != "meta":  # that has no values to compare
                trial(torch.device("cpu") if self.device.type == "mps" else self.device, *args)
        except Exception as error:
            self._note(f"{name} is off ({brief(error)}); using Part 1's.")
            return False
        return True

    def _few_images(self, size: Sequence[int], where: torch.device) -> Tensor:
        shape = min(4, self.schedule.batch), self.data.train_images.shape[1], *size
        return torch.randn(shape, dtype=torch.float64, device=where)

    def _try_swaps(self, where: torch.device, tricks: set[str]) -> None:
        for size in {phase.size for phase in self.phases}:
            _check_swaps(self.net, tricks, self._few_images(size, where), len(self.data.classes))

    def _try_stacking(self, where: torch.device) -> None:
        if muon_update is _STOCK_MUON_UPDATE:
            for muon in self.muons:
                _check_stacking([weight.shape for weight in muon.param_groups[0]["params"]], where)

    def _try_deep_resize(self, where: torch.device) -> None:
        if resize is _STOCK_RESIZE:
            for size in {phase.size for phase in self.phases} - {self.schedule.size}:
                _check_deep_resize(self._few_images(self.schedule.size, where), size)

    def _resize(self, images: Tensor, size: tuple[int, ...]) -> Tensor:
        if self._resizes_deep and resize is _STOCK_RESIZE and images.shape[2:] != size:
            return _deep_resize(images, size)
        return super()._resize(images, size)

    def fuse(self) -> None:
        """Use each family of kernels that equals Part 1's layers on this device, and is faster."""
        possible = self.device.type in (*_KERNEL_DEVICES, "meta") and self.h["channels_last"]
        if not (self.h["fused"] and possible):
            return
        for family in _FAMILIES:
            if family.members(self.net, self.muons):
                self.kernels[family.name], reason = _verdict(family, self)
                if reason:
                    self._note(f"Fusing the {family.name} is off ({reason}); using Part 1's.")
        self._families = [f for f in _FAMILIES if self.kernels.get(f.name, {}).get("used")]

    def _fused_swaps(self) -> _Swaps:
        """Found anew for each step, as a callback may add a hook. Inductor fuses for itself."""
        swaps: _Swaps = []
        if self.compiled:
            return swaps
        for family in self._families:
            found = family.swaps(self.net, self.muons)
            note = f"Fusing the {family.name} is off while there is a hook."
            if found is None and note not in self.notes:
                self._note(note)
            swaps += found or []
        return swaps

    def _loss_function(self, wrap: Any) -> Any:
        return wrap(loss_of)

    def use(self, compiled: bool, graphed: bool = False) -> None:
        """Make new optimizers, and choose between the eager step and the compiled one."""
        wrap: Any = functools.partial(torch.compile, dynamic=False) if compiled else lambda f: f
        self.compiled, self.loss_of = compiled, self._loss_function(wrap)
        self.graphs: dict[Phase, Callable[..., Any]] = {}
        self._make_optimizers(fused=compiled or graphed)
        stacked = self._stacks_muon and muon_update is _STOCK_MUON_UPDATE
        for muon in self.muons:
            muon.update = wrap(_stacked_muon_update if stacked else muon_update)
        # A graph would freeze a rate that is a number, so in the step a tensor stands in for it.
        stock = (compiled or graphed) and not self._own_optimizer()
        groups = self.groups if stock else []
        self._rates = [(group, "lr", torch.zeros((), device=self.device)) for group in groups]

    def learn(self, images: Tensor, targets: Tensor) -> Any:
        for group, _, rate in self._rates:
            rate.fill_(group["lr"])
        if self.graphs and self._frozen() != self._recorded:
            self._note("CUDA graphs are off from here: Python changed the net or a setting.")
            self.graphs.clear()
        phase = self.schedule.phase(self.step)._replace(batch=len(images), size=images.shape[2:])
        if phase not in self.graphs:
            return self._tuned_step(images, targets)
        return tuple(output.clone() for output in self.graphs[phase](images, targets))

    def _tuned_step(self, images: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        with _swapped(_swaps(self.net, self._tricks) + self._fused_swaps() + self._rates):
            return super().learn(images, targets)

    def test(self, **overrides: Any) -> tuple[Tensor, Tensor]:
        """It leaves each layer in its mode. But for the fused kernels, `predict` is its equal."""
        modes: _Swaps = [(vars(module), "training", False) for module in self.net.modules()]
        with _swapped(modes + _swaps(self.net, self._tricks & {"mask_pool"}) + self._fused_swaps()):
            return super().test(**overrides)

    def noise(self) -> Iterator[tuple[Phase, Tensor, Tensor]]:
        """Enter each phase in turn, with a batch of noise in its shapes."""
        channels, classes = self.data.train_images.shape[1], len(self.data.classes)
        for phase in self.phases:
            self.enter(phase)
            images = torch.randn(phase.batch, channels, *phase.size, device=self.device)
            targets = torch.randn(phase.batch, classes, device=self.device).softmax(1)
            yield phase, images.to(self.dtype, memory_format=memory_format(self.h)), targets

    def warm_up(self, compile: bool = False) -> None:
        """Load every kernel, count the FLOPs, compile and record, all on noise; then undo it."""
        initial = copy.deepcopy(self.net.state_dict())
        if self.device.type == "cuda" and "mask_pool" in self._tricks:
            self.notes += filter(None, [check_pool_kernel(self.device, self.dtype)])
        self._families = []  # the count cannot see into a kernel
        self._step_flops = self._count_flops()
        self.net.load_state_dict(initial)
        if not compile and self.device.type != "meta":  # no kernel can be launched there
            self.fuse()
        self._rehearse()
        self.flops = sum(self._step_flops[phase] * steps for phase, steps in self.phases.items())
        self.compile_seconds = 0.0
        if self.device.type == "cuda":  # after cuDNN's trials, and before the graphs take memory
            torch.cuda.reset_peak_memory_stats(self.device)
        if compile:
            started = now(self.device)
            self.compile()
            self.compile_seconds = now(self.device) - started
        else:
            self._record()
        if self.compiled or self.graphs:
            self._rehearse()
        self.net.load_state_dict(initial)  # in place, as the graphs need
        if not self.graphs:
            return self.use(self.compiled)
        for tensor in self._optimizer_state():
            tensor.zero_()
        for group in self.groups:
            group["lr"] = group["peak"]
        for muon in self.muons:
            muon.rescaled_at = 0

    def _count_flops(self) -> dict[Phase, int]:
        """In steps of their own, since the counter splits some operations into others."""
        flops = {}
        for phase, images, targets in self.noise():
            with FlopCounterMode(display=False) as counter:
                self.learn(images, targets)
            flops[phase] = counter.get_total_flops()
        return flops

    def _rehearse(self) -> None:
        """The real loop on a set of noise: its first step, and the last of each phase."""
        if self.device.type == "meta":
            return
        twin = copy.copy(self)  # it shares the net, the optimizers and the graphs
        twin.data = _noise_like(self.data)
        twin.ema = LookaheadEMA(self.net)
        twin.start(torch.initial_seed())
        lasts = {self.schedule.phase(step): step for step in range(self.schedule.steps)}
        for twin.step in sorted({0, *lasts.values()}):
            next(twin.epoch())
        if self.device.type == "cuda":  # evaluation has shapes of its own for cuDNN to meet
            twin.test()

    def compile(self) -> None:
        """Fuse each phase's step. Dynamo keeps the kernels, so a battery compiles only once."""
        try:
            self.use(compiled=True)
            with torch._dynamo.config.patch(recompile_limit=256):
                for _, images, targets in self.noise():
                    self.learn(images, targets)
        except Exception as error:
            self._note(f"--compile failed ({brief(error)}); running without it.")
            self.use(compiled=False)
        self._record()

    def _record(self) -> None:
        """A graph for each phase, in one pool of memory. Each must replay as the step runs."""
        if self.device.type not in GRAPH_DEVICES or not self.h["graphs"] or self._needs_python():
            return
        try:
            self.use(self.compiled, graphed=True)
            gc.collect()  # an old graph that is collected during a capture spoils it
            pool = torch.cuda.graph_pool_handle()
            for phase, *batch in self.noise():
                self.graphs[phase] = cuda_graph(self._tuned_step, self.net, *batch, pool=pool)
            self._recorded = self._frozen()
            late = copy.copy(self)  # another step, rate and batch show what else a graph froze
            late.step = self.schedule.steps - 1
            for group, _, rate in self._rates:
                rate.fill_(group["peak"])
            for phase, *batch in self.noise():
                replayed = self._effects(self.graphs[phase], *batch)
                if not _close(replayed, self._effects(late._tuned_step, *batch), 0.05):
                    raise ValueError("a replay differs from the plain step")
        except Exception as error:
            self._note(f"CUDA graphs are off ({brief(error)}); launching each step from Python.")
            self.use(self.compiled)

    def _effects(self, step: Callable[..., Any], *batch: Tensor) -> list[Tensor]:
        """What a step returns, and how it moves each weight and momentum. It is then undone."""
        state = [*self.net.state_dict().values(), *self._optimizer_state()]
        before = [tensor.clone() for tensor in state]
        torch.manual_seed(torch.initial_seed())  # any dropout drops the same each time
        effects = [*map(torch.clone, step(*batch)), *map(torch.sub, state, before)]
        for tensor, old in zip(state, before, strict=True):
            tensor.copy_(old)
        return effects

    def _optimizer_state(self) -> list[Tensor]:
        values = (v for o in self.optimizers for state in o.state.values() for v in state.values())
        return list(filter(torch.is_tensor, values))

    def _own_optimizer(self) -> bool:
        foreign = any(type(optimizer) not in _STOCK_OPTIMIZERS for optimizer in self.optimizers)
        return foreign or self.make_optimizer is not None

    def _needs_python(self) -> bool:
        """A replay runs no Python, so code that is not ours keeps the eager step."""
        modules, weights = list(self.net.modules()), self.net.parameters()
        functions = [value for m in modules for value in vars(m).values() if callable(value)]
        return (
            self._own_optimizer()
            or any(type(module) not in _STOCK_TYPES for module in modules)
            or any(function not in _STOCK_FUNCTIONS for function in functions)
            or any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights)
            or _hooked(*modules, *self.optimizers)
        )

    def _frozen(self) -> list[Any]:
        """What a graph takes as fixed and a callback might change: layers, settings, addresses."""
        tables = [self.h, *self.groups, *map(vars, [*self.net.modules(), *self.optimizers])]
        values = [(id(v), v) for table in tables for k, v in table.items() if k not in _CHANGING]
        tensors = [*self.net.parameters(), *self.net.buffers(), *self._optimizer_state()]
        addresses = [(t.data_ptr(), t.requires_grad) for t in tensors]
        return [values, addresses, self.loss_of, self._needs_python()]
