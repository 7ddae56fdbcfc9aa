"""Calling a script's `speedrun`, with some of its functions defined again around the old ones."""

import contextlib
import copy
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.messages import BadInput, Diverged, brief, counted, say
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.allocator import can_keep_memory, keeping_freed_memory
from speedy_cifar.runs.callback import Run
from speedy_cifar.runs.components import Components
from speedy_cifar.runs.device import now
from speedy_cifar.runs.models import fit_whitening
from speedy_cifar.runs.speed import Speed
from speedy_cifar.scripts import Script, around


class Loop:
    """After a run it holds that run's `components`, its `speed`, and the `run` that callbacks saw.

    A method that is named like a function of the script gets the old function first.
    """

    def __init__(self, script: Script, own: dict[str, Any], switches: Hyp, compile: bool) -> None:
        """`own` has the caller's components, by their names in `train`."""
        self.script, self.own, self.channels_last = script, own, switches["channels_last"]
        self.originals = dict(script.names)
        self.components = Components(script, own)
        self.speed = Speed(script, switches, compile)
        self.model: nn.Module | None = None  # the caller's, in the place of the script's net
        self.rows: Any = None  # the caller's id of each training image
        self.before_training: Callable[[nn.Module], None] = lambda net: None
        self.verbose, self.stdout = False, sys.stdout
        self.run: Run | None = None
        self.warm_up_seconds = 0.0

    def speedrun(self, data: Any, seed: int) -> Any:
        """The script's `Result`, and the accuracy without TTA."""
        ours = around(self.originals, self, "make_net", "train_steps", "warm_up")
        ours |= around(self.originals, self.speed, "accelerated")
        ours |= self.components.definitions(self.originals)
        self._defined = list(ours)
        output = self.stdout if self.verbose else io.StringIO()
        try:
            with self.script.defining(**ours), contextlib.redirect_stdout(output):
                if self.speed.compile and not data.train_images.is_cuda:  # CUDA's is the script's
                    self.script.warm_up(data, dict(self.script.hyp))
                result = self.script.speedrun(data, seed)
                if not (self.run and hasattr(result, "logits")):
                    problem = f"the speedrun of {self.script.file} must call train_steps"
                    raise BadInput(f"{problem}, and return a Result; keep both, as main.py does")
                self.components.require_used(*["make_model"] * (self.run.net is self.model))
                return result, self._accuracy_without_tta(result, data, self.run.h)
        except FloatingPointError as error:
            raise Diverged(str(error)) from error

    def _accuracy_without_tta(self, result: Any, data: Any, h: Hyp) -> float:
        if (accuracy := result.history[-1].get("accuracy_no_tta")) is None:
            logits = self.script.predict(result.net, data.test_images, h | {"tta": 1})
            accuracy = self.script.accuracy(logits, data.test_labels)
        return float(accuracy)

    def _net(self, model: nn.Module | None, old: Callable, data: Any, h: Hyp) -> nn.Module:
        net = old(data, h) if model is None else model
        return net if self.channels_last else net.to(memory_format=torch.contiguous_format)

    def warm_up(self, old: Callable, data: Any, h: Hyp) -> None:
        """With a copy of the caller's model, components of its own, and no callback."""
        device = data.train_images.device
        started = now(device)
        try:
            model = copy.deepcopy(self.model)
        except Exception as error:
            return say(f"This run has no warm-up, as your model cannot be copied: {brief(error)}.")

        def make_net(data: Any, h: Hyp) -> nn.Module:
            net = self._net(model, self.originals["make_net"], data, h)
            if model is not None:
                fit_whitening(net, self.script, data.train_images, h)
            return net

        theirs = Components(self.script, self.own).definitions(self.originals)
        theirs |= {"make_net": make_net, "train_steps": self.originals["train_steps"]}
        with self.script.defining(**theirs), contextlib.redirect_stdout(io.StringIO()):
            old(data, h)
        if device.type == "cuda":  # cuDNN's trials and the start-up check are no part of a run
            torch.cuda.reset_peak_memory_stats(device)
        self.warm_up_seconds += now(device) - started

    def make_net(self, old: Callable, data: Any, h: Hyp) -> nn.Module:
        net = self._net(self.model, old, data, h)
        self.before_training(net)
        if self.model is not None:  # on the clock, as the script's own net is fitted
            fit_whitening(net, self.script, data.train_images, h)
        return net

    def train_steps(self, old: Callable, net: Any, data: Any, h: Hyp) -> Iterator[Tensor]:
        self.run = run = Run(self.components, net, data, h, self.rows)
        steps, bar = old(net, data, h), None
        kept_in_eval: list[nn.Module] = []  # layers that a callback has put in that mode
        while not run.stopped:
            if self.verbose and run.step % run.per_epoch == 0 and run.step < run.steps:
                bar = counted(None, f"Epoch {run.step // run.per_epoch + 1}", run.per_epoch)
            for layer in kept_in_eval:
                layer.training = False
            if run.step < run.steps:
                self.components.set_mode("train")
            # The first step keeps no memory, so that it shows how much a step needs.
            keeps = data.train_images.is_cpu and run.step > 0 and can_keep_memory()
            with contextlib.redirect_stdout(self.stdout):  # only the table is ever silenced
                with keeping_freed_memory() if keeps else contextlib.nullcontext():
                    loss = next(steps, None)
                if loss is None:
                    return
                run.step, run.loss = run.step + 1, loss
                if "callback" in self.own:
                    kept_in_eval = self._call_back(run)
            self.components.end_step(run.step, run.steps)
            if bar is not None:
                bar.update()
                if run.step % run.per_epoch == 0 or run.step == run.steps or run.stopped:
                    bar.close()  # before the script prints its row
            yield loss

    def _call_back(self, run: Run) -> list[nn.Module]:
        """Returns the layers that it leaves in evaluation mode, unless that is the whole net."""
        before = [(group, group["lr"]) for group in self.components.groups()]
        # It may load or train another net with this script, and must find the old functions.
        old = {name: self.originals[name] for name in self._defined if name != "accelerated"}
        with self.script.defining(**old):
            self.own["callback"](run)
        for group, lr in before:
            if group["lr"] is not lr:
                group.setdefault("initial_lr", lr)
                self.components.rates_by = self.components.rates_by or "callback"
        if not run.net.training:
            run.net.train()
        return [layer for layer in run.net.modules() if not layer.training]
