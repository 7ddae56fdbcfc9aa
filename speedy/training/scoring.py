# ---- --load: scoring a checkpoint, or labelling files with it ------------------------------------

from __future__ import annotations

import argparse
from typing import Any

import torch
from torch import Tensor

from speedy.data.errors import BadInput, blame
from speedy.data.load import load_data
from speedy.data.pictures import read_picture
from speedy.data.progress import counted
from speedy.data.selection import _noted, _runs_on, _whole
from speedy.recipe.data import Data
from speedy.speed.basics import say
from speedy.training.checkpoints import load_checkpoint
from speedy.training.prediction import _logits, predict, score
from speedy.training.records import stored_settings
from speedy.training.train import _first_classes


def _parts_to_score(record: dict[str, Any], data: Data) -> list[tuple[Tensor, Tensor, str]]:
    """Images, labels and what to call them. Only on the run's own data is the split the run's."""
    h = stored_settings(record["hyp"])
    if images := _runs_on(data, h, [record])[1]:
        parts = {"validation": images.data} if h["validation"] else {}
        parts["test"] = images.given
        return [(d.test_images, d.test_labels, f"{k} images") for k, d in parts.items()]
    unsplit = _noted(data).rows is not None
    scored = "all of it" if unsplit else "its test split"
    say(f"This is not the run's own data, so {scored} is scored; that may hold training images.")
    if unsplit:
        return [(*_whole(data), "images")]
    return [(data.test_images, data.test_labels, "test images")]


def _in_classes_of(record: dict[str, Any], data: Data) -> Tensor:
    """Each class of `data` as the net numbers it: by its name, or else as the number that it is."""
    names = [str(name) for name in record["classes"]]
    if names == data.classes:
        return torch.arange(len(names))
    numbered = not all(name.isdecimal() for name in names)
    for known in (names, [str(i) for i in range(len(names))] if numbered else []):
        if set(data.classes) <= set(known):
            return torch.tensor([known.index(name) for name in data.classes])
    problem = f"{data.name} has other classes than the net's {_first_classes(names)}"
    raise BadInput(f"{problem}; give --data a set of those")


def use_checkpoint(args: argparse.Namespace) -> None:
    net, record = load_checkpoint(args.load)
    classes, shape, levels = record["classes"], record["image_shape"], record.get("levels", ())
    if args.predict:
        pictures = []
        for path in counted(args.predict, "Decoding"):
            with blame(path):
                pictures.append(read_picture(path, shape, levels))
        logits = predict(net, record, torch.stack(pictures), args.device, args.precision)
        for path, belief in zip(args.predict, logits.softmax(1), strict=True):
            print(f"{path}\t{classes[belief.argmax()]}\t{belief.max():.3f}")
        return
    data = load_data(args.data, tuple(shape[1:]), levels)
    if data.train_images.shape[1] != shape[0]:
        raise BadInput(f"{args.load} takes images of {shape[0]} channels; give --data such a set")
    numbers = _in_classes_of(record, data)
    for images, labels, what in _parts_to_score(record, data):
        labels = numbers[labels]
        share = score(_logits(net, record, images, args.device, args.precision), labels)[1]
        print(f"Accuracy {share:.2%} on {len(labels):,} {what} of {data.name}")
