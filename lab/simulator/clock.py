"""The simulated GPU's clock: an estimate of an A100's time, for any script as it is.

Every operation runs through PyTorch's own CUDA code, and is priced. `time.perf_counter` and CUDA's
events read the simulated time, so a script prints its estimate on its own clock. Every float on
the GPU reads as 0, so losses and accuracies mean nothing.
"""

import atexit
import ctypes
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lab.simulator.memory import Simulation, compute, is_solver, on_cpu, reads_values
from lab.simulator.prices import Work, price, size
from lab.simulator.timeline import Timeline, dearest

timeline = Timeline()
_library = ctypes.CDLL(None)  # ours is preloaded


def _add_and_wait(work: Work) -> None:
    timeline.add(work)
    timeline.wait()


def _without_masks(indices: Iterable[Any]) -> Iterator[Any]:
    """Indexing by a mask first counts it, for which the host waits."""
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            _add_and_wait(Work("nonzero", kernels=4))
            yield from (part.cuda() for part in on_cpu(index).nonzero().T.contiguous())
        else:
            yield index


def _masked_select(source: Tensor, mask: Tensor) -> Tensor:
    out = source.new_empty(int(on_cpu(mask).count_nonzero()) * (source.numel() // mask.numel()))
    each = 8 * source.ndim + source.itemsize  # it lists each chosen place, as int64 on every axis
    _add_and_wait(Work("masked_select", 6, 2 * source.numel() + 2 * out.numel() * each))
    return out


def _solve(func: Any, matrices: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The answer is that for the identity, which every solver can take."""
    _add_and_wait(Work(func.overloadpacket.__name__, kernels=50))
    identity = torch.eye(matrices.shape[-1]).expand(matrices.shape)
    return tree_map(Tensor.cuda, func(identity, *args, **kwargs))


def _with_floats_as_zeros(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_cuda and value.is_floating_point():
        return torch.zeros((), dtype=value.dtype).expand(value.shape)
    return on_cpu(value)


def _answer(func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """Integers and masks steer a script, so they get the values that follow if floats are 0."""
    name = func.overloadpacket.__name__
    if isinstance(out, bool) and name in ("equal", "allclose"):
        return True
    if isinstance(out, float):
        return 0.0
    if isinstance(out, Tensor) and not out.is_cuda and out.is_floating_point():
        return out.zero_()
    if isinstance(out, Tensor) and out.is_cuda and not out.is_floating_point():
        try:
            compute(name, func, *tree_map(_with_floats_as_zeros, (args, kwargs, [out])))
        except (RuntimeError, IndexError):  # an index may come from a kernel, and be anything
            on_cpu(out).zero_()
    return out


class _Clock(Simulation):
    def simulate(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if args and isinstance(args[0], Tensor) and args[0].is_cuda:
            if is_solver(name):
                return _solve(func, *args, **kwargs)
            if name == "masked_select":
                return _masked_select(*args)
            if name in ("index", "index_put_", "_index_put_impl_") and reads_values(func, args):
                args = args[0], list(_without_masks(args[1])), *args[2:]

        kernels, waits = _library.sim_kernels(), _library.sim_waits()
        out = func(*args, **kwargs)
        if kernels := _library.sim_kernels() - kernels:
            timeline.add(price(name, kernels, args, kwargs, out))
        if _library.sim_waits() > waits:
            timeline.wait()
        return _answer(func, args, kwargs, out) if kernels and timeline.captured is None else out


def _follow_graphs() -> None:
    Graph: Any = torch.cuda.CUDAGraph
    begin, end = Graph.capture_begin, Graph.capture_end

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        timeline.captured = graph.works = []

    def capture_end(graph: Any) -> None:
        timeline.captured = None
        end(graph)

    def replay(graph: Any) -> None:
        timeline.add(Work("a graph"), launches=2)
        for work in graph.works:
            timeline.add(work, launches=0)

    Graph.capture_begin, Graph.capture_end, Graph.replay = capture_begin, capture_end, replay


def _add_kernel(name: str, arguments: Any, also_written: Any = ()) -> None:
    """A Triton kernel reads or writes each of its tensors once, and its arithmetic is free."""
    distinct = {t.data_ptr(): t for t in tree_leaves(arguments) if isinstance(t, Tensor)}
    timeline.add(Work(name, kernels=1, bytes=size(distinct, also_written)))


class _InductorKernel:
    """In the place of a build. The names of its arguments say which are read and written."""

    def __init__(self, name: str, source: str, *_: Any, **__: Any) -> None:
        self.name = name
        self.both_ways = ("in_out", "out") if "tl.atomic_" in source else "in_out"
        kernel = source[source.rindex("@triton.jit") :]
        self.names = re.findall(r"(?s)def \w+\((.*?)\):\n", kernel)[0].split(", ")

    def run(self, *args: Any, **_: Any) -> None:
        named = zip(self.names, args, strict=False)
        written = [arg for name, arg in named if name.startswith(self.both_ways)]
        _add_kernel(self.name, args, written)


def _follow_triton() -> None:
    """Nothing is built, which keeps this quick, unless SIM_BUILD is set."""
    from torch._inductor.async_compile import AsyncCompile
    from triton.runtime import jit

    launch = jit.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        _add_kernel(kernel.fn.__name__, (args, kwargs))
        return launch(kernel, *args, **kwargs) if os.environ.get("SIM_BUILD") else None

    jit.JITFunction.run = run
    AsyncCompile.triton = staticmethod(_InductorKernel)  # type: ignore[assignment]


def _follow_time() -> None:
    Event: Any = torch.cuda.Event
    mark = Event.record

    def record(event: Any, *args: Any, **kwargs: Any) -> None:
        mark(event, *args, **kwargs)  # this is how another stream joins a capture
        event.seconds = max(timeline.gpu, timeline.host)

    def waiting(synchronize: Callable) -> Callable:
        def wait(*args: Any, **kwargs: Any) -> None:
            synchronize(*args, **kwargs)
            timeline.wait()

        return wait

    Event.record = record
    Event.elapsed_time = lambda event, end: 1e3 * (end.seconds - event.seconds)
    owners: Any = torch.cuda, torch.accelerator, Event, torch.cuda.Stream
    for owner in owners:
        owner.synchronize = waiting(owner.synchronize)
    time.perf_counter = lambda: timeline.host


def _print_profile(count: int) -> None:
    busy = sum(work.seconds for work in timeline.log)
    memory = torch.cuda.max_memory_allocated() / 2**30
    print(f"GPU busy {busy:.3f} s of {timeline.gpu:.3f}; peak memory {memory:.2f} GiB")
    for name, seconds, kernels in dearest(timeline.log, count):
        print(f"{seconds:8.3f} s {kernels:7} kernels  {name[:100]}")


def start() -> None:
    _follow_graphs()
    _follow_triton()
    _follow_time()
    if count := os.environ.get("SIM_PROFILE"):
        atexit.register(_print_profile, int(count))
    _Clock().__enter__()
