"""The shapes of each step. It is arithmetic on the host, so no step has to ask the GPU anything."""

from typing import Any, NamedTuple

from speedy_cifar.data.sets import SMALLEST
from speedy_cifar.recipes.numbers import KEYS


class Phase(NamedTuple):
    """A run has only a few of these, and the warm-up meets each."""

    batch: int
    size: tuple[int, ...]
    bias_learns: bool  # the stem's; once it stops, the backward pass ends a layer sooner


def phase_of(run: Any, step: int) -> Phase:
    """Batches shrink, images grow in two stages, and the stem's bias stops learning."""
    h, batch, progress = KEYS | run.h, run.batch_size, (step + 0.5) / run.steps
    if step // run.per_epoch >= h["full_epochs"]:
        batch = min(batch, max(2, round(batch * h["sample_share"])))
    stage = 2 if progress >= h["grow_until"] else int(2 * progress / h["grow_until"])
    scale = h["start_scale"] + (1 - h["start_scale"]) * stage / 2
    size = tuple(max(SMALLEST, round(side * scale)) for side in run.data.train_images.shape[2:])
    return Phase(batch, size, h["both_signs"] and step < h["stem_bias_steps"])


def phases_of(run: Any) -> list[list[int]]:
    """The steps of each phase."""
    steps: dict[Phase, list[int]] = {}
    for step in range(run.steps):
        steps.setdefault(phase_of(run, step), []).append(step)
    return list(steps.values())
