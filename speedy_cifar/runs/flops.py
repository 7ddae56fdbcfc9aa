"""Counting a finished run's FLOPs, on a copy of its net."""

import contextlib
import copy
import io
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script


class Pass(NamedTuple):
    """What sets the work of one training pass apart from another's."""

    shape: tuple[int, ...]  # of the images
    learning: tuple[bool, ...]  # whether each weight gets a gradient


def count_flops(
    script: Script, net: nn.Module, h: Hyp, passes: Counter[Pass], optimizer_steps: int
) -> int | None:
    """Of these passes, and of that many steps of the script's optimizers. None if that fails."""
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        net, flops = copy.deepcopy(net).train(), 0
        for (shape, learning), times in passes.items():
            for weight, learns in zip(net.parameters(), learning, strict=False):
                weight.requires_grad = learns
            noise = torch.randn(shape, device=next(net.parameters()).device)
            with FlopCounterMode(display=False) as counter, torch.enable_grad():
                script.logits_of(net, noise, h).sum().backward()
            flops += times * counter.get_total_flops()
        with FlopCounterMode(display=False) as counter, torch.enable_grad():
            for optimizer in script.make_optimizers(net, h) if optimizer_steps else ():
                optimizer.step()
        return flops + optimizer_steps * counter.get_total_flops() if passes else None
    return None
