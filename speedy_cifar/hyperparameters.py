"""A run's settings: the script's `hyp`, the package's keys, and the checks of both."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from speedy_cifar.data.sets import MAX_SIDE
from speedy_cifar.messages import BadInput
from speedy_cifar.presets import KEYS, RECIPES, SCRIPTS, Hyp
from speedy_cifar.scripts import Script, script_for

# These keys of `hyp` are arguments of `train`, and are recorded apart from the settings.
ARGUMENTS = "precision", "eval_every"

REPLACED_BY = {  # the settings that a piece of one's own leaves unused; a record has None for them
    "make_optimizer": """lr bias_lr momentum weight_decay
        muon muon_lr muon_momentum muon_weight_decay
        muon_rescale muon_rescale_gap muon_rescale_growth""".split(),
    "callback": "lr bias_lr muon_lr warmup decay_until final_lr_ratio".split(),
    "rate": "warmup decay_until final_lr_ratio".split(),
    "loss": ["label_smoothing"],
}

_ONLY_WITH = {  # a key that turns a trick on, the value that turns it off, and that trick's keys
    ("muon", False): """muon_lr muon_momentum muon_weight_decay
        muon_rescale muon_rescale_gap muon_rescale_growth""",
    ("muon_rescale", False): "muon_rescale_gap muon_rescale_growth",
    ("cutmix", 0): "cutmix_from",
    ("sample_share", 1): "hard_examples full_epochs",
    ("start_scale", 1): "grow_until",
    ("both_signs", True): "widen_stem",
    ("whiten", False): "whiten_eps whiten_images",
    ("ema_from", 1): "ema_every ema_decay ema_warmup",
    ("mirror", False): "alternate_mirror",
    ("tta", 1): "tta_share",
}
_WHOLE = """batch_size full_epochs translate cutmix width whiten_images stem_bias_steps ema_every
    tta""".split()


def refuse_idle(keys: Iterable[str], runs: Sequence[Hyp]) -> None:
    """Each of these keys must have an effect in at least one run with these settings."""
    for (switch, off), its_keys in _ONLY_WITH.items():
        idle = [key for key in keys if key in its_keys.split()]
        if idle and all(h.get(switch) == off for h in runs):
            problem = f"{idle[0]} has no effect while {switch} is {off}"
            raise BadInput(f"{problem}; leave it out, or change {switch} or the recipe")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def learning_rates(h: Hyp) -> str:
    """Their flags, for advice after a run has failed."""
    *others, last = [flag(key) for key in h if key.endswith("lr")] or ["the learning rate"]
    return f"{', '.join(others)} and {last}" if others else last


def describe(changes: Hyp) -> str:
    words = (f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in changes.items())
    return " ".join(words) or "defaults"


def defaults(script: Script) -> Hyp:
    hyp = {key: value for key, value in script.hyp.items() if key not in ARGUMENTS}
    return hyp | {key: value for key, value in KEYS.items() if key not in hyp}


def package_settings(h: Hyp, script: Script) -> Hyp:
    """The values of our keys. If the script has a key of the same name, that one is its own."""
    return {key: usual if key in script.hyp else h.get(key, usual) for key, usual in KEYS.items()}


def _in_type_of(default: Any, key: str, value: Any) -> Any:
    """A 1 and a 1.0 mean the same, and so do a tuple and a list."""
    value = value.item() if isinstance(value, np.generic) else value
    kinds = {type(default), type(value)}
    if kinds == {tuple, list} or (kinds == {int, float} and value % 1 == 0):
        return type(default)(value)
    if len(kinds) == 1 or default is None or (kinds == {int, float} and key not in _WHOLE):
        return value
    raise BadInput(f"{flag(key)} must be of type {type(default).__name__}, not {value!r}")


def check_values(h: Hyp, script: Script, side: int = MAX_SIDE) -> None:
    """The script knows the limits of its own keys, for images of this `side`."""
    try:
        script.check_settings(script.hyp | {k: v for k, v in h.items() if k in script.hyp}, side)
    except ValueError as error:
        key, _, problem = str(error).partition(" ")
        raise BadInput(f"{flag(key) if key in h else key} {problem}") from error
    ours = package_settings(h, script)
    if not 0 <= ours["validation"] <= 1:
        raise BadInput(f"--validation must be from 0 to 1, not {ours['validation']}")
    if not 0 < ours["subset"] <= 1:
        raise BadInput(f"--subset must be above 0 and at most 1, not {ours['subset']}")


def used_settings(h: Hyp) -> Hyp:
    replaceable = {key for keys in REPLACED_BY.values() for key in keys}
    return {key: value for key, value in h.items() if value is not None or key not in replaceable}


def other_home(key: str) -> str | None:
    """For a key that a script lacks: where it belongs, if one of ours has it."""
    for recipe, file in SCRIPTS.items():
        if key in script_for(recipe)[1].hyp:
            return f"{key} is a setting of {file}, which --recipe {recipe} runs"
    return None


def full_settings(recipe: str, script: Script, overrides: Hyp, inherited: Any = None) -> Hyp:
    """`hyp`, then the recipe, a checkpoint's settings and the overrides, each value checked."""
    hyp, overrides = defaults(script), used_settings(overrides)
    base = hyp | RECIPES[recipe].changes | used_settings(inherited or {})
    h = base | overrides
    for key in h.keys() - hyp.keys():
        guess = difflib.get_close_matches(key, hyp, n=1, cutoff=0)[0]
        way_out = other_home(key) or f"did you mean {guess!r}?"
        raise BadInput(f"{script.file} has no setting {key!r}; {way_out}")
    h = {key: _in_type_of(hyp[key], key, value) for key, value in h.items()}
    check_values(h, script)
    if "batch_size" in overrides:  # the script suits the learning rates to it
        script.require_trainable()
        changes = {key: h[key] for key in overrides}
        h = script.with_changes(h | {"batch_size": base["batch_size"]}, changes)
    return h


def settings(recipe: str | None = None, script: Any = None, **overrides: Any) -> Hyp:
    """Every setting of a run. The recipe is by default `speedy`, or the given script's own."""
    return full_settings(*script_for(recipe, script), overrides)
