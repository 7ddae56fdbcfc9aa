"""The record of a run that a script's own `speedrun` made, as in a notebook."""

import contextlib
import sys
from typing import Any

import torch

from speedy_cifar.data.formats.cifar import from_script
from speedy_cifar.data.selection import identify
from speedy_cifar.data.sets import USUAL
from speedy_cifar.hyperparameters import ARGUMENTS
from speedy_cifar.messages import BadInput, quietly
from speedy_cifar.presets import KEYS
from speedy_cifar.runs.records import FORMAT, weights_hash
from speedy_cifar.scripts import Script


def _script_of(run: Any) -> Script:
    """The names among which its net's layers were defined, or else its `Result`."""
    places = [getattr(layer.forward, "__globals__", {}) for layer in run.net.modules()]
    places.append(vars(sys.modules[type(run).__module__]))
    for names in places:
        if "speedrun" in names and "RECIPE" in names:
            return Script(names, None)
    raise BadInput("the script of this run cannot be found; train with speedy_cifar.train")


def record_of(run: Any) -> dict[str, Any]:
    """It also gives the net the hashes of its training images, if those were bytes."""
    if run.data.scale is None:
        way_out = "give your Data its `scale`, the mean and std of its bytes"
        raise BadInput(f"a checkpoint must know how to scale new images; {way_out}")
    script, images = _script_of(run), run.data.train_images
    record: dict[str, Any] = dict(format=FORMAT, source_hash=script.source_hash, own={})
    record |= dict(recipe=script.RECIPE, accuracy=run.accuracy, history=run.history)
    record["hyp"] = KEYS | {key: value for key, value in run.h.items() if key not in ARGUMENTS}
    record["precision"] = script.precision(images.device, run.h)
    record["weights_hash"] = weights_hash(run.net)
    record["image_shape"] = list(images.shape[1:])
    record["classes"] = [str(label) for label in range(run.data.classes)]
    scale = (torch.as_tensor(part).flatten().expand(images.shape[1]) for part in run.data.scale)
    record["scale"] = [part.tolist() for part in scale]
    with contextlib.suppress(BadInput), quietly():
        known = identify(from_script(run.data, USUAL), KEYS)
        run.net.trained_on = known.hashes
        record |= known.facts if known.data.is_cifar else {}  # CIFAR-10's classes have names
    return record
