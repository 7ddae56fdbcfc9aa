# ---- Training ------------------------------------------------------------------------------------

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speedy.recipe.augmentation import Loader, resize
from speedy.recipe.data import Data, Scale
from speedy.recipe.evaluation import evaluate
from speedy.recipe.network import forward, memory_format
from speedy.recipe.optimizers import LookaheadEMA, make_optimizers
from speedy.recipe.schedule import Phase, Schedule
from speedy.recipe.settings import Hyp


def losses_of(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Each image's loss: (B, classes) logits and soft labels -> (B,)."""
    return F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")


def loss_of(
    net: nn.Module, images: Tensor, targets: Tensor, smoothing: float, losses: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, the number of right answers, and each image's error (B,) from 0 to 1."""
    logits = forward(net, images)
    losses = losses or losses_of  # `train` may pass yours in its place
    loss = losses(logits, targets, smoothing).sum()
    belief = (logits.detach().softmax(1) * targets).sum(1)
    enough = 1 - smoothing + smoothing / targets.shape[1]  # all that the smoothed label asks for
    return loss, (logits.argmax(1) == targets.argmax(1)).sum(), 1 - (belief / enough).clamp(max=1)


class RecipeLoop:
    """One run: `start` it, go through `epoch()` for each epoch of the schedule, then `test` it."""

    def __init__(self, net: nn.Module, data: Data, h: Hyp, dtype: torch.dtype) -> None:
        self.data, self.dtype, self.device = data, dtype, data.train_images.device
        self.schedule = Schedule(h, data.train_images.shape)
        self.h = h | {"batch_size": self.schedule.batch}
        self.net: Any = net.to(self.device).to(memory_format=memory_format(h)).train()
        self.loss_of = loss_of  # Part 2 may compile it
        self._make_optimizers(fused=False)
        self.ema = LookaheadEMA(net)
        self.step = 0

    def _make_optimizers(self, fused: bool) -> None:
        self.optimizers = self._new_optimizers(fused)
        self.muons = [o for o in self.optimizers if hasattr(o, "rescaled_at")]
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group in self.groups:
            group["peak"] = float(group["lr"])

    def start(self, seed: int) -> None:
        """The first look at the training images: their statistics and the whitening."""
        torch.manual_seed(seed)  # for a model with dropout; the data has its own generator
        rng = torch.Generator(self.device).manual_seed(int(seed))
        self.scale = Scale.of(self.data.train_images)
        self.loader = Loader(self.data, self.h, self.scale, rng)
        if self.h["whiten"]:
            self._whiten()

    def epoch(self) -> Iterator[None]:
        """THE LOOP: batch, step, average. It yields after each step, and never waits for a GPU."""
        h, schedule, loader = self.h, self.schedule, self.loader
        epoch = self.step // schedule.per_epoch
        steps = min(schedule.per_epoch * (epoch + 1), schedule.steps) - self.step
        batch = schedule.phase(self.step).batch
        hard = bool(h["hard_examples"]) and batch < schedule.batch
        drawn = loader.draw(schedule.per_epoch * batch, hard)[: steps * batch]
        self.totals = torch.zeros(2, device=self.device)  # the epoch's mean loss and accuracy

        for ids, images, targets in self._batches(drawn, batch, schedule.cutmix(epoch)):
            phase = schedule.phase(self.step)
            self.enter(phase)
            self.set_rates()
            if h["muon_rescale"]:
                for muon in self.muons:
                    muon.rescale(self.step)

            images = self._resize(images, phase.size).to(self.dtype, memory_format=memory_format(h))
            totals, error = self.learn(images, targets)
            self.totals.add_(totals, alpha=1 / (steps * batch))
            loader.error[ids] = error

            self.step += 1
            if (decay := schedule.ema_decay(self.step)) is not None:
                self.ema.blend(decay)
            yield
        if self.step == schedule.steps:
            self.net.eval()

    def learn(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """THE STEP: loss, backward, update. Gives (loss, right answers) and each image's error."""
        if self.h["pnorm"]:
            self._normalise_rows()
        self.net.zero_grad()
        loss, right, error = self.loss_of(self.net, images, targets, self.h["label_smoothing"])
        self._scaled(loss, len(images)).backward()
        self._update()
        return torch.stack([loss.detach(), right.float()]), error.detach()

    def _scaled(self, loss: Tensor, batch: int) -> Tensor:
        """A sum, not a mean: gradients of this size fit fp16 with no loss scaler."""
        return loss * ((self.h["loss_scale"] or self.h["batch_size"]) / batch)

    def enter(self, phase: Phase) -> None:
        if not self.net.training:  # it was evaluated since the last step
            self.net.train()
        self._let_bias_learn(phase.bias_learns)

    def set_rates(self) -> None:
        for group in self._scheduled_groups():
            share = self.schedule.rate(self.step)
            if group.get("settles"):  # [fast] the stem's bias does so at once, and then rests
                share = max(0, 1 - self.step / max(1, self.h["stem_bias_steps"]))
            group["lr"] = group["peak"] * share

    def test(self, **overrides: Any) -> tuple[Tensor, Tensor]:
        return evaluate(self.net, self.data.test_images, self.scale, self.h | overrides, self.dtype)

    # The seams. Later classes override these, for more speed or for pieces of your own.

    def _new_optimizers(self, fused: bool) -> list[Any]:
        return make_optimizers(self.net, self.h, self.dtype, fused)

    def _scheduled_groups(self) -> list[dict[str, Any]]:
        return self.groups

    def _update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _batches(self, ids: Tensor, batch: int, cutmix: int) -> Iterator[tuple[Tensor, ...]]:
        return self.loader.batches(ids, batch, cutmix)

    def _resize(self, images: Tensor, size: tuple[int, ...]) -> Tensor:
        return resize(images, size)

    def _whiten(self) -> None:
        self.net.stem.fit_whitening(self.data.train_images, self.scale, self.h)

    def _let_bias_learn(self, learns: bool) -> None:
        self.net.stem.bias_learns = learns

    def _normalise_rows(self) -> None:
        self.net.normalise_rows()
