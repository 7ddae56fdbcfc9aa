"""CUDA graphs of a forward pass and its backward pass, and the memory that they share.

A graph owns copies of all its inputs, weights included. So one capture serves every net of an
architecture: a throwaway net can warm it up, and a series of runs captures once.
"""

import collections
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from speedy_kernels.passes import Backward, Forward
from speedy_kernels.purity import Facts

MOST_POOLS = 4  # the last few architectures keep their graphs; functions without weights are one
MOST_GRAPHS = 16  # in a pool: those of every shape of step and of evaluation, twice over


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # graphs share their memory only if they share a stream


def _mend_failed_capture(device: int, pool: Any) -> None:
    """torch 2.11 leaves the generator and the allocator believing that the capture goes on."""
    with contextlib.suppress(Exception):  # the allocator refuses if it needs no mending
        generator = torch.cuda.default_generators[device]
        generator.graphsafe_set_state(generator.clone_state())
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def _capture(work: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Returns a graph of the work, and the outputs that each replay overwrites."""
    device, graph, collects = torch.cuda.current_device(), torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # an old graph that is collected during a capture spoils it
    # Each graph gets a cuBLAS workspace in its own pool. One that graphs shared would be freed
    # with the first of them to be destroyed.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.stream(_side_stream(device)):  # gives our stream back on a failure too
            with torch.cuda.graph(graph, pool=pool, stream=_side_stream(device)):
                return graph, work()
    except Exception:
        _mend_failed_capture(device, pool)
        raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collects:
            gc.enable()


class _Copies:
    """Copying between lists of tensors, in one launch for each pair of types.

    The host often sets a step's pace, so the lists are sorted by type only once.
    """

    def __init__(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        places = collections.defaultdict(list)
        for place, (target, source) in enumerate(zip(targets, sources, strict=True)):
            if target is not None and source is not None:
                places[target.dtype, source.dtype].append(place)
        self._groups = list(places.values())

    def __call__(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        for group in self._groups:
            torch._foreach_copy_([targets[i] for i in group], [sources[i] for i in group])


class Graph:
    """A `Forward` that replays another. Its backward pass must come before any other replay.

    It hands out copies, which the next replay will not overwrite. Call it without gradients.
    """

    def __init__(self, forward: Forward, inputs: Sequence[Tensor], facts: Facts, pool: Any) -> None:
        """`inputs` are examples, in the types that the graph is to hold."""
        self.facts = facts
        self.inputs = [torch.zeros_like(t).requires_grad_(t.requires_grad) for t in inputs]
        self.forward, (outputs, backward) = _capture(lambda: forward(self.inputs), pool)
        self.pulls = [torch.zeros_like(t) if t.requires_grad else None for t in outputs]
        self.grads: Sequence[Any] = [None] * len(inputs)
        if any(facts.learns):
            self.backward, self.grads = _capture(lambda: backward(self.pulls), pool)
        self.outputs = [output.detach() for output in outputs]
        self.results = [*self.outputs, *(self.inputs[i] for i in facts.statistics)]
        self.pending: Callable[[], Any] = lambda: None  # the backward pass that is still to come

        given = [torch.empty(0, dtype=dtype) for dtype in facts.dtypes]
        self._copy_inputs = _Copies(self.inputs, given)
        self._copy_results = _Copies(self.results, self.results)
        self._copy_pulls = _Copies(self.pulls, self.pulls)
        self._copy_grads = _Copies(given, self.grads)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Backward]:
        self._copy_inputs(self.inputs, inputs)
        self.forward.replay()
        outputs = [torch.empty_like(output) for output in self.outputs]
        # As in BatchNorm itself, the statistics get no new version.
        statistics = [inputs[i].data for i in self.facts.statistics]
        self._copy_results(outputs + statistics, self.results)
        backward = self._replay_backward  # each access makes a new bound method
        self.pending = weakref.ref(backward)
        return outputs, backward

    def _replay_backward(self, pulls: Sequence[Any]) -> list[Any]:
        self._copy_pulls(self.pulls, pulls)
        self.backward.replay()
        pairs = zip(self.grads, self.facts.dtypes, strict=True)
        grads = [None if t is None else torch.empty_like(t, dtype=dtype) for t, dtype in pairs]
        self._copy_grads(grads, self.grads)
        return grads


class Pool:
    """The graphs of one architecture. They share their memory, so each overwrites the others'."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._graphs: dict[Hashable, Graph] = {}  # the last to be used comes last
        self.said: set[str] = set()  # the notes that have been printed for this architecture

    def is_busy(self) -> bool:
        """Whether it holds activations that a backward pass may still ask for."""
        return any(graph.pending() for graph in self._graphs.values())

    def has(self, key: Hashable) -> bool:
        return key in self._graphs

    def get(self, key: Hashable) -> Graph | None:
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
        return graph

    @contextlib.contextmanager
    def adding(
        self, key: Hashable, forward: Forward, inputs: Sequence[Tensor], facts: Facts
    ) -> Iterator[Graph]:
        """Capture a graph, and keep it unless the caller's check of it raises."""
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        try:
            yield (graph := Graph(forward, inputs, facts, self._handle))
        except BaseException:  # a failed capture may have harmed the memory that all share
            self._handle, self._graphs = None, {}
            raise
        self._graphs[key] = graph
        if len(self._graphs) > MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]


@functools.lru_cache(MOST_POOLS)
def pool_of(architecture: Hashable) -> Pool:
    return Pool()
