"""Putting the caller's own model, optimizer, loss, augmentation and rates into a script's run."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from speedy_cifar.messages import BadInput
from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script
from speedy_cifar.speed.calls import buffers_kept
from speedy_cifar.speed.stand_in import StandIn


def names_of(own: dict[str, Any]) -> dict[str, str]:
    """For the record. No name can prove two pieces alike, so such runs are never pooled."""
    for name, piece in own.items():
        if not callable(piece):
            example = f", such as lambda done: {piece}" if name == "rate" else ""
            raise BadInput(f"{name} must be a function{example}, not a {type(piece).__name__}")
    return {key: getattr(f, "__name__", type(f).__name__) for key, f in own.items()}


def checked_logits(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        problem = f"your model returns a {type(output).__name__}"
        raise BadInput(f"{problem}; wrap it, so that it returns one tensor of logits")
    return output


def whitening_layers(net: nn.Module) -> list[nn.Conv2d]:
    """Those of the scripts' nets. They go by name, since every copy has a class of its own."""
    named = (layer for name, layer in net.named_modules() if name.split(".")[-1] == "whiten")
    return [layer for layer in named if isinstance(layer, nn.Conv2d)]


def is_fitted(layer: nn.Conv2d) -> bool:
    """Until then, its first filters are the identity."""
    filters = layer.weight.flatten(1)[: layer.weight[0].numel()].cpu()
    return not filters.equal(torch.eye(*filters.shape, dtype=filters.dtype))


def fit_whitening(net: nn.Module, script: Script, images: Tensor, h: Hyp) -> None:
    """For a script's net inside the caller's. Only once, as trained weights depend on it."""
    for layer in whitening_layers(net) if h["whiten"] else ():
        if not is_fitted(layer) and layer.weight.shape[1:] == (images.shape[1], 2, 2):
            filters = layer.weight.flatten(1) @ script.whitening(images, h).flatten(1).to(images)
            layer.weight.data.copy_(filters.view(layer.weight.shape))


class Loader:
    """The script's loader, with each batch passed through `change`, which may also drop some."""

    def __init__(self, loader: Iterable[Any], change: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._change = loader, change

    def __iter__(self) -> Iterator[Any]:
        return self._change(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Pieces:
    """The arguments of the script's `train_steps`, with the caller's in place of its own.

    A group's learning rate is the caller's once it has `initial_lr`, which a scheduler leaves.
    """

    def __init__(
        self, script: Script, h: Hyp, own: dict[str, Any], net: nn.Module, *theirs: Any
    ) -> None:
        self.script, self.h, self.own, self.net = script, h, own, net
        self.optimizers, self._criterion, self._loader = theirs
        self.schedulers: list[Any] = []
        self.rates_by: str | None = None  # the piece that has taken the rates over
        self.batch: Any = None  # the last
        self.progress = 0.0
        self._needs_closure: dict[Any, bool] = {}  # the first step finds out
        if "make_optimizer" in own:
            self._make_optimizers()

    def _make_optimizers(self) -> None:
        made = self.own["make_optimizer"](self.net)
        made = [made] if hasattr(made, "step") else list(made)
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

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def steps(self, forward: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """The script's loop, in which `forward` computes the net."""
        self._forward, self._stand_in = forward, StandIn(self.net, self._logits)
        if self.own.keys() & {"make_optimizer", "rate", "callback"}:
            for optimizer in self.optimizers:  # as a scheduler does, this wraps the object's `step`
                wrapper = functools.partial(self._step, optimizer, optimizer.step)
                optimizer.step = functools.update_wrapper(wrapper, optimizer.step)
        self.note_rates(progress=0)
        loader = Loader(self._loader, self._batches)
        return self.script.train_steps(
            self._stand_in, self.optimizers, self._losses, loader, self.h
        )

    def note_rates(self, progress: float) -> None:
        """Before each step, since the script will then set every rate by its own schedule."""
        self.progress = progress
        self._rates = {id(group): group["lr"] for group in self.groups()}

    def _batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        for batch in loader:
            if "augment" in self.own:
                given = batch.images, batch.targets
                changed = self.own["augment"](*given)
                parts = changed if isinstance(changed, tuple | list) else [changed]
                if [np.shape(part) for part in parts] != [part.shape for part in given]:
                    raise BadInput(
                        "augment must return (images, targets), in the shapes that it got"
                    )
                batch = batch._replace(images=parts[0], targets=parts[1])
            self.batch = batch
            yield batch

    def _logits(self, images: Tensor) -> Tensor:
        self._images, output = images, self._forward(images)
        return checked_logits(output) if "make_model" in self.own else output

    def _losses(self, logits: Tensor, *targets: Any, **options: Any) -> Tensor:
        losses = self.own.get("loss", self._criterion)(logits, *targets, **options)
        if "loss" in self.own and losses.shape != logits.shape[:1]:
            raise BadInput('loss must return one number for each image; use reduction="none"')
        self.logits, self.losses, self._targets = logits, losses, targets
        return losses

    def _step(self, optimizer: Any, step: Any, *arguments: Any, **options: Any) -> Any:
        """It gets a closure only if it fails without one: any other would run that too."""
        for group in optimizer.param_groups:
            if "initial_lr" in group:
                group["lr"] = self._rates[id(group)]
            elif "rate" in self.own:
                group["lr"] = group["peak_lr"] * float(self.own["rate"](self.progress))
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
        with buffers_kept(self.net):
            logits = self.script.logits_of(self._stand_in, self._images, self.h)
            loss = self.own.get("loss", self._criterion)(logits, *self._targets).mean()
            self.net.zero_grad()
            (loss * self.h["loss_scale"]).backward()
        for weight in self.net.parameters():
            if weight.grad is not None:  # L-BFGS takes a flat view
                weight.grad = (weight.grad / self.h["loss_scale"]).contiguous()
        return loss.detach()
