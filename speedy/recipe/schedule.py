# ---- The schedule --------------------------------------------------------------------------------

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from speedy.recipe.settings import Hyp

SMALLEST = 9  # pixels a side: the whitening takes one, and three pools halve the rest


class Phase(NamedTuple):
    """All that sets a step's shapes. A run has only a few, and each is warmed up once."""

    batch: int
    size: tuple[int, ...]
    bias_learns: bool  # the stem's; once it stops, the backward pass ends a layer sooner


class Schedule:
    """What happens when. It is arithmetic on the host, so no step has to ask the GPU anything."""

    def __init__(self, h: Hyp, shape: Sequence[int]) -> None:
        self.h, self.size = h, shape[2:]
        self.batch: int = min(h["batch_size"], shape[0])
        self.per_epoch = shape[0] // self.batch
        self.steps = max(1, round(h["epochs"] * self.per_epoch))
        self.epochs = math.ceil(self.steps / self.per_epoch)

    def rate(self, step: int) -> float:
        """One cycle, as a share of the peak rate: straight up, then straight down."""
        h, done = self.h, step / self.steps
        if done < h["warmup"]:
            return done / h["warmup"]
        fallen = min(1, (done - h["warmup"]) / max(h["decay_until"] - h["warmup"], 1e-9))
        return 1 - fallen * (1 - h["final_lr_ratio"])

    def cutmix(self, epoch: int) -> int:
        return self.h["cutmix"] if epoch >= self.h["epochs"] - self.h["cutmix_epochs"] else 0

    def ema_decay(self, done: int) -> float | None:
        """The average's share in the blend after `done` steps, or None if there is no blend."""
        h, start = self.h, self.h["epochs"] - self.h["ema_epochs"]
        start = math.floor(start) if h["ema_epochs"] >= 1 else start
        due = done % h["ema_every"] == 0 or done == self.steps
        if h["ema_epochs"] and due and done > round(start * self.per_epoch):
            return h["ema_decay"] * (done / self.steps) ** h["ema_warmup"]
        return None

    def phase(self, step: int) -> Phase:
        """[fast] Batches shrink, images grow in two stages, and the stem's bias stops learning."""
        h, batch, done = self.h, self.batch, (step + 0.5) / self.steps
        if step // self.per_epoch >= h["full_epochs"]:
            batch = min(batch, max(2, round(batch * h["sample_share"])))
        stage = 2 if done >= h["grow_until"] else int(2 * done / h["grow_until"])
        scale = h["start_scale"] + (1 - h["start_scale"]) * stage / 2
        size = tuple(max(SMALLEST, round(side * scale)) for side in self.size)
        return Phase(batch, size, not h["both_signs"] or step < h["stem_bias_steps"])
