"""CUDA graphs of the net's two passes. The loop stays eager, so any loss and optimizer will do."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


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


class Pool:
    """Graphs that share their memory. A replay may overwrite any other's activations."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.waiting: Callable[[], Any] = lambda: None  # a forward pass whose backward is to come

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Returns a function that replays the work, and the outputs that it overwrites."""
        self.handle = self.handle or torch.cuda.graph_pool_handle()
        device, graph = torch.cuda.current_device(), torch.cuda.CUDAGraph()
        # Each graph gets a cuBLAS workspace in its own pool. One that graphs shared would be freed
        # with the first of them to be destroyed.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with torch.cuda.stream(_side_stream(device)):  # gives our stream back on a failure too
                with torch.cuda.graph(graph, pool=self.handle, stream=_side_stream(device)):
                    return graph.replay, work()
        except Exception:
            _mend_failed_capture(device, self.handle)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()


def _signature(images: Tensor) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(), torch.is_grad_enabled(), images.requires_grad
    return images.shape, images.stride(), images.dtype, autocast


class GraphedNet:
    """A net that replays its passes for images like those that it was recorded on."""

    def __init__(self, net: nn.Module, pool: Pool) -> None:
        self.net, self.pool = net, pool
        self.replays = 0

    def record(self, images: Tensor) -> Tensor:
        """On aliases of the weights, so that autograd never ties the real ones to our stream."""
        self.signature, self.images = _signature(images), images.detach().clone()
        weights = {name: w for name, w in self.net.named_parameters() if w.requires_grad}
        aliases: Any = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}
        forward = functools.partial(torch.func.functional_call, self.net, aliases, self.images)

        def backward(logits: Tensor) -> Any:
            with torch.autocast(images.device.type, enabled=False):
                return torch.autograd.grad(logits, [*aliases.values()], pull, allow_unused=True)

        torch.set_autocast_cache_enabled(False)  # until the script's autocast ends
        logits = forward()  # lazy set-up must happen before the capture
        pull = self.pull = torch.zeros_like(logits)
        backward(logits)
        del logits
        self.forward, logits = self.pool.capture(forward)
        self.backward, grads = self.pool.capture(lambda: backward(logits))
        self.logits = logits.detach()
        self.weights = [w for w, g in zip(weights.values(), grads, strict=True) if g is not None]
        self.grads = [grad for grad in grads if grad is not None]
        return self.logits

    def __call__(self, images: Tensor) -> Tensor:
        if self.pool.waiting() or images.requires_grad or _signature(images) != self.signature:
            return self.net(images)
        self.replays += 1
        return _Replay.apply(self, images, *self.weights)


class _Turn:
    """Alive from a replayed forward pass until its backward pass, or until its logits go."""


class _Replay(torch.autograd.Function):
    """It hands out copies, since the caller may keep logits or add gradients up."""

    @staticmethod
    def forward(ctx: Any, net: GraphedNet, images: Tensor, *weights: Tensor) -> Tensor:
        net.images.copy_(images)
        net.forward()
        ctx.net, ctx.turn = net, _Turn()
        net.pool.waiting = weakref.ref(ctx.turn)
        return net.logits.clone()

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Any:
        if ctx.turn is None or torch.is_grad_enabled():
            raise RuntimeError("a CUDA graph has one plain backward pass; use --no-graphs")
        ctx.net.pull.copy_(pull)
        ctx.net.backward()
        ctx.turn = None
        return None, None, *torch._foreach_mul(ctx.net.grads, 1)
