# ---- Checking settings. A key that you add to `hyp` has no limits until you list it here ---------

from __future__ import annotations

import difflib
from typing import Any

import numpy as np

from speedy.data.errors import BadInput
from speedy.recipe.settings import RECIPES, Hyp, hyp

CHOICES: dict[str, tuple[Any, ...]] = {"activation": ("gelu", "silu"), "tta": (1, 2, 6)}
ABOVE_ZERO = """epochs batch_size subset sample_share start_scale width widen_second widen_third
    whiten_eps logit_scale bn_momentum lr bias_lr ema_every tta_share""".split()
UP_TO_ONE = """validation subset sample_share contrast start_scale grow_until bn_momentum momentum
    label_smoothing warmup decay_until final_lr_ratio muon_momentum ema_decay
    tta_share""".split()
_WHOLE = """batch_size full_epochs translate cutmix width whiten_images stem_bias_steps ema_every
    tta""".split()
_NOT_NEGATIVE = """cutmix_epochs brightness loss_scale weight_decay muon_lr ema_epochs
    ema_warmup""".split()
_REPLACED_BY = {  # the settings that a piece of one's own leaves unused; a record has None for them
    "make_optimizer": "lr bias_lr momentum weight_decay muon muon_lr muon_momentum".split(),
    "callback": "lr bias_lr muon_lr warmup decay_until final_lr_ratio".split(),
    "rate": "warmup decay_until final_lr_ratio".split(),
    "loss": ["label_smoothing"],
}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _checked(key: str, value: Any) -> Any:
    """`value` in its setting's type. A 1 and a 1.0 mean the same, as a default too."""
    kind = type(hyp[key])
    number = key in ABOVE_ZERO + UP_TO_ONE + _WHOLE + _NOT_NEGATIVE and kind in (int, float)
    if number:  # one of ours, whose type does not hang on how its default is written
        kind = int if key in _WHOLE and hyp[key] % 1 == 0 else float
    value = value.item() if isinstance(value, np.generic) else value
    kinds = {kind, type(value)}
    if kinds == {tuple, list} or (kinds == {int, float} and value % 1 == 0):
        value = kind(value)
    own_fraction = not number and kinds == {int, float}
    if type(value) is not kind and hyp[key] is not None and not own_fraction:
        want = f"of type {kind.__name__}"
    elif key in CHOICES and value not in CHOICES[key]:
        want = f"one of {CHOICES[key]}"
    elif key in ABOVE_ZERO and not value > 0:
        want = "above 0"
    elif key in UP_TO_ONE and value > 1:
        want = "at most 1"
    elif number and not min(0, hyp[key]) <= value < 2**31:
        want = "finite and not negative"
    else:
        return value
    raise BadInput(f"{flag(key)} must be {want}, not {value!r}")


def _used(h: Hyp) -> Hyp:
    replaceable = {key for keys in _REPLACED_BY.values() for key in keys}
    return {key: value for key, value in h.items() if value is not None or key not in replaceable}


def settings(recipe: str = "speedy", **overrides: Any) -> Hyp:
    """`hyp`, then the recipe, then the overrides, each value checked."""
    if recipe not in RECIPES:
        raise BadInput(f"--recipe must be {' or '.join(map(repr, RECIPES))}, not {recipe!r}")
    h = hyp | RECIPES[recipe] | _used(overrides)
    for key in h.keys() - hyp.keys():
        guess = difflib.get_close_matches(key, hyp, n=1, cutoff=0)[0]
        raise BadInput(f"there is no setting {key!r}; did you mean {guess!r}?")
    return {key: _checked(key, value) for key, value in h.items()}
