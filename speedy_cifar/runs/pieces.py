"""The mixins that put the caller's own model, optimizer, loss and callback into a run."""

import copy
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from speedy_cifar.messages import BadInput
from speedy_cifar.recipes.start import is_whitened, stems_of
from speedy_cifar.scripts import Mixin
from speedy_cifar.speed.calls import buffers_kept


def names_of(pieces: dict[str, Any]) -> dict[str, str]:
    """For the record. No name can prove two pieces alike, so such runs are never pooled."""
    for name, piece in pieces.items():
        if not callable(piece):
            example = f", such as lambda done: {piece}" if name == "rate" else ""
            raise BadInput(f"{name} must be a function{example}, not a {type(piece).__name__}")
    return {key: getattr(f, "__name__", type(f).__name__) for key, f in pieces.items()}


class OwnNet(Mixin):
    """For a net that is trained already, or that may hold the script's or have none of it."""

    def make_net(self) -> nn.Module:
        own = self.own_pieces
        if "net" in own:  # this is the warm-up's run, which must leave the real net alone
            return copy.deepcopy(own["net"])
        shape = self.data.train_images.shape[1], len(self.data.classes)
        net = own["make_model"](*shape) if "make_model" in own else super().make_net()
        if any(hasattr(layer, "initialize_parameters") for layer in net.modules()):
            blank = torch.zeros_like(self.data.train_images[:2], dtype=torch.float32)
            net.to(self.device).eval()(blank)  # lazy layers take their shapes from a first pass
        own["net"] = net
        return net

    def start(self, seed: int) -> None:
        super().start(seed)
        if "scale" in self.own_pieces:  # a trained net expects the scaling that it learnt with
            scale = torch.tensor(self.own_pieces["scale"], device=self.device)
            self.mean, self.std = scale[:, :, None, None]
        images = self.data.train_images
        for stem in stems_of(self.net) if self.asked_for["whiten"] else ():
            # Only once, since trained weights depend on the filters; and only if it reads images.
            if not is_whitened(stem) and stem.filters.shape[1] == images.shape[1]:
                self.whiten(stem, images)

    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.net.modules() if self.asked_for["pnorm"] else ():
            if hasattr(layer, "normalise_rows"):
                layer.normalise_rows()
        return super().augment(ids)


class _Stepped:
    """An optimizer that gets a closure only if it fails without one: any other would run it too."""

    def __init__(self, optimizer: Any, closure: Callable[[], Tensor]) -> None:
        self.optimizer, self.closure = optimizer, closure
        self.needs_closure: bool | None = None  # the first step finds out

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self) -> None:
        if not self.needs_closure:
            try:
                self.optimizer.step()
                self.needs_closure = False
            except (TypeError, AssertionError, RuntimeError, ValueError):
                takes_one = "closure" in inspect.signature(self.optimizer.step).parameters
                if self.needs_closure is False or not takes_one:
                    raise
                self.needs_closure = True
        if self.needs_closure:
            self.optimizer.step(self.closure)


def _groups(run: Any) -> list[dict[str, Any]]:
    return [group for optimizer in run.optimizers for group in optimizer.param_groups]


class OwnPieces(Mixin):
    """A group's learning rate is the caller's once it has `initial_lr`, as a scheduler leaves."""

    own_schedulers: list[Any] = []
    kept_in_eval: list[nn.Module] = []  # layers that a callback has put in that mode

    def make_optimizers(self) -> list[Any]:
        own = self.own_pieces
        if "make_optimizer" not in own:
            return super().make_optimizers()
        made = own["make_optimizer"](self.net)
        made = [made] if hasattr(made, "step") else list(made)
        optimizers = [part for part in made if hasattr(part, "param_groups")]
        self.own_schedulers = [part for part in made if part not in optimizers]
        if any(isinstance(part, ReduceLROnPlateau) for part in self.own_schedulers):
            way_out = "keep it out of the list, and step it yourself in a callback"
            raise BadInput(f"ReduceLROnPlateau needs a score at each step; {way_out}")
        if any("initial_lr" in group for part in optimizers for group in part.param_groups):
            if "rate" in own or not ("callback" in own or self.own_schedulers):
                way_out = "return it beside its optimizer, or else give only rate="
                raise BadInput(f"make_optimizer's scheduler would have no effect; {way_out}")
            own["rates_by"] = "make_optimizer"
        return [_Stepped(optimizer, self.closure) for optimizer in optimizers]

    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        batch = given = super().augment(ids)
        if "augment" in self.own_pieces:
            batch = self.own_pieces["augment"](*given)
            parts = batch if isinstance(batch, tuple | list) else [batch]
            if [np.shape(part) for part in parts] != [part.shape for part in given]:
                raise BadInput("augment must return (images, targets), in the shapes that it got")
        for layer in self.kept_in_eval:
            layer.training = False
        return batch

    def forward(self, net: Any, images: Tensor) -> Tensor:
        self.last_images = images
        return super().forward(net, images)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        self.last_targets = targets
        losses = self.own_pieces.get("loss", super().losses)(logits, targets)
        if "loss" in self.own_pieces and losses.shape != logits.shape[:1]:
            raise BadInput('loss must return one number for each image; use reduction="none"')
        return losses

    @torch.enable_grad()
    def closure(self) -> Tensor:
        """The loss and gradients at weights that are on trial, so BatchNorm's statistics stay."""
        with buffers_kept(self.net):
            logits = self.forward(self.net, self.last_images)
            loss = self.losses(logits, self.last_targets).mean() * self.h["loss_scale"]
            self.net.zero_grad()
            loss.backward()
        for weight in self.net.parameters():
            if weight.grad is not None:
                weight.grad = weight.grad.contiguous()  # L-BFGS takes a flat view
        return loss.detach()

    def set_learning_rates(self, progress: float) -> None:
        before = [group["lr"] for group in _groups(self)]
        super().set_learning_rates(progress)
        for group, lr in zip(_groups(self), before, strict=True):
            if "initial_lr" in group:
                group["lr"] = lr
            elif "rate" in self.own_pieces and not group.get("settles"):
                group["lr"] = group["peak_lr"] * float(self.own_pieces["rate"](progress))

    def epoch(self) -> Iterator[Any]:
        for step in super().epoch():
            before = [(group, group["lr"]) for group in _groups(self)]
            yield step  # the callback runs here
            for group, lr in before:
                if group["lr"] is not lr:
                    group.setdefault("initial_lr", group["peak_lr"])
                    self.own_pieces.setdefault("rates_by", "callback")
            if "callback" in self.own_pieces and self.net.training:
                self.kept_in_eval = [layer for layer in self.net.modules() if not layer.training]
            for scheduler in self.own_schedulers if self.step < self.steps else ():
                scheduler.step()


class Batch(NamedTuple):
    ids: Tensor  # (B,) rows of the training set as the caller gave it
    logits: Tensor  # (B, classes) of the augmented images, before the update
    losses: Tensor  # (B,)


class Watched:
    """What a callback gets: the run itself, with the step that it has just taken."""

    batch: Batch

    def __init__(self, run: Any) -> None:
        self._run, self.stopped = run, False
        self.optimizers = [getattr(made, "optimizer", made) for made in run.optimizers]
        self.schedule = SimpleNamespace(steps=run.steps, per_epoch=run.per_epoch)
        self.ema = SimpleNamespace(average=run.average)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    @property
    def loss(self) -> Tensor:
        return self.batch.losses.mean()

    def stop(self) -> None:
        """End the run after this step. `train` still scores the net, and returns it."""
        self.stopped = True

    def test(self) -> tuple[Tensor, Tensor]:
        """The test images' logits, with TTA and without. Each layer stays in its mode."""
        modes = [(layer, layer.training) for layer in self.net.modules()]
        logits = tuple(self.predict(self.data.test_images, tta) for tta in (self.h["tta"], 1))
        for layer, training in modes:
            layer.training = training
        return logits
