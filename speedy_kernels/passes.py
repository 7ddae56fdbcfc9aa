"""A forward pass and its backward pass as plain functions, outside the caller's autograd graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# From a gradient for each output, its "pull", to one for each input. Either may be None.
Backward = Callable[[Sequence[Any]], Sequence[Any]]
# From inputs to outputs, and to the backward pass that belongs to them.
Forward = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Backward]]


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], pulls: Any, create_graph: bool = False
) -> list[Tensor | None]:
    pulled = [output for output, pull in zip(outputs, pulls, strict=True) if pull is not None]
    pulls = [pull for pull in pulls if pull is not None]
    if not pulls:
        return [None] * len(inputs)
    learning = [tensor for tensor in inputs if tensor.requires_grad]
    how: Any = {"allow_unused": True, "create_graph": create_graph}
    with torch.autocast(inputs[0].device.type, enabled=False):
        grads = iter(torch.autograd.grad(pulled, learning, pulls, **how))
    return [next(grads) if tensor.requires_grad else None for tensor in inputs]


def forward_of(function: Callable[..., Sequence[Tensor]]) -> Forward:
    def forward(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Backward]:
        aliases = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        outputs = function(*aliases)
        return outputs, functools.partial(gradients, outputs, aliases)

    return forward


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For a trial, which must not move the real BatchNorm's statistics."""
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


class Modes(NamedTuple):
    """Autograd's and autocast's, as the caller had them."""

    learns: bool
    device_type: str
    dtype: torch.dtype | None  # of autocast, if it is on

    @staticmethod
    def now(device: torch.device) -> "Modes":
        is_cast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_cast else None
        return Modes(torch.is_grad_enabled(), device.type, dtype)

    def around(self, function: Callable) -> Callable:
        def in_these_modes(*args: Any) -> Any:
            # With its cache, a capture would keep the casts of the weights that it first saw.
            cast = torch.autocast(self.device_type, self.dtype, bool(self.dtype), False)
            with torch.set_grad_enabled(self.learns), cast:
                return function(*args)

        return in_these_modes


class RandomState(NamedTuple):
    """Of the CPU's generator, and of a device's."""

    device: torch.device
    states: list[Tensor]

    @staticmethod
    def of(device: torch.device) -> "RandomState":
        states = [torch.get_rng_state()]
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        return RandomState(device, states)

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.states[1], self.device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Draw from this state, and leave no trace of that."""
        present = RandomState.of(self.device)
        self.restore()
        try:
            yield
        finally:
            present.restore()
