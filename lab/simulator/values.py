"""The simulated GPU's arithmetic.

Each operation first runs through PyTorch's own CUDA code, which checks it and allocates its
outputs. The CPU then computes it in that same memory. A graph replays such computations at the
addresses that it recorded, and keeps none of them alive. So stale or shared memory goes wrong as
it does on a real GPU.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lab.simulator.memory import Simulation, compute, on_cpu, reads_values

aten = torch.ops.aten

_NO_VALUES = set(
    """empty empty_like empty_strided new_empty new_empty_strided _unsafe_view set_ resize_
    _local_scalar_dense record_stream is_pinned _pin_memory lift_fresh sym_size is_set_to
    _has_compatible_shallow_copy_type is_same_size unsafe_split unsafe_split_with_sizes
    _assert_async""".split()
)


def _batch_norm_backward(x: Tensor, dy: Tensor, *rest: Any) -> Any:
    *vectors, eps, _reserve = rest
    return aten.native_batch_norm_backward(dy, x, *vectors, True, eps, [True] * 3)


def _in_fp32(backward: Callable) -> Callable:
    return lambda dy, y, dim, _: backward(dy.float(), y.float(), dim, torch.float32)


_ON_CPU: dict[str, Callable] = {  # for operations, or forms of them, that only CUDA has
    "cudnn_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_softmax": lambda x, dim, _: x.float().softmax(dim),
    "_log_softmax": lambda x, dim, _: x.float().log_softmax(dim),
    "_softmax_backward_data": _in_fp32(aten._softmax_backward_data),
    "_log_softmax_backward_data": _in_fp32(aten._log_softmax_backward_data),
}

_recording: list[Callable[[], Any]] | None = None  # the work of the graph that is being captured


def _enqueue(work: Callable[[], Any]) -> None:
    if _recording is None:
        work()
    else:
        _recording.append(work)


def _for_later(value: Any) -> Any:
    """A graph keeps a host's tensor as it was during the capture."""
    if _recording is not None and isinstance(value, Tensor) and not value.is_cuda:
        return value.clone()
    return on_cpu(value)


def _draw(work: Callable[[], Any], generator: torch.Generator) -> None:
    """Random numbers follow from the GPU's generator, and leave the CPU's alone."""
    with torch.random.fork_rng([]):
        state = generator.initial_seed(), generator.get_offset()
        torch.default_generator.manual_seed(hash(state) % 2**32)
        work()
    generator.set_offset(generator.get_offset() + 4)  # an offset is a multiple of 4


def _uses_gpu(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


class _Values(Simulation):
    def simulate(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        uses_gpu = any(map(_uses_gpu, tree_leaves((args, kwargs))))
        if not uses_gpu or name in _NO_VALUES or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if reads_values(func, args):
            torch.cuda.current_stream().synchronize()  # a capture forbids this
            out = func(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
            out = tree_map_only(Tensor, lambda t: t.contiguous().cuda(), out)
            return args[0] if name.endswith("_") else out

        is_random = torch.Tag.nondeterministic_seeded in func.tags
        generator = is_random and (kwargs.get("generator") or torch.cuda.default_generators[0])
        offset = generator.get_offset() if generator and _recording is None else None
        out = func(*args, **kwargs)
        if generator and offset is not None:  # `_draw` moves it, in the same way as in a replay
            generator.set_offset(offset)
        args, kwargs = tree_map(_for_later, (args, kwargs))
        outputs = tree_map(on_cpu, tree_leaves(out))
        work = functools.partial(compute, name, _ON_CPU.get(name, func), args, kwargs, outputs)
        _enqueue(functools.partial(_draw, work, generator) if generator else work)
        return out


def _follow_graphs() -> None:
    Graph: Any = torch.cuda.CUDAGraph
    begin, end, launch = Graph.capture_begin, Graph.capture_end, Graph.replay

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _recording
        begin(graph, *args, **kwargs)
        _recording = graph.works = []

    def capture_end(graph: Any) -> None:
        global _recording
        _recording = None
        end(graph)

    def replay(graph: Any) -> None:
        generator = torch.cuda.default_generators[0]
        offset = generator.get_offset()
        launch(graph)
        generator.set_offset(offset)
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for work in graph.works:
                work()

    Graph.capture_begin, Graph.capture_end, Graph.replay = capture_begin, capture_end, replay


def _follow_triton() -> None:
    """A kernel is built and launched as on a real GPU. Triton's interpreter gives its values."""
    from triton.runtime import interpreter, jit

    builder, launch = interpreter.interpreter_builder, jit.JITFunction.run
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it is slow
    interpreted = functools.cache(interpreter.InterpretedFunction)

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        """The launch has patched the language for our helpers, but not for Triton's own."""
        is_tritons = helper.fn.__module__.startswith("triton")
        patches = interpreter._patch_lang(helper.fn) if is_tritons else None
        try:
            return interpreted(helper.fn).rewrite()(*args, **kwargs)
        finally:
            if patches:
                patches.restore()

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        built = launch(kernel, *args, **kwargs)
        with _disable_current_modes():
            args, kwargs = tree_map(_for_later, (args, kwargs))
            _enqueue(lambda: interpreted(kernel.fn).run(*args, **kwargs))
        return built

    jit.JITFunction.run, jit.JITFunction.__call__ = run, call_helper


def start() -> None:
    _follow_graphs()
    _follow_triton()
    _Values().__enter__()
