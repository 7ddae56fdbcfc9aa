"""The tuned path. Each stage is checked at the start, and one that fails is left out."""

import contextlib
import functools
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speedy_cifar.messages import brief, say
from speedy_cifar.presets import Hyp
from speedy_cifar.speed.calls import Call
from speedy_cifar.speed.check import KernelCheck, outcome, require_equal
from speedy_cifar.speed.frozen import Frozen
from speedy_cifar.speed.fusion import fused, traced
from speedy_cifar.speed.graphs import GraphedNet, Pool
from speedy_cifar.speed.muon import MuonStep

DEVICES = ("cuda",)  # those that have graphs and kernels

_KERNELS = {"groups": "the groups' kernels", "stem": "the stem's kernel", "muon": "Muon's kernels"}
_NEED_A_TRACE = "graphs", "groups", "stem"


def stages_for(device: torch.device, switches: Hyp, compile: bool) -> list[str]:
    """Inductor takes the place of the net's kernels."""
    has_kernels = device.type in DEVICES and switches["fused"] and switches["channels_last"]
    stages = {"graphs": device.type in DEVICES and switches["graphs"], "compiling": compile}
    stages |= dict.fromkeys(["groups", "stem"], has_kernels and not compile) | {"muon": has_kernels}
    return [name for name, on in stages.items() if on]


def _cause(error: BaseException) -> str:
    """Triton's errors quote the kernel's source, and give their cause on the last line."""
    if type(error).__name__ == "CompilationError":
        return _cause(error.__cause__) if error.__cause__ else str(error).splitlines()[-1][:160]
    return brief(error)


class _Compiled(nn.Module):
    """`torch.compile` marks the module that it is given, so it gets one around the net."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net: Any = torch.compile(nn.Sequential(net), dynamic=False)

    def forward(self, images: Tensor) -> Tensor:
        # A capture turns the cache off, and Dynamo would then compile everything again.
        torch.set_autocast_cache_enabled(False)  # until the script's autocast ends
        return self.net(images)


class NetPath(NamedTuple):
    net: Any
    stages: tuple[str, ...] = ()  # but for graphs, which count their own replays


class Tuning:
    """For each way in which a run calls its net, the fastest path that equals the plain one."""

    def __init__(self, net: nn.Module, dtype: torch.dtype, stages: list[str]) -> None:
        self.net, self.dtype, self.asked = net, dtype, stages
        self.lost: dict[str, str] = {}  # each stage that has failed, and why
        self.paths: dict[Call, NetPath] = {}
        self.frozen: Frozen | None = None
        self.pool = Pool()
        self.passes = Counter[Call]()  # these and the rest are for the record
        self.used = Counter[str]()
        self.graphs: list[GraphedNet] = []
        self.muons: list[MuonStep] = []
        self.notes: list[str] = []
        self.compile_seconds = 0.0

    def has(self, stage: str) -> bool:
        return stage in self.asked and stage not in self.lost

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            say(message)

    @contextlib.contextmanager
    def trying(self, *stages: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.lost |= {stage: _cause(error) for stage in stages if self.has(stage)}

    def prepare(self, calls: Iterable[Call], optimizers: list[Any], logits_of: Any) -> None:
        """`logits_of(net, images)` is the script's."""
        gc.collect()  # an old graph that is collected during a capture spoils it
        for call in calls:
            with call.again(self.net, next(self.net.parameters()).device) as images:
                self._prepare(call, images, logits_of)
        if not self.has("graphs"):  # a failed capture may have harmed the memory that all share
            for call, path in self.paths.items():
                self.paths[call] = (
                    path._replace(net=path.net.net) if path.net in self.graphs else path
                )
        muons = [optimizer for optimizer in optimizers if type(optimizer).__name__ == "Muon"]
        self.asked = [stage for stage in self.asked if stage != "muon" or muons]
        for muon in muons if self.has("muon") else ():
            with self.trying("muon"):
                muon.step = MuonStep(muon, self.has("graphs"))
                self.muons.append(muon.step)
        for cause in dict.fromkeys(self.lost.values()):
            lost = [
                _KERNELS.get(stage, stage) for stage in self.asked if self.lost.get(stage) == cause
            ]
            if lost:
                self.note(f"This run goes without {' and '.join(lost)}: {cause}.")

    def _prepare(self, call: Call, images: Tensor, logits_of: Any) -> None:
        """Each stage is checked against the one before it."""

        def outcome_of(candidate: Any) -> list[Tensor]:
            return outcome(lambda: logits_of(candidate, images), self.net)

        path = NetPath(self.net)
        if any(map(self.has, _NEED_A_TRACE)):
            with self.trying(*_NEED_A_TRACE):
                frozen = self.frozen or Frozen(self.net)
                plain = outcome_of(self.net)
                if name := frozen.changed():
                    raise ValueError(f"the net's forward pass changes {name}")
                require_equal(outcome_of(trace := traced(self.net)), plain, self.dtype, "the trace")
                self.frozen, path = frozen, NetPath(trace)
        for family in filter(self.has, ("groups", "stem")):
            with self.trying(family):
                if self._places_of(family, functools.partial(logits_of, images=images)):
                    path = path._replace(stages=(*path.stages, family))
                path = path._replace(net=fused(self.net, [*path.stages, family]))
        if self.has("compiling"):
            started = time.perf_counter()
            with self.trying("compiling"), torch._dynamo.config.patch(recompile_limit=256):
                outcome_of(compiled := _Compiled(self.net))
                path = NetPath(compiled, ("compiling",))
            self.compile_seconds += time.perf_counter() - started
        if self.has("graphs"):
            with self.trying("graphs"):
                graph = GraphedNet(path.net, self.pool)
                logits_of(graph.record, torch.randn_like(images))  # a stale batch will then show
                require_equal(outcome_of(graph), outcome_of(path.net), self.dtype, "a replay")
                graph.replays, path = 0, path._replace(net=graph)
                self.graphs.append(graph)
        self.paths[call] = path

    def _places_of(self, family: str, run: Callable[[Any], Tensor]) -> int:
        """Check a family of kernels, and count the layers that they take."""
        check = KernelCheck(fused(self.net, [family]))
        run(check.run)
        norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in self.net.modules())
        if family == "groups" and check.places < norms:
            self.note(f"The kernels match {check.places} of the {norms} BatchNorm layers.")
        return check.places

    def forward(self, images: Tensor) -> Tensor:
        if self.frozen and (name := self.frozen.changed()):
            self.note(f"This run goes without graphs and kernels from here: {name} changed.")
            self.frozen, self.paths = None, {}
        if self.frozen:  # its lists spare a walk through the net
            call = Call.of(self.frozen.layers, self.frozen.weights, images)
        else:
            call = Call.of(self.net.modules(), self.net.parameters(), images)
        if not any(call.learning):
            return self.net(images)
        self.passes[call] += 1
        if self.paths and call not in self.paths:
            self.note("Steps unlike any in the warm-up go without graphs and kernels.")
        path = self.paths.get(call) or NetPath(self.net)
        self.used.update(path.stages)
        return path.net(images)

    def facts(self) -> dict[str, Any]:
        """For the record: the stages that really ran, in at least half of the net's passes."""
        counts = self.used + Counter(graphs=sum(graph.replays for graph in self.graphs))
        used = {stage for stage, count in counts.items() if 2 * count >= self.passes.total()}
        used |= {"muon" for muon in self.muons if muon.steps_taken}
        return {
            "compiled": "compiling" in used,
            "compile_seconds": self.compile_seconds,
            "graphed": "graphs" in used,
            "kernels": {name: {"used": name in used} for name in _KERNELS if name in self.asked},
            "notes": self.notes,
        }
