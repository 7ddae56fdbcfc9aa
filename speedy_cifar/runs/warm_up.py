"""A rehearsal of the script's loop, on a copy of the net.

It loads every kernel that the run will use, and shows how the loop calls its net.
"""

import contextlib
import copy
import io
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from speedy_cifar.presets import Hyp
from speedy_cifar.runs.custom import Loader, Pieces
from speedy_cifar.scripts import Script
from speedy_cifar.speed.calls import Call

_STRETCHES = 32  # of the run; one step of each is rehearsed


def _samples(loader: Iterable[Any], steps: int) -> Iterator[Any]:
    """The first batch of each shape in each stretch, and the last, which ends in a blend."""
    met = set()
    for step, batch in enumerate(loader):
        shapes = [leaf.shape for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        kind = step * _STRETCHES // steps, step == steps - 1, *shapes
        if kind not in met:
            met.add(kind)
            yield batch


def rehearse(script: Script, net: nn.Module, data: Any, h: Hyp, own: dict[str, Any]) -> list[Call]:
    """The passes with gradients. Raises ValueError if a fast path could not serve them."""
    net, heard = copy.deepcopy(net), list[tuple[Call, list[bool]]]()

    def listen(images: Tensor) -> Tensor:
        call, logits = Call.of(net.modules(), net.parameters(), images), net(images)
        if any(call.learning):  # a backward pass has grad on only for second derivatives
            heard.append((call, passes := []))
            logits.register_hook(lambda _: passes.append(torch.is_grad_enabled()))
        return logits

    steps = script.schedule(data, h)[1]
    loader = Loader(script.batches(data, h), lambda batches: _samples(batches, steps))
    pieces = Pieces(
        script, h, own, net, script.make_optimizers(net, h), script.make_criterion(h), loader
    )
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in pieces.steps(listen):
            pass
        torch.stack([data.train_images.new_zeros(())] * 2).mean()  # as the table's rows do
        if not data.test_images.is_cpu:
            script.predict(net, torch.zeros_like(data.test_images), h)
    if any(passes not in ([], [False]) for _, passes in heard):
        raise ValueError("the loop differentiates the net twice")
    if not heard:
        raise ValueError("the loop does not call its net on images alone")
    return list(dict(heard))
