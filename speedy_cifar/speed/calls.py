"""What sets one pass of a net apart from another."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    training: tuple[bool, ...]  # of each layer
    learning: tuple[bool, ...]  # of each weight; empty if there will be no backward pass

    @staticmethod
    def of(layers: Iterable[nn.Module], weights: Iterable[Tensor], images: Tensor) -> "Call":
        training = tuple([layer.training for layer in layers])
        learning = tuple([w.requires_grad for w in weights]) if torch.is_grad_enabled() else ()
        return Call(images.shape, images.dtype, training, learning)

    def _enter(self, net: nn.Module) -> None:
        for layer, training in zip(net.modules(), self.training, strict=False):
            layer.training = training
        for weight, learning in zip(net.parameters(), self.learning, strict=False):
            weight.requires_grad = learning

    @contextlib.contextmanager
    def again(self, net: nn.Module, device: torch.device) -> Iterator[Tensor]:
        """Put the net as it was in that pass, and yield noise to give it. Then undo it all."""
        noise = torch.randn(self.shape, dtype=self.dtype, device=device)
        with torch.enable_grad():
            before = Call.of(net.modules(), net.parameters(), noise)
        try:
            self._enter(net)
            with torch.set_grad_enabled(bool(self.learning)), buffers_kept(net):
                yield noise
        finally:
            before._enter(net)


@contextlib.contextmanager
def buffers_kept(net: nn.Module) -> Iterator[None]:
    """A pass that is only a trial must not move BatchNorm's statistics."""
    kept = {name: buffer.clone() for name, buffer in net.named_buffers()}
    try:
        yield
    finally:
        for name, value in kept.items():
            net.get_buffer(name).detach().copy_(value)
