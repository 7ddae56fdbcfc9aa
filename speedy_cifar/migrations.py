"""What earlier releases stored, in today's terms. Nothing else in the package knows old formats.

Until format 2 of records and format 3 of checkpoints, one net served every recipe, and the learning
rates were for a loss that had been multiplied by `loss_scale`.
"""

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from speedy_cifar.presets import RECIPES, Hyp

Record = dict[str, Any]

# fast.py's head has weights this many times smaller, and a `logit_scale` this many times larger.
_HEAD = 32
_RATES = "lr", "bias_lr", "weight_decay"
_CONVERTED = *_RATES, "cutmix_epochs", "ema_epochs", "unit_head"
_GONE = "trim", "trim_on_gpu", "fold", "mask_pool"  # they changed only the speed


def _is_old(record: Record) -> bool:
    return "unit_head" in record["hyp"] and "ema_epochs" in record["hyp"]


def recipe_of(record: Record) -> str:
    """Flags could mix the two recipes. A net then belongs to the script that has its stem."""
    recipe = record["recipe"] if record.get("recipe") in RECIPES else "speedy"
    if not _is_old(record):
        return recipe
    script = "fast" if record["hyp"]["both_signs"] else "speedy"
    return recipe if RECIPES[recipe].script == script else script


def _has_smaller_head(old: Hyp) -> bool:
    """Without Muon the head shared `lr` with the convolutions, so it keeps its size."""
    return old["both_signs"] and old["unit_head"] and old["muon"] is not False


def _net(old: Hyp) -> Hyp:
    features = math.ceil(old["width"] * old["widen_third"])
    if old["both_signs"]:  # fast.py always divides by the features
        factor = _HEAD if _has_smaller_head(old) else 1 if old["unit_head"] else features
        return {"logit_scale": old["logit_scale"] * factor}
    new = {"logit_scale": old["logit_scale"] / (features if old["unit_head"] else 1)}
    if "widen_stem" not in old:  # such runs rounded half of the width down, and main.py rounds up
        channels = max(1, old["width"] // 2)
        new["widen_stem"] = (channels - 0.5) / old["width"] if old["width"] % 2 else 0.5
    return new


def _rates(old: Hyp, batch: int) -> Hyp:
    """A rate that is left out here takes the script's default."""
    new = {"loss_scale": old["loss_scale"] or float(batch)}
    lost_muon = old["muon"] and not old["both_signs"]  # main.py has none, and SGD needs other rates
    if lost_muon or any(old[key] is None for key in _RATES):
        return new
    new["lr"] = old["lr"] * new["loss_scale"] / (_HEAD**2 if _has_smaller_head(old) else 1)
    new["bias_lr"] = old["bias_lr"] * new["loss_scale"]
    new["weight_decay"] = old["weight_decay"] * batch / new["lr"]
    return new | {"muon_weight_decay": old["weight_decay"] * batch}


def settings_of(record: Record) -> Hyp:
    """A record's settings in today's units. Some may be keys that only the other script has."""
    old = {"tta_share": 1.0} | record["hyp"]  # until main.py had this key, all images got TTA
    if not _is_old(record):
        return old
    batch = min(old["batch_size"], record.get("train_examples", old["batch_size"]))
    new = {key: value for key, value in old.items() if key not in (*_CONVERTED, *_GONE)}
    for trick in ("cutmix", "ema"):
        new[f"{trick}_from"] = max(0.0, 1 - old[f"{trick}_epochs"] / old["epochs"])
    return new | _net(old) | _rates(old, batch)


def lost_tricks(record: Record) -> list[str]:
    """The keys that were on in a mix of recipes, and that its script does not have."""
    if not _is_old(record):
        return []
    old = record["hyp"]
    tricks = ["pnorm", "warmup"] if old["both_signs"] else ["muon", "hard_examples"]
    return [key for key in tricks if old[key]]


def weights_of(saved: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint's weights under today's names, wherever in a model the stock net stands."""
    weights = dict(saved["weights"])
    if saved["format"] >= 3 or not _is_old(saved["record"]):
        return weights
    for name in [name for name in weights if name.endswith("stem.filters")]:
        net, filters = name.removesuffix("stem.filters"), weights.pop(name)
        bias = f"{net}stem.bias" if saved["format"] == 1 else f"{net}stem.projection.bias"
        if bias in weights:  # each filter had a negated copy
            filters = filters.repeat(2, 1, 1, 1)
            filters[len(filters) // 2 :] *= -1
            weights[f"{net}whiten.bias"] = weights.pop(bias)
            if _has_smaller_head(saved["record"]["hyp"]):
                head = [key for key in weights if key.startswith(f"{net}head.")]
                weights |= {key: weights[key] / _HEAD for key in head}
        elif (projection := weights.pop(f"{net}stem.projection.weight", None)) is not None:
            weights[f"{net}project.weight"] = projection[:, :, None, None]
        weights[f"{net}whiten.weight"] = filters
    return weights


def with_folded_projection(
    weights: dict[str, Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    """For a net whose weights have the `wanted` names, wherever in a model the stock net stands.

    Until format 4 of checkpoints, `both_signs` had a 1x1 projection after the whitening. The two
    are one linear map. An edited copy of that time still has both layers, and keeps them.
    """
    weights = dict(weights)
    for name in [name for name in weights if name.endswith("project.weight")]:
        whiten = name.replace("project.weight", "whiten.weight")
        if name not in wanted and whiten in weights:
            projection, filters = weights.pop(name), weights[whiten]
            folded = projection.flatten(1).double() @ filters.flatten(1).double()
            weights[whiten] = folded.to(filters.dtype).unflatten(1, filters.shape[1:])
    return weights
