"""The `loop` that we give a script's `speedrun`. It wraps the pieces, for the script's own loop."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.messages import counted
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.callback import Run
from speedy_cifar.runs.custom import Pieces, fit_whitening
from speedy_cifar.runs.device import kept_random_state, now
from speedy_cifar.runs.warm_up import rehearse
from speedy_cifar.scripts import Script
from speedy_cifar.speed import tuned
from speedy_cifar.speed.allocator import can_keep_memory, keeping_freed_memory
from speedy_cifar.speed.cpu import pytorchs_own


class Loop:
    """After a run it holds that run's `pieces`, its `tuning` and the `run` that callbacks saw."""

    def __init__(self, script: Script, data: Any, switches: Hyp, compile: bool = False) -> None:
        self.script, self.data, self.switches = script, data, switches
        self.device = data.train_images.device
        self.stages = tuned.stages_for(self.device, switches, compile)
        self.own: dict[str, Any] = {}  # the caller's pieces, by their names in `train`
        self.rows: Any = None  # the caller's id of each training image
        self.before_training: Callable[[nn.Module], None] = lambda net: None
        self.verbose, self.stdout = False, sys.stdout
        self.run: Run | None = None
        self.setup_seconds = 0.0

    def __call__(self, net: nn.Module, optimizers: Any, criterion: Any, loader: Any, h: Hyp) -> Any:
        """The script's clock starts only once it asks for the first step."""
        started = now(self.device)
        if not self.switches["channels_last"]:  # before any optimizer's state copies the layout
            net.to(memory_format=torch.contiguous_format)
        self.before_training(net)
        self.pieces = Pieces(self.script, h, self.own, net, optimizers, criterion, loader)
        dtype = self.script.DTYPES[self.script.precision(self.device, h)]
        self.tuning = tuned.Tuning(net, dtype, self.stages)
        if self.stages or self.device.type in tuned.DEVICES:
            self._warm_up(net, h)
        steps = self.pieces.steps(self.tuning.forward)
        self.run = Run(self.pieces, steps, self.data, self.rows)
        self.setup_seconds += now(self.device) - started
        return self._steps(self.run, iter(steps))

    def _warm_up(self, net: nn.Module, h: Hyp) -> None:
        with kept_random_state():
            calls = []
            with self.tuning.trying("graphs", "groups", "stem", "compiling"):
                calls = rehearse(self.script, net, self.data, h, self.own)
            if self.device.type == "cuda":  # after cuDNN's trials, and before graphs take memory
                torch.cuda.reset_peak_memory_stats(self.device)
            logits_of = functools.partial(self.script.logits_of, h=h)
            self.tuning.prepare(calls, self.pieces.optimizers, logits_of)

    def _steps(self, run: Run, steps: Iterator[Tensor]) -> Iterator[Tensor]:
        if "make_model" in self.own:  # on the clock, as the script's own net is fitted
            fit_whitening(run.net, self.script, self.data.train_images, run.h)
        kept_in_eval: list[nn.Module] = []  # layers that a callback has put in that mode
        bar = None
        while not run.stopped:
            if self.verbose and run.step % run.per_epoch == 0 and run.step < run.steps:
                bar = counted(None, f"Epoch {run.step // run.per_epoch + 1}", run.per_epoch)
            for layer in kept_in_eval:
                layer.training = False
            # The first step keeps no memory, so that it shows how much a step needs.
            keeps = self.device.type == "cpu" and run.step > 0 and can_keep_memory()
            with contextlib.redirect_stdout(self.stdout):  # only the table is ever silenced
                with keeping_freed_memory() if keeps else contextlib.nullcontext():
                    loss = next(steps, None)
                if loss is None:
                    return
                run.step, run.loss = run.step + 1, loss
                if "callback" in self.own:
                    kept_in_eval = self._call_back(run)
            for scheduler in self.pieces.schedulers if run.step < run.steps else ():
                scheduler.step()
            self.pieces.note_rates(run.step / run.steps)
            if bar is not None:
                bar.update()
                if run.step % run.per_epoch == 0 or run.step == run.steps or run.stopped:
                    bar.close()  # before the script prints its row
            yield loss

    def _call_back(self, run: Run) -> list[nn.Module]:
        """Returns the layers that it leaves in evaluation mode, unless that is the whole net."""
        before = [(group, group["lr"]) for group in self.pieces.groups()]
        with pytorchs_own():
            self.own["callback"](run)
        for group, lr in before:
            if group["lr"] is not lr:
                group.setdefault("initial_lr", lr)
                self.pieces.rates_by = self.pieces.rates_by or "callback"
        if not run.net.training:
            run.net.train()
        return [layer for layer in run.net.modules() if not layer.training]
