"""What a callback is given after each step."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from speedy_cifar.presets import Hyp
from speedy_cifar.runs.components import Components


class Batch(NamedTuple):
    ids: Tensor  # (B,) rows of the training set as the caller gave it
    logits: Tensor  # (B, classes) of the augmented images, before the update
    losses: Tensor  # (B,)


class Run:
    def __init__(self, parts: Components, net: nn.Module, data: Any, h: Hyp, rows: Tensor) -> None:
        """`rows` has the caller's id of each row of `data`."""
        self._parts, self._rows = parts, rows
        self.script, self.net, self.data, self.h = parts.script, net, data, h
        self.per_epoch, self.steps = self.script.schedule(data, self.h)
        self.schedule = SimpleNamespace(steps=self.steps, per_epoch=self.per_epoch)
        self.step, self.stopped = 0, False
        self.loss: Tensor

    @property
    def optimizers(self) -> list[Any]:
        return self._parts.optimizers

    @property
    def batch(self) -> Batch:
        parts = self._parts
        return Batch(self._rows[parts.ids], parts.logits.detach(), parts.losses.detach())

    @property
    def ema(self) -> SimpleNamespace:
        """Its `average` is the loop's own `ema`, which is empty until the first blend."""
        return SimpleNamespace(average=self._parts.ema)

    def stop(self) -> None:
        """End the run after this step. `train` still scores the net, and returns it."""
        self.stopped = True

    def test(self) -> tuple[Tensor, ...]:
        """The test images' logits, with TTA and without. Each layer stays in its mode."""
        self._parts.set_mode("eval")  # until the next step
        ways = self.h, self.h | {"tta": 1}
        return tuple(self.script.predict(self.net, self.data.test_images, h) for h in ways)
