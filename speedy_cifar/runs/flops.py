"""Counting a finished run's FLOPs, on a copy of its net."""

import contextlib
import copy
import io
from collections import Counter

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script
from speedy_cifar.speed.calls import Call


def count_flops(
    script: Script, net: nn.Module, h: Hyp, passes: Counter[Call], optimizer_steps: int
) -> int | None:
    """Of these passes, and of that many steps of the script's optimizers. None if that fails."""
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        net, flops = copy.deepcopy(net), 0
        for call, times in passes.items():
            with (
                call.again(net, next(net.parameters()).device) as noise,
                FlopCounterMode(display=False) as counter,
            ):
                script.logits_of(net, noise, h).sum().backward()
            flops += times * counter.get_total_flops()
        with FlopCounterMode(display=False) as counter, torch.enable_grad():
            for optimizer in script.make_optimizers(net, h) if optimizer_steps else ():
                optimizer.step()
        return flops + optimizer_steps * counter.get_total_flops() if passes else None
    return None
