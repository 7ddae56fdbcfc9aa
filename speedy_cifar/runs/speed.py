"""Passing the package's switches to `speedy_kernels`, and recording what then ran."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from speedy_cifar.messages import say
from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script
from speedy_kernels import Accelerated
from speedy_kernels.report import Report


class Speed:
    """Its `accelerated` goes around the script's own, so an edit of that one still counts."""

    def __init__(self, script: Script, switches: Hyp, compile: bool = False) -> None:
        self.script, self.compile = script, compile
        self.switches = {key: switches[key] for key in ("graphs", "winograd", "packing")}
        self.switches["fused"] = switches["fused"] and switches["channels_last"]
        self.reports: list[Report] = []
        self.of_training: Report | None = None

    def accelerated(self, old: Callable, net: Callable, *rest: Any) -> Callable:
        is_training = isinstance(net, nn.Module) and torch.is_grad_enabled()
        changes = {key: False for key, is_on in self.switches.items() if not is_on}
        changes |= {"compile": True} if self.compile and is_training else {}
        accelerate = self.script.names.get("accelerate")  # an edit may have done away with it
        switched = accelerate and functools.partial(accelerate, **changes)
        with self.script.defining(accelerate=switched):
            forward = old(net, *rest)
        if isinstance(forward, Accelerated):
            self.reports.append(forward.report)
            self.of_training = forward.report if is_training else self.of_training
        return forward

    def facts(self, device: torch.device) -> dict[str, Any]:
        """For the record: the stages that ran in at least half of the net's training passes."""
        report = self.of_training or Report(architecture=None)
        notes = list({note: None for each in self.reports for note in each.notes})
        if self.compile and not self.of_training:
            say(note := "This run goes without compiling: its net never reached `accelerate`.")
            notes.append(note)
        has_kernels = device.type == "cuda" and self.switches["fused"] and not self.compile
        families = ("groups", "stem") if has_kernels else ()
        return {
            "compiled": report.used("compile"),
            "graphed": report.used("graphs"),
            "kernels": {family: {"used": report.used(family)} for family in families},
            "notes": notes,
        }
