# ---- CUDA graphs: Python needs longer to launch a small step than the GPU needs to run it --------

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

GRAPH_DEVICES = ("cuda",)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # graphs share their memory only if they share a stream


def _mend_failed_capture(device: torch.device, pool: Any) -> None:
    """torch 2.11 leaves the generator and the allocator believing that the capture goes on."""
    with contextlib.suppress(Exception):  # the allocator refuses if it needs no mending
        generator = torch.cuda.default_generators[device.index]
        generator.graphsafe_set_state(generator.clone_state())
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def cuda_graph(
    step: Callable[..., Any], net: nn.Module, *inputs: Tensor, pool: Any = None
) -> Callable[..., Any]:
    """Record a step once, then replay it as a single launch. Its tensors keep their addresses."""
    side, graph = _side_stream(inputs[0].device), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # this gives our stream back even if the capture fails
        step(*inputs)  # lazy set-up must happen before the recording, on its stream
        try:
            with torch.cuda.graph(graph, pool=pool, stream=side):
                outputs = step(*inputs)
        except Exception:
            _mend_failed_capture(inputs[0].device, pool)
            raise
    grads = [(p, p.grad) for p in net.parameters()]

    def replay(*batch: Tensor) -> Any:
        torch._foreach_copy_(inputs, batch)
        graph.replay()
        for p, grad in grads:  # each phase's graph has its own, and a callback may look
            p.grad = grad
        return outputs  # overwritten by the next replay

    return replay
