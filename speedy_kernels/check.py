"""The start-up check of each stage against what it replaces, on the real device.

It runs in the call's own precision and shapes, so cuDNN has nothing new to search for.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from speedy_kernels import convolution
from speedy_kernels.passes import Forward, Modes, RandomState, copies, forward_of
from speedy_kernels.patterns import Swap, example


def _pull(output: Tensor) -> Tensor:
    """A random gradient, small enough that its sum over a batch fits fp16."""
    rows = output.numel() // math.prod(output.shape[1:2])
    return ((1 + torch.randn(output.shape, device=output.device)) / rows**0.5).to(output.dtype)


@torch.no_grad()
def outcome(
    forward: Forward, inputs: Sequence[Tensor], learns: Sequence[bool], written: Iterable[int] = ()
) -> list[Tensor]:
    """All that comes of a trial: the outputs, the inputs that it writes to, and the gradients."""
    inputs = copies(inputs)
    device = min((tensor.device for tensor in inputs), key=lambda device: device.type == "cpu")
    with RandomState.of(device).again():  # so that each trial has the same dropout and pulls
        outputs, backward = forward(inputs)
        pulls = [_pull(t) if has else None for t, has in zip(outputs, learns, strict=True)]
        grads = backward(pulls) if any(learns) else []
    found = [*outputs, *(inputs[i] for i in written), *grads]
    return [tensor.detach() for tensor in found if tensor is not None]


def _is_close(ours: Tensor, plain: Tensor, allowed: float) -> bool:
    """Both on the whole and in the worst place. What is not finite must be in the same places."""
    if ours.shape != plain.shape or not ours.isfinite().equal(plain.isfinite()):
        return False
    ours, plain = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, plain))
    return all((ours - plain).norm(p) <= allowed * plain.norm(p) + 1e-6 for p in (2, math.inf))


def require_close(ours: list[Tensor], plain: list[Tensor], dtype: Any, what: str) -> None:
    rounding = 0.1 if torch.bfloat16 in (dtype, plain[0].dtype) else 0.02
    if not all(_is_close(a, b, rounding) for a, b in zip(ours, plain, strict=True)):
        raise ValueError(f"{what} differs from plain PyTorch")


def _noise(like: Tensor, is_batch: bool) -> Tensor:
    """A variance must be positive, and ones and zeros would hide a fault."""
    shape = list(like.shape)
    if is_batch and like.is_cpu:  # a whole batch would take seconds
        shape[0] = convolution.FEWEST_IMAGES
    noise = torch.empty(shape, dtype=like.dtype, device=like.device)
    if like.ndim == 1:
        noise.uniform_(0.5, 1.5)
    else:
        noise.normal_()
    if like.ndim == 4 and like.stride(1) == 1:
        noise = noise.to(memory_format=torch.channels_last)
    return noise.requires_grad_(like.requires_grad)


def require_same_as_its_nodes(swap: Swap, modes: Modes) -> None:
    """A kernel and the operations that it replaces get the very same noise.

    Whole nets cannot be compared so closely: a rounding difference can change which value wins a
    maximum, and that moves a gradient by several per cent.
    """
    sources = [source for node in swap.nodes for source in node.all_input_nodes]
    sources = [source for source in dict.fromkeys(sources) if source not in swap.nodes]

    def as_written(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(sources, inputs, strict=True))
        for node in swap.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [values[swap.nodes[-1]]] * (1 + swap.is_forked)

    def swapped(*inputs: Tensor) -> Sequence[Tensor]:
        values = dict(zip(sources, inputs, strict=True))
        return swap.function(*fx.map_arg(swap.arguments, values.__getitem__))

    with RandomState.of(example(sources[0]).device).again():
        inputs = [_noise(example(source), source is swap.arguments[0]) for source in sources]
    vectors = [i for i, tensor in enumerate(inputs) if tensor.ndim == 1]
    learns = [example(swap.nodes[-1]).requires_grad] * (1 + swap.is_forked)
    ways = (forward_of(modes.around(way)) for way in (swapped, as_written))
    ours, plain = (outcome(way, inputs, learns, vectors) for way in ways)
    require_close(ours, plain, modes.dtype, "the result")
