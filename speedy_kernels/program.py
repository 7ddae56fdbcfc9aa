"""The backend. It makes one graph of Dynamo's fast, and leaves out any stage that fails a check."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from speedy_kernels import check, patterns, purity
from speedy_kernels.graphs import Graph, Pool
from speedy_kernels.passes import Forward, Modes, RandomState, forward_of, gradients
from speedy_kernels.report import CURRENT, Report


class Switches(NamedTuple):
    fused: bool
    graphs: bool
    compile: bool
    methods: tuple[str, ...]  # of convolving on a CPU


_STAGES = {  # as a note names them
    "graphs": "CUDA graphs",
    "compile": "compiling",
    "groups": "the groups' kernels",
    "stem": "the stem's kernel",
    "fold": "the stem's fold",
    "winograd": "Winograd's convolutions",
    "packing": "packed convolutions",
}


def _cause(error: BaseException) -> str:
    """Triton's errors quote the kernel's source, and give their cause on the last line."""
    lines = (str(error).strip() or type(error).__name__).splitlines()
    if type(error).__name__ == "CompilationError":
        return _cause(error.__cause__) if error.__cause__ else lines[-1][:160]
    return lines[0][:160]


class Program:
    """Dynamo calls it in the place of `trace`, with inputs of fixed shapes and in fixed modes."""

    def __init__(self, trace: fx.GraphModule, switches: Switches) -> None:
        self.trace, self.switches = trace, switches
        self.is_prepared = False
        self.stages: set[str] = set()  # those that have passed their checks
        self.notes: list[str] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        report = CURRENT.get()
        if not self.is_prepared:  # not sooner: Dynamo sets dispatch modes aside while it compiles
            with self._off_the_record():
                self._prepare(inputs)
            self.is_prepared = True
        graph = self._graph(inputs, report) if "graphs" in self.stages else None
        for note in self.notes:
            report.note(note)
        report.parts.append(stages := self.stages if graph else self.stages - {"graphs"})
        if not stages:
            return self.trace.forward(*inputs)
        with torch.cuda.device_of(inputs[0]):  # Triton launches on the current device
            if any(self.facts.learns):
                return _Pass.apply(self, graph or self.fast, report, *inputs)
            with torch.no_grad():
                return (graph or self.fast)(inputs)[0]

    @contextlib.contextmanager
    def _off_the_record(self) -> Iterator[None]:
        """Tensors of inference mode could not serve a later call outside it."""
        learns = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(learns):
            yield

    @contextlib.contextmanager
    def _trying(self, stage: str) -> Iterator[None]:
        try:
            yield
            self.stages.add(stage)
        except Exception as error:
            self.stages.discard(stage)
            self.notes.append(f"The net goes without {_STAGES[stage]}: {_cause(error)}.")

    def _prepare(self, inputs: Sequence[Tensor]) -> None:
        try:
            self.facts = purity.examine(self.trace, inputs)
            self.modes = Modes.now(self.facts.device)
            self.fast = forward_of(self.modes.around(self.trace.forward))
            with torch.cuda.device_of(inputs[0]):
                if self.switches.compile:
                    self._compile(inputs)
                else:
                    self._swap(inputs)
        except Exception as error:  # if the fault is the net's own, the plain pass raises it again
            return self.notes.append(f"The net runs as written: {_cause(error)}.")
        if self.switches.graphs and self.facts.device.type == "cuda":
            with self._trying("graphs"):
                if self.facts.has_host_tensors:
                    raise ValueError("it reads a tensor or a random number on the CPU")

    def _outcome(self, forward: Forward, inputs: Sequence[Tensor]) -> list[Tensor]:
        return check.outcome(forward, inputs, self.facts.learns, self.facts.statistics)

    def _take(self, function: Callable, inputs: Sequence[Tensor]) -> None:
        """Its first pass raises any error, and does the set-up that a capture would forbid."""
        fast = forward_of(self.modes.around(function))
        self._outcome(fast, inputs)
        self.fast = fast

    def _compile(self, inputs: Sequence[Tensor]) -> None:
        from torch import _inductor  # it takes a second to import

        with self._trying("compile"):
            same_dropout = {"fallback_random": True}
            build = self.modes.around(_inductor.compile)
            self._take(build(copy.deepcopy(self.trace), list(inputs), same_dropout), inputs)

    def _swap(self, inputs: Sequence[Tensor]) -> None:
        """Each family is checked and taken on its own, so that one that fails costs no other."""
        found = patterns.find(self.trace.graph, self.switches.fused, self.switches.methods)
        taken: list[patterns.Swap] = []
        for family in dict.fromkeys(swap.family for swap in found):
            swaps = [swap for swap in found if swap.family == family]
            with self._trying(family):
                for swap in swaps:
                    check.require_same_as_its_nodes(swap, self.modes)
                self._take(patterns.rewritten(self.trace, taken + swaps).forward, inputs)
                taken += swaps
        training = patterns.norms(self.trace.graph, training=True)
        matched = sum(any(norm in swap.nodes for swap in found) for norm in training)
        if self.switches.fused and self.facts.device.type == "cuda" and matched < len(training):
            self.notes.append(
                f"The kernels match {matched} of the {len(training)} BatchNorm layers."
            )

    def _graph(self, inputs: Sequence[Tensor], report: Report) -> Graph | None:
        pool = report.pool
        if pool.is_busy():
            if any(self.facts.learns):
                cause = "a graph break, or a second forward pass before the first one's backward"
                report.note(f"Some passes go without CUDA graphs: the net has {cause}.")
            return None
        if not pool.has(self):
            with self._trying("graphs"), self._off_the_record(), torch.cuda.device_of(inputs[0]):
                self._capture(inputs, pool)
        return pool.get(self)

    def _capture(self, inputs: Sequence[Tensor], pool: Pool) -> None:
        """The graph holds an operand as autocast would cast it, so the copy into it is the cast."""
        held = list(inputs)
        if self.modes.dtype and not self.switches.compile:  # Inductor has fixed the types
            for place in self.facts.operands:
                held[place] = inputs[place].to(self.modes.dtype)
        self._outcome(self.fast, held)  # a capture would forbid building a kernel for these types
        expected = self._outcome(self.fast, inputs)
        with pool.adding(self, self.fast, held, self.facts) as graph:
            check.require_close(
                self._outcome(graph, inputs), expected, self.modes.dtype, "a replay"
            )


class _Pass(torch.autograd.Function):
    """A fast forward pass comes with one backward pass: of the first order, from all its outputs.

    For any other, the forward pass is computed again as it was written.
    """

    @staticmethod
    def forward(ctx: Any, program: Program, fast: Forward, report: Report, *inputs: Tensor) -> Any:
        facts = program.facts
        ctx.program, ctx.report = program, report
        ctx.random_state = RandomState.of(facts.device) if facts.is_random else None
        # Later passes may move BatchNorm's statistics, which autograd would take for a fault.
        ctx.statistics = {i: inputs[i] for i in facts.statistics}
        ctx.save_for_backward(*[t for i, t in enumerate(inputs) if i not in ctx.statistics])
        outputs, ctx.fast_backward = fast(inputs)
        outputs = tuple(output.detach() for output in outputs)
        ctx.set_materialize_grads(False)  # a weight that gets no gradient must not get zeros
        fixed = [output for output, learns in zip(outputs, facts.learns, strict=True) if not learns]
        ctx.mark_non_differentiable(*fixed)
        return outputs

    @staticmethod
    def backward(ctx: Any, *pulls: Tensor | None) -> Any:
        program, fast_backward, ctx.fast_backward = ctx.program, ctx.fast_backward, None
        is_differentiated = torch.is_grad_enabled()
        is_from_all = tuple(pull is not None for pull in pulls) == program.facts.learns
        if fast_backward and is_from_all and not is_differentiated:
            return None, None, None, *fast_backward(pulls)

        ctx.report.give_up("it is differentiated twice, or an output of it gets no gradient")
        saved = iter(ctx.saved_tensors)
        with torch.enable_grad():
            # A view keeps out any path from one input to another, which autograd adds by itself.
            inputs = [
                ctx.statistics[i].clone() if i in ctx.statistics else (t := next(saved)).view_as(t)
                for i in range(len(ctx.needs_input_grad) - 3)
            ]
        with ctx.random_state.again() if ctx.random_state else contextlib.nullcontext():
            outputs = program.modes.around(program.trace.forward)(*inputs)
        return None, None, None, *gradients(outputs, inputs, pulls, is_differentiated)
