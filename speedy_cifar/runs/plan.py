"""A run's settings and images, with the defaults that depend on the data."""

from collections.abc import Collection
from typing import Any, NamedTuple

from speedy_cifar.data.demo import DEMO, DEMO_HYP
from speedy_cifar.data.selection import Images, identify
from speedy_cifar.hyperparameters import (
    check_values,
    defaults,
    full_settings,
    package_settings,
    used_settings,
)
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.scripts import Script, script_for

_FEWEST_STEPS = 24  # an epoch; the recipes take 32 to 48 on CIFAR
_SMALLEST_BATCH = 32  # below this, BatchNorm's statistics are too noisy
MIRROR_ADVICE = (
    "Only CIFAR is mirrored by default. Pass --mirror if a flipped image keeps its class."
)


def _suited_to(images: Images, h: Hyp, fixed: Collection[str], script: Script) -> Hyp:
    """The changes to `h` that these images call for, in keys that are not `fixed`."""
    batch = h["batch_size"]
    while batch > _SMALLEST_BATCH and len(images.trained) // batch < _FEWEST_STEPS:
        batch = max(batch // 2, _SMALLEST_BATCH)
    # A mirror turns a left arrow into a right one, and no test of the pixels can be sure of that.
    changes = {"batch_size": batch} | ({} if images.data.is_cifar else {"mirror": False})
    if images.data.name == DEMO:
        changes = dict(DEMO_HYP)
    suited = script.with_changes(h, {key: changes[key] for key in changes if key not in fixed})
    return {key: value for key, value in suited.items() if key not in fixed and value != h[key]}


class Plan(NamedTuple):
    h: Hyp
    images: Images
    setters: dict[str, Hyp]  # who set each of the settings that differ from the script's


def plan(
    data: Any, recipe: str, script: Script, overrides: Hyp, inherited: Any = None, **selection: Any
) -> Plan:
    """Each setter gives way to the next. `identify` gets the `selection`."""
    layers = {"the recipe": RECIPES[recipe].changes, "the checkpoint": inherited or {}}
    h = full_settings(recipe, script, overrides, inherited)
    data = data.loaded_by.under(h) if data.loaded_by else data
    check_values(h, script, min(data.train_images.shape[2:]))
    images = identify(data, package_settings(h, script), **selection)
    hyp, stock = defaults(script), defaults(script_for(recipe)[1])
    edited = [key for key in stock if hyp.get(key) != stock[key] and hyp.get(key) == h.get(key)]
    own = used_settings(overrides)
    fixed = [*own, *edited, *(["width", "epochs"] if inherited else [])]  # the demo would set those
    before = hyp | layers["the recipe"] | layers["the checkpoint"]
    layers["your batch size"] = {k: h[k] for k in h if k not in own and h[k] != before[k]}
    layers |= {"the data": _suited_to(images, h, fixed, script), "you": own}
    h |= layers["the data"]
    last = {key: who for who, keys in layers.items() for key in keys if h[key] != hyp[key]}
    return Plan(h, images, {who: {k: h[k] for k in h if last.get(k) == who} for who in layers})
