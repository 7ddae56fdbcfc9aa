"""The defaults that depend on the data. The recipes' own numbers are CIFAR's."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.data.arrays import rescaled
from speedy_cifar.data.demo import DEMO, DEMO_HYP
from speedy_cifar.data.selection import Images, identify
from speedy_cifar.data.sets import Data
from speedy_cifar.recipes.numbers import RECIPES
from speedy_cifar.recipes.settings import defaults, settings, used_settings
from speedy_cifar.scripts import Hyp

_FEWEST_STEPS = 24  # an epoch; the recipes take 32 to 48 on CIFAR
_SMALLEST_BATCH = 32  # below this the recipes' learning rates are too high
_SAMPLE = 2000  # images that the test of the mirror looks at


def mirror_keeps_the_class(images: Tensor, labels: Tensor) -> bool:
    """Label each image by its nearest neighbour, and again after mirroring it."""
    sample = torch.linspace(0, len(labels) - 1, min(_SAMPLE, len(labels))).long()
    size = tuple(min(side, 32) for side in images.shape[2:])
    small = torch.cat([rescaled(images[ids], size) for ids in sample.split(64)])
    labels = labels[sample]

    def unit_rows(x: Tensor) -> Tensor:
        rows = x.flatten(1).float()  # brightness and contrast say little of the class
        return F.normalize(rows - rows.mean(1, keepdim=True))

    rows = unit_rows(small)
    plain, mirrored = rows @ rows.T, unit_rows(small.flip(3)) @ rows.T  # (N, N) correlations
    itself = (plain > 0.9999) | torch.eye(len(rows), dtype=torch.bool)  # or a copy of itself
    right = labels[plain.masked_fill(itself, -2).argmax(1)] == labels
    right_mirrored = labels[mirrored.masked_fill(itself, -2).argmax(1)] == labels
    # Both are tests at two standard errors. The second is McNemar's.
    by_chance = float(labels.bincount().square().sum()) / len(labels)
    shows_the_class = int(right_mirrored.sum()) > by_chance + 2 * math.sqrt(by_chance)
    lost = int(right.sum()) - int(right_mirrored.sum())
    return shows_the_class and lost <= 2 * math.sqrt(int((right != right_mirrored).sum()))


def _suited_to(data: Data, h: Hyp, fixed: Collection[str]) -> Hyp:
    """The changes to `h` that these training images call for, in keys that are not `fixed`."""
    if data.name == DEMO:
        changes = DEMO_HYP
    elif data.in_order or data.name == "CIFAR-100":
        changes = {}
    else:
        batch = h["batch_size"]
        while batch > _SMALLEST_BATCH and len(data.train_labels) // batch < _FEWEST_STEPS:
            batch = max(batch // 2, _SMALLEST_BATCH)
        changes = {"batch_size": batch}
        if h["mirror"] and "mirror" not in fixed:
            changes["mirror"] = mirror_keeps_the_class(data.train_images, data.train_labels)
    return {key: value for key, value in changes.items() if key not in fixed and value != h[key]}


class Plan(NamedTuple):
    h: Hyp
    images: Images
    setters: dict[str, Hyp]  # who set each of the settings that differ from the script's


def plan(
    data: Data,
    recipe: str,
    overrides: Hyp,
    script: Any = None,
    inherited: Hyp | None = None,
    **selection: Any,
) -> Plan:
    """A run's settings and images. Each setter gives way to the next. `identify` gets the rest."""
    layers = {"the recipe": RECIPES[recipe], "the checkpoint": inherited or {}}
    h = settings(recipe, script, **(inherited or {}) | overrides)
    images, hyp, stock = identify(data, h, **selection), defaults(script), defaults()
    edited = [key for key in stock if hyp.get(key) != stock[key] and hyp.get(key) == h.get(key)]
    own = used_settings(overrides)
    fixed = [*own, *edited, *(["width", "epochs"] if inherited else [])]  # the demo would set those
    layers |= {"the data": _suited_to(images.data, h, fixed), "you": own}
    h |= layers["the data"]
    last = {key: who for who, keys in layers.items() for key in keys if h[key] != hyp[key]}
    return Plan(h, images, {who: {k: h[k] for k in h if last.get(k) == who} for who in layers})
