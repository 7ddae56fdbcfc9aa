"""The mixin that gives a run the tuned path. A stage that fails is left out, with a note."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.messages import brief, say
from speedy_cifar.recipes.muon import Muon
from speedy_cifar.recipes.numbers import KEYS
from speedy_cifar.recipes.phases import phases_of
from speedy_cifar.scripts import Mixin
from speedy_cifar.speed.calls import Call
from speedy_cifar.speed.check import KernelCheck, outcome, require_equal
from speedy_cifar.speed.frozen import Frozen
from speedy_cifar.speed.graphs import GraphedNet, Pool
from speedy_cifar.speed.muon import TunedMuon
from speedy_cifar.speed.twin import fused, traced

DEVICES = ("cuda",)  # those that have graphs and kernels


class Tuning:
    """For each way in which a run calls its net, the fastest stand-in that equals it."""

    def __init__(self, net: nn.Module, dtype: torch.dtype, stages: list[str]) -> None:
        self.net, self.dtype = net, dtype
        self.stages = stages  # of "graphs", "kernels" and "compiling", those that have not failed
        self.paths: dict[Call, Any] = {}
        self.frozen: Frozen | None = None
        self.pool = Pool()
        self.kernels: dict[str, dict[str, bool]] = {}  # for the record, as are the next two
        self.notes: list[str] = []
        self.compile_seconds = 0.0

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            say(message)

    @contextlib.contextmanager
    def trying(self, *stages: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if lost := [stage for stage in self.stages if stage in stages]:
                self.note(f"This run goes without {' and '.join(lost)}: {brief(error)}.")
            self.stages = [stage for stage in self.stages if stage not in lost]
            # A failed capture may have harmed the memory that the other graphs share with it.
            if "graphs" in lost:
                self.paths = {
                    c: p.net if type(p) is GraphedNet else p for c, p in self.paths.items()
                }

    def prepare(self, call: Call, images: Tensor, forward: Callable[[Any, Tensor], Tensor]) -> None:
        """Each stage is checked against the one before it. `forward` is the script's."""

        def outcome_of(candidate: Any) -> list[Tensor]:
            return outcome(lambda: forward(candidate, images), self.net)

        if "graphs" in self.stages or "kernels" in self.stages:
            with self.trying("graphs", "kernels"):
                self.frozen = self.frozen or Frozen(self.net)
                plain = outcome_of(self.net)
                if name := self.frozen.changed():
                    raise ValueError(f"the net's forward pass changes {name}")
                require_equal(outcome_of(twin := traced(self.net)), plain, self.dtype, "the trace")
                self.paths[call] = twin
        if "kernels" in self.stages:
            with self.trying("kernels"):
                check = KernelCheck(twin := fused(self.net))
                forward(check.run, images)
                self.count_kernels(check.places)
                self.paths[call] = twin
        if "compiling" in self.stages and call.learning:
            started = time.perf_counter()
            with self.trying("compiling"), torch._dynamo.config.patch(recompile_limit=256):
                outcome_of(compiled := torch.compile(self.net, dynamic=False))
                self.paths[call] = compiled
            self.compile_seconds += time.perf_counter() - started
        if "graphs" in self.stages and any(call.learning):
            with self.trying("graphs"):
                graphed = GraphedNet(self.paths[call], self.pool)
                forward(graphed.record, torch.randn_like(images))  # a stale batch will then show
                require_equal(outcome_of(graphed), outcome_of(graphed.net), self.dtype, "a replay")
                self.paths[call] = graphed

    def count_kernels(self, places: dict[str, int]) -> None:
        for family, count in places.items():
            self.kernels.setdefault(family, {"used": False})["used"] |= count > 0
        norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in self.net.modules())
        if places["groups"] < norms:
            self.note(f"The kernels match {places['groups']} of the {norms} BatchNorm layers.")

    def optimizer(self, plain: Any) -> Any:
        kernels, graphs = "kernels" in self.stages, "graphs" in self.stages
        if type(plain) is not Muon or not (kernels or graphs):
            return plain
        try:
            tuned = TunedMuon(plain, kernels, graphs)
        except Exception as error:
            self.note(f"Muon goes without its graph and kernels: {brief(error)}.")
            return plain
        self.kernels |= {"muon": {"used": tuned.fused}} if kernels else {}
        return tuned

    def stand_in(self, call: Call) -> Any:
        if self.paths and self.frozen and (name := self.frozen.changed()):
            self.note(f"This run goes without graphs and kernels from here: {name} changed.")
            self.paths = {}
        if self.paths and call.learning and call not in self.paths:
            self.note("Steps unlike any in the warm-up go without graphs and kernels.")
        return self.paths.get(call, self.net)

    @property
    def graphed(self) -> bool:
        return any(isinstance(path, GraphedNet) for path in self.paths.values())


def _noise_like(data: Any) -> Any:
    noise = {}
    for split in ("train", "test"):
        images, labels = getattr(data, f"{split}_images"), getattr(data, f"{split}_labels")
        noise[f"{split}_images"] = torch.randint_like(images, 256)
        noise[f"{split}_labels"] = torch.randint_like(labels, len(data.classes))
    return data._replace(**noise)


class Tuned(Mixin):
    by_inductor = False  # whether `torch.compile` takes the kernels' place
    heard: list[tuple[Call, list[bool]]] | None = None  # in a rehearsal: each call and its passes

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        h, able = KEYS | self.h, self.device.type in DEVICES
        stages = {"graphs": able and h["graphs"], "compiling": self.by_inductor}
        stages["kernels"] = able and h["fused"] and h["channels_last"] and not self.by_inductor
        self.tuning = Tuning(self.net, self.dtype, [name for name, on in stages.items() if on])

    def forward(self, net: Any, images: Tensor) -> Tensor:
        if net is not self.tuning.net:
            return super().forward(net, images)
        call = Call.of(net, images)
        logits = super().forward(self.tuning.stand_in(call), images)
        if self.heard is not None:
            self.heard.append((call, passes := []))
            if logits.requires_grad:  # a backward pass has grad on only for second derivatives
                logits.register_hook(lambda _: passes.append(torch.is_grad_enabled()))
        return logits

    def warm_up(self) -> None:
        """A throwaway run on noise loads every kernel, and shows how the loop calls the net."""
        torch.backends.cudnn.benchmark = True
        rehearsal = type(self)(_noise_like(self.data), self.h, self.dtype)
        heard: list[tuple[Call, list[bool]]] = []
        rehearsal.heard = heard
        rehearsal.start(0)
        for rehearsal.step in sorted({0, *(steps[-1] for steps in phases_of(self))}):
            next(rehearsal.epoch())
        if self.device.type in DEVICES:
            rehearsal.accuracy(self.h["tta"])
        del rehearsal
        gc.collect()  # an old graph that is collected during a capture spoils it
        if self.device.type == "cuda":  # after cuDNN's trials, and before the graphs take memory
            torch.cuda.reset_peak_memory_stats(self.device)
        with self.tuning.trying("graphs", "kernels", "compiling"):
            if any(passes not in ([], [False]) for _, passes in heard):
                raise ValueError("the loop differentiates the net twice")
            if not any(call.learning for call, _ in heard):
                raise ValueError("the loop does not give its net to `Run.forward`")
        for call in dict(heard):
            with call.again(self.net, self.device) as images:
                self.tuning.prepare(call, images, super().forward)
        # They are made again, since the caller's own code may keep hold of the last that it made.
        self.optimizers = [self.tuning.optimizer(made) for made in self.make_optimizers()]
