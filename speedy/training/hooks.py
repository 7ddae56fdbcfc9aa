# ---- A run with a callback, or with pieces of one's own. Any other run pays nothing for them -----

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from speedy.data.errors import BadInput
from speedy.recipe.data import Scale
from speedy.recipe.loop import loss_of, losses_of
from speedy.recipe.schedule import Schedule
from speedy.recipe.settings import Hyp
from speedy.speed.run import Run


class _Batch(NamedTuple):
    ids: Tensor  # (B,) rows of the training set as the caller gave it
    logits: Tensor  # (B, classes) of the augmented images, before the update
    losses: Tensor  # (B,)


def _watched_loss(losses: Any, *batch: Any) -> tuple[Any, list[Tensor]]:
    """What `loss_of` returns, and the logits and losses that it had on the way."""
    seen = []

    def watch(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        each = losses(logits, targets, smoothing)
        seen.extend([logits.detach(), each.detach()])
        return each

    return loss_of(*batch, losses=watch), seen  # type: ignore[misc]


def _schedule_with(rate: Callable[[float], float], h: Hyp, shape: Sequence[int]) -> Schedule:
    class OwnRate(Schedule):  # made here, so that it extends a notebook's latest `Schedule`
        def rate(self, step: int) -> float:
            return float(rate(step / self.steps))

    return OwnRate(h, shape)


class _HookedRun(Run):
    """`own` has the caller's pieces, by their names in `train`."""

    def __init__(
        self, *usual: Any, own: dict[str, Any], callback: Any, rows: Tensor, scale: Any
    ) -> None:
        self.own, self.stopped = own, False
        self._callback, self._stored_scale = callback, scale
        self._seen: list[Tensor] = []  # changed in place, since the warm-up's copies share it
        self._need_closure: set[type] = set()
        self._on_trial = False  # inside a closure, where a step must update nothing
        self._schedulers: list[Any] = []
        super().__init__(*usual)
        self._rows = rows.to(self.device)
        if "rate" in own:
            shape = self.data.train_images.shape
            self.schedule = _schedule_with(own["rate"], self.schedule.h, shape)
        if any("initial_lr" in group for group in self.groups):  # a scheduler leaves that mark
            if "rate" in own or not (callback or self._schedulers):
                way_out = "return it beside its optimizer, or else give only rate="
                raise BadInput(f"make_optimizer's scheduler would have no effect; {way_out}")
            own["rate"] = own["make_optimizer"]

    # What a callback can use.

    @property
    def batch(self) -> _Batch:
        """The step just taken, on the device. Later steps do not overwrite it."""
        if not self._last:
            raise BadInput("run.batch needs the stock loss_of; give yours to train as loss=")
        return _Batch(self._rows[self._ids], *self._last)

    @property
    def loss(self) -> Tensor:
        return self._totals[0] / len(self._ids)

    def stop(self) -> None:
        """End the run after this step. `train` still scores the net, and returns it."""
        self.stopped = self.step < self.schedule.steps

    def after_step(self) -> None:
        before = [(group, group["lr"]) for group in self.groups]
        if self._callback:
            self._callback(self)
        for group, rate in before:
            if group["lr"] is not rate and "initial_lr" not in group:
                group["initial_lr"] = group["peak"]  # it is the callback's from here on
        if any("initial_lr" in group for group in self.groups) and "rate" not in self.own:
            self.own["callback"] = self._callback
        if self.step < self.schedule.steps:
            for scheduler in self._schedulers:
                scheduler.step()

    # Where the pieces go in.

    def _new_optimizers(self, fused: bool) -> list[Any]:
        made = super()._new_optimizers(fused)
        self._schedulers = [part for part in made if not hasattr(part, "param_groups")]
        if any(isinstance(part, ReduceLROnPlateau) for part in self._schedulers):
            way_out = "keep it out of the list, and step it yourself in a callback"
            raise BadInput(f"ReduceLROnPlateau needs a score at each step; {way_out}")
        return [part for part in made if hasattr(part, "param_groups")]

    def _scheduled_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.groups if "initial_lr" not in group]

    def start(self, seed: int) -> None:
        super().start(seed)
        if self._stored_scale:  # a trained net expects the scaling that it was trained with
            self.scale = Scale(*torch.tensor(self._stored_scale, device=self.device))
            self.loader.scale = self.scale

    def _batches(self, ids: Tensor, batch: int, cutmix: int) -> Iterator[tuple[Tensor, ...]]:
        for self._ids, *given in super()._batches(ids, batch, cutmix):
            changed = self.own["augment"](*given) if "augment" in self.own else given
            parts = changed if isinstance(changed, tuple | list) else [changed]
            if [np.shape(part) for part in parts] != [part.shape for part in given]:
                raise BadInput("augment must return (images, targets), in the shapes that it got")
            yield self._ids, *changed

    def _own_losses(self, logits: Tensor, targets: Tensor, _smoothing: float) -> Tensor:
        losses = self.own["loss"](logits, targets)
        if losses.shape != logits.shape[:1]:
            raise BadInput('loss must return one number for each image; use reduction="none"')
        return losses

    def _loss_function(self, wrap: Any) -> Any:
        if "losses" not in inspect.signature(loss_of).parameters:  # a notebook may redefine it
            if "loss" in self.own:
                raise BadInput("loss= needs the stock loss_of; use one or the other")
            return super()._loss_function(wrap)
        watched = wrap(_watched_loss)
        losses = self._own_losses if "loss" in self.own else losses_of

        def keeping_what_it_saw(*batch: Any) -> Any:
            outcome, self._seen[:] = watched(losses, *batch)
            return outcome

        return keeping_what_it_saw

    def _needs_python(self) -> bool:
        return "loss" in self.own or super()._needs_python()

    def learn(self, images: Tensor, targets: Tensor) -> Any:
        self._totals, error, *self._last = super().learn(images, targets)
        return self._totals, error

    def _tuned_step(self, images: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """The logits and losses are among its outputs, so a graph's replay gives them too."""
        self._seen.clear()
        self._inputs = images, targets  # for a closure
        return *super()._tuned_step(images, targets), *self._seen

    def _update(self) -> None:
        if not self.make_optimizer:
            super()._update()
        elif not self._on_trial:
            for optimizer in self.optimizers:
                self._take_step(optimizer)

    def _take_step(self, optimizer: Any) -> None:
        """Only an optimizer that fails without a closure gets one: any other would run it too."""
        if type(optimizer) not in self._need_closure:
            try:
                return optimizer.step()
            except (TypeError, AssertionError, RuntimeError, ValueError):
                if self.step or "closure" not in inspect.signature(optimizer.step).parameters:
                    raise
                self._need_closure.add(type(optimizer))  # the warm-up's first step finds out
        optimizer.step(self._closure)

    @torch.enable_grad()
    def _closure(self) -> Tensor:
        """The loss and gradients at weights that are on trial, so BatchNorm's statistics stay."""
        kept = [(buffer, buffer.clone()) for buffer in self.net.buffers()]
        seen, self._on_trial = list(self._seen), True
        try:
            (loss, _), _ = super(Run, self).learn(*self._inputs)  # the swaps are in place already
        finally:
            self._seen[:], self._on_trial = seen, False
        for buffer, value in kept:
            buffer.copy_(value)
        for weight in self.net.parameters():
            if weight.grad is not None:
                weight.grad = weight.grad.contiguous()  # L-BFGS takes a flat view
        return self._scaled(loss, len(self._inputs[0]))
