"""A run's settings, checked. A key that you add to `hyp` has no limits but its type."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from speedy_cifar.messages import BadInput
from speedy_cifar.recipes.numbers import KEYS, RECIPES
from speedy_cifar.recipes.start import stem_ratio
from speedy_cifar.scripts import Hyp, script_of

ABOVE_ZERO = """epochs batch_size subset sample_share start_scale width widen_stem widen_second
    widen_third whiten_eps logit_scale bn_momentum lr bias_lr ema_every tta_share""".split()
UP_TO_ONE = """validation subset sample_share contrast start_scale grow_until bn_momentum momentum
    label_smoothing warmup decay_until final_lr_ratio muon_momentum ema_decay
    tta_share""".split()
_WHOLE = """batch_size full_epochs translate cutmix width whiten_images stem_bias_steps ema_every
    tta""".split()
_NOT_NEGATIVE = """cutmix_epochs brightness loss_scale weight_decay muon_lr ema_epochs
    ema_warmup""".split()
REPLACED_BY = {  # the settings that a piece of one's own leaves unused; a record has None for them
    "make_optimizer": "lr bias_lr momentum weight_decay muon muon_lr muon_momentum".split(),
    "callback": "lr bias_lr muon_lr warmup decay_until final_lr_ratio".split(),
    "rate": "warmup decay_until final_lr_ratio".split(),
    "loss": ["label_smoothing"],
}

_ONLY_WITH = {  # a key that turns a trick on, the value that turns it off, and that trick's keys
    ("muon", False): "muon_lr muon_momentum muon_rescale",
    ("cutmix", 0): "cutmix_epochs",
    ("sample_share", 1): "hard_examples full_epochs",
    ("start_scale", 1): "grow_until",
    ("both_signs", False): "stem_bias_steps",
    ("both_signs", True): "widen_stem",
    ("whiten", False): "whiten_eps whiten_images",
    ("ema_epochs", 0): "ema_every ema_decay ema_warmup",
    ("mirror", False): "alternate_mirror",
    ("tta", 1): "tta_share",
}


def refuse_idle(keys: Iterable[str], runs: Sequence[Hyp]) -> None:
    """Each of these keys must have an effect in at least one run with these settings."""
    for (switch, off), its_keys in _ONLY_WITH.items():
        idle = [key for key in keys if key in its_keys.split()]
        if idle and all(h[switch] == off for h in runs):
            problem = f"{idle[0]} has no effect while {switch} is {off}"
            raise BadInput(f"{problem}; leave it out, or change {switch} or the recipe")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def defaults(script: Any = None) -> Hyp:
    hyp = script_of(script).hyp
    if shared := sorted(hyp.keys() & KEYS.keys()):
        raise BadInput(f"the workbench has a setting {shared[0]!r} too; rename the one in hyp")
    return hyp | KEYS


def choices_for(key: str, script: Any = None) -> tuple[Any, ...]:
    return {"activation": tuple(script_of(script).ACTIVATIONS), "tta": (1, 2, 6)}.get(key, ())


def checked_setting(key: str, value: Any, script: Any = None) -> Any:
    """`value` in its setting's type. A 1 and a 1.0 mean the same, as a default too."""
    hyp, choices = defaults(script), choices_for(key, script)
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
    elif choices and value not in choices:
        want = f"one of {choices}"
    elif key in ABOVE_ZERO and not value > 0:
        want = "above 0"
    elif key in UP_TO_ONE and value > 1:
        want = "at most 1"
    elif number and not min(0, hyp[key]) <= value < 2**31:
        want = "finite and not negative"
    else:
        return value
    raise BadInput(f"{flag(key)} must be {want}, not {value!r}")


def used_settings(h: Hyp) -> Hyp:
    replaceable = {key for keys in REPLACED_BY.values() for key in keys}
    return {key: value for key, value in h.items() if value is not None or key not in replaceable}


def settings(recipe: str = "speedy", script: Any = None, **overrides: Any) -> Hyp:
    """`hyp`, then the recipe, then the overrides, each value checked."""
    if recipe not in RECIPES:
        raise BadInput(f"--recipe must be {' or '.join(map(repr, RECIPES))}, not {recipe!r}")
    hyp = defaults(script := script_of(script))
    h = hyp | RECIPES[recipe] | used_settings(overrides)
    for key in h.keys() - hyp.keys():
        guess = difflib.get_close_matches(key, hyp, n=1, cutoff=0)[0]
        raise BadInput(f"there is no setting {key!r}; did you mean {guess!r}?")
    return {key: checked_setting(key, value, script) for key, value in h.items()}


def stored_settings(h: Hyp, script: Any = None) -> Hyp:
    """The settings of a stored run in full. A key that it lacks takes its default."""
    full = defaults(script) | used_settings(h)
    if "widen_stem" not in h and full["width"] % 2:  # such runs rounded half of the width down
        full["widen_stem"] = stem_ratio(max(1, full["width"] // 2), full["width"])
    return full
