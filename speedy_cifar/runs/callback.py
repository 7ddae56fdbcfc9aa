"""What a callback is given after each step."""

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from speedy_cifar.runs.custom import Pieces


class Batch(NamedTuple):
    ids: Tensor  # (B,) rows of the training set as the caller gave it
    logits: Tensor  # (B, classes) of the augmented images, before the update
    losses: Tensor  # (B,)


class Run:
    def __init__(self, pieces: Pieces, steps: Any, data: Any, rows: Tensor) -> None:
        """`steps` is the script's loop, and `rows` has the caller's id of each row of `data`."""
        self._pieces, self._steps, self._rows = pieces, steps, rows
        self.script, self.h, self.data = pieces.script, pieces.h, data
        self.net, self.optimizers = pieces.net, pieces.optimizers
        self.per_epoch, self.steps = self.script.schedule(data, self.h)
        self.schedule = SimpleNamespace(steps=self.steps, per_epoch=self.per_epoch)
        self.step, self.stopped = 0, False
        self.loss: Tensor

    @property
    def batch(self) -> Batch:
        pieces = self._pieces
        return Batch(self._rows[pieces.batch.ids], pieces.logits.detach(), pieces.losses.detach())

    @property
    def ema(self) -> SimpleNamespace:
        """Its `average` is the loop's own `ema`, which is empty until the first blend."""
        variables = (
            inspect.getgeneratorlocals(self._steps) if inspect.isgenerator(self._steps) else {}
        )
        return SimpleNamespace(average=variables.get("ema", {}))

    def stop(self) -> None:
        """End the run after this step. `train` still scores the net, and returns it."""
        self.stopped = True

    def test(self) -> tuple[Tensor, ...]:
        """The test images' logits, with TTA and without. Each layer stays in its mode."""
        modes = [(layer, layer.training) for layer in self.net.modules()]
        ways = self.h, self.h | {"tta": 1}
        logits = tuple(self.script.predict(self.net, self.data.test_images, h) for h in ways)
        for layer, training in modes:
            layer.training = training
        return logits
