"""Putting the caller's own optimizer, loss, augmentation and learning rates into a script's run."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from speedy_cifar.messages import BadInput
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.flops import Pass
from speedy_cifar.runs.models import checked_logits
from speedy_cifar.scripts import Script, around

_ENTERS_BY = {  # the function of the script through which each of the caller's gets into the run
    "make_model": "make_net",
    "make_optimizer": "make_optimizers",
    "rate": "make_optimizers",
    "loss": "make_criterion",
    "augment": "batches",
}


def names_of(own: dict[str, Any]) -> dict[str, str]:
    """For the record. No name can prove two pieces alike, so such runs are never pooled."""
    for name, piece in own.items():
        if not callable(piece):
            example = f", such as lambda done: {piece}" if name == "rate" else ""
            raise BadInput(f"{name} must be a function{example}, not a {type(piece).__name__}")
    return {key: getattr(f, "__name__", type(f).__name__) for key, f in own.items()}


@contextlib.contextmanager
def _buffers_kept(net: nn.Module) -> Iterator[None]:
    kept = {name: buffer.clone() for name, buffer in net.named_buffers()}
    try:
        yield
    finally:
        for name, value in kept.items():
            net.get_buffer(name).detach().copy_(value)


def _listed(made: Any) -> list[Any]:
    return [made] if hasattr(made, "step") else list(made)


class Components:
    """What the script's loop is made of, with the caller's in the place of its own.

    A method that is named like a function of the script gets the old function first.
    A group's learning rate is the caller's once it has `initial_lr`, which a scheduler leaves.
    """

    def __init__(self, script: Script, own: dict[str, Any]) -> None:
        self.script, self.own = script, own
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.ema: dict[str, Tensor] = {}  # the loop's own, from its first blend on
        self.passes = Counter[Pass]()  # of the net, with gradients
        self.rates_by: str | None = None  # the component that has taken the learning rates over
        self._weights: list[Any] = []
        self._progress = 0.0
        self._mode: str | None = None  # of the optimizers
        self._used: set[str] = set()
        self._needs_closure: dict[Any, bool] = {}  # the first step finds out

    def definitions(self, originals: dict[str, Any]) -> dict[str, Callable]:
        """Only those that are needed, as each takes some of a step's time."""
        names = ["logits_of", "make_optimizers", "predict"]
        names += ["make_criterion", "batches", "lookahead"] if self.own else []
        return around(originals, self, *names)

    def require_used(self, *others: str) -> None:
        """An edited loop may never call the function that we put one of the caller's into."""
        for name in (self.own.keys() & _ENTERS_BY) - self._used - set(others):
            problem = f"{name}= would be ignored, as {self.script.file} does not train"
            raise BadInput(f"{problem} with what {_ENTERS_BY[name]} gives; make that edit there")

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def end_step(self, done: int, steps: int) -> None:
        for scheduler in self.schedulers if done < steps else ():
            scheduler.step()
        self._progress = done / steps
        self._note_rates()

    def _note_rates(self) -> None:
        """Before each step, since the script will then set every rate by its own schedule."""
        self._rates = {id(group): group["lr"] for group in self.groups()}

    def make_optimizers(self, old: Callable, net: nn.Module, h: Hyp) -> list[Any]:
        self.net, self.h, self._weights = net, h, list(net.parameters())
        self._used |= {"make_optimizer", "rate"}
        if "make_optimizer" in self.own:
            self._make_the_callers(net)
        else:
            self.optimizers = _listed(old(net, h))
        if self.own.keys() & {"make_optimizer", "rate", "callback"}:
            for optimizer in self.optimizers:  # as a scheduler does, this wraps the object's `step`
                wrapper = functools.partial(self._step, optimizer, optimizer.step)
                optimizer.step = functools.update_wrapper(wrapper, optimizer.step)
        self._note_rates()
        self.set_mode("train")
        return self.optimizers

    def set_mode(self, mode: str) -> None:
        """An optimizer such as Schedule-Free puts other weights into the net to be scored."""
        if mode != self._mode and self.optimizers:
            self._mode = mode
            for optimizer in self.optimizers:
                if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                    getattr(optimizer, mode)()

    def predict(self, old: Callable, *arguments: Any, **options: Any) -> Any:
        self.set_mode("eval")
        return old(*arguments, **options)

    def _make_the_callers(self, net: nn.Module) -> None:
        made = _listed(self.own["make_optimizer"](net))
        self.optimizers = [part for part in made if hasattr(part, "param_groups")]
        self.schedulers = [part for part in made if part not in self.optimizers]
        if any(isinstance(part, ReduceLROnPlateau) for part in self.schedulers):
            way_out = "keep it out of the list, and step it yourself in a callback"
            raise BadInput(f"ReduceLROnPlateau needs a score at each step; {way_out}")
        if any("initial_lr" in group for group in self.groups()):
            if "rate" in self.own or not ("callback" in self.own or self.schedulers):
                way_out = "return it beside its optimizer, or else give only rate="
                raise BadInput(f"make_optimizer's scheduler would have no effect; {way_out}")
            self.rates_by = "make_optimizer"

    def batches(self, old: Callable, *arguments: Any) -> Iterator[Any]:
        self._used.add("augment")
        for self.ids, *batch in old(*arguments):
            if "augment" in self.own:
                changed = self.own["augment"](*batch)
                parts = changed if isinstance(changed, tuple | list) else [changed]
                if [np.shape(part) for part in parts] != [part.shape for part in batch]:
                    problem = "augment must return (images, targets)"
                    raise BadInput(f"{problem}, in the shapes that it got")
                batch = parts
            yield self.ids, *batch

    def logits_of(self, old: Callable, forward: Callable, images: Tensor, h: Hyp) -> Tensor:
        if torch.is_grad_enabled():
            learning = tuple([weight.requires_grad for weight in self._weights])
            self.passes[Pass(images.shape, learning)] += 1
            self._last_pass = forward, images, h
        if "make_model" in self.own:
            return old(lambda images: checked_logits(forward(images)), images, h)
        return old(forward, images, h)

    def make_criterion(self, old: Callable, h: Hyp) -> Callable:
        self._used.add("loss")
        self._criterion = self.own["loss"] if "loss" in self.own else old(h)
        return self._losses

    def _losses(self, logits: Tensor, *targets: Any, **options: Any) -> Tensor:
        losses = self._criterion(logits, *targets, **options)
        if "loss" in self.own and losses.shape != logits.shape[:1]:
            raise BadInput('loss must return one number for each image; use reduction="none"')
        self.logits, self.losses, self._targets = logits, losses, targets
        return losses

    def lookahead(self, old: Callable, net: nn.Module, ema: Any, *rest: Any) -> None:
        self.ema = ema
        old(net, ema, *rest)

    def _step(self, optimizer: Any, step: Any, *arguments: Any, **options: Any) -> Any:
        """It gets a closure only if it fails without one: any other would run that too."""
        for group in optimizer.param_groups:
            if "initial_lr" in group:
                group["lr"] = self._rates[id(group)]
            elif "rate" in self.own:
                group["lr"] = group["peak_lr"] * float(self.own["rate"](self._progress))
        if arguments or options or not self._needs_closure.get(optimizer):
            try:
                result = step(*arguments, **options)
                self._needs_closure[optimizer] = False
                return result
            except (TypeError, AssertionError, RuntimeError, ValueError):
                takes_one = "closure" in inspect.signature(type(optimizer).step).parameters
                if optimizer in self._needs_closure or not takes_one:
                    raise
                self._needs_closure[optimizer] = True
        return step(self._closure)

    @torch.enable_grad()
    def _closure(self) -> Tensor:
        """The loss and gradients at weights that are on trial, so BatchNorm's statistics stay."""
        with _buffers_kept(self.net):
            logits = self.script.logits_of(*self._last_pass)
            loss = self._criterion(logits, *self._targets).mean()
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            (loss * self.h["loss_scale"]).backward()
        for weight in (weight for group in self.groups() for weight in group["params"]):
            if weight.grad is not None:  # L-BFGS takes a flat view
                weight.grad = (weight.grad / self.h["loss_scale"]).contiguous()
        return loss.detach()
