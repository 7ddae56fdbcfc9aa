# ---- --load: scoring a checkpoint ----------------------------------------------------------------

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy.data.arrays import _as_number, check_room, make_data
from speedy.data.errors import BadInput, _quietly, blame
from speedy.data.files import list_files
from speedy.data.load import _is_stored, load_as_stored
from speedy.data.npz import _place_of
from speedy.data.selection import _noted, _runs_on, _whole
from speedy.recipe.data import Data
from speedy.speed.basics import _escaped, say
from speedy.training.battery import check_writable
from speedy.training.checkpoints import load_checkpoint
from speedy.training.labelling import _label_files
from speedy.training.prediction import _logits, score
from speedy.training.records import FORMAT, append_result, stored_settings
from speedy.training.train import _first_classes
from speedy_formats._npy import _npy_files

_BINS = 15  # of the calibration error, as Guo and others (2017) have it


def _calibration_error(logits: Tensor, labels: Tensor) -> float:
    """How far confidence is from accuracy, among answers of like confidence; the mean of that."""
    confidence, answers = logits.double().softmax(1).max(1)
    bins = (confidence * _BINS).ceil().long()
    excess = bins.bincount(confidence - (answers == labels).double())
    return float(excess.abs().sum()) / len(labels)


def _figures(logits: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    loss, accuracy = score(logits, labels)
    counts = labels.bincount(minlength=len(classes)).tolist()
    right = labels[logits.argmax(1) == labels].bincount(minlength=len(classes)).tolist()
    return {
        "accuracy": accuracy,
        "loss": loss,
        "calibration_error": _calibration_error(logits, labels),
        "examples": len(labels),
        "classes": classes,
        "class_examples": counts,
        "class_accuracies": [r / n if n else None for r, n in zip(right, counts, strict=True)],
    }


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
        places = {_as_number(name): place for place, name in enumerate(known)}
        if len(places) == len(known) and {*map(_as_number, data.classes)} <= places.keys():
            return torch.tensor([places[_as_number(name)] for name in data.classes])
    problem = f"{data.name} has other classes than the net's {_first_classes(names)}"
    raise BadInput(f"{problem}; give --data a set of those")


def _corruptions(path: Any, stack: contextlib.ExitStack) -> tuple[dict[str, Any], Any] | None:
    """CIFAR-10-C's layout: labels.npy, and beside it those images under each corruption."""
    if not _is_stored(path):
        return None
    with blame(path), _quietly():
        files = list_files(Path(path).expanduser(), stack)
        homes = [file.parent for file in files if file.name == "labels.npy"]
        beside = [file for file in files if file.parent in homes[:1] and file.suffix == ".npy"]
        if len(homes) != 1 or len(beside) < 2:
            return None
        arrays = _npy_files({file.name: files[file] for file in beside})
    labels = arrays.pop("labels")
    sets = {name: array for name, array in sorted(arrays.items()) if len(array.shape) > 2}
    usual = any(_place_of(name, array.shape) != (None, None, False) for name, array in sets.items())
    return (sets, labels) if sets and not usual else None


def _data_to_score(args: argparse.Namespace, record: dict[str, Any]) -> Data:
    size, levels = tuple(record["image_shape"][1:]), record.get("levels", ())
    load = functools.partial(load_as_stored, args.data, size, levels, only_scored=True)
    labels = getattr(args, "labels", None)
    if not labels and record.get("labels"):
        with contextlib.suppress(BadInput):  # other data need not have the run's column
            return load(record["labels"])
    return load(labels, [record])


def _sets_to_score(
    args: argparse.Namespace, record: dict[str, Any]
) -> Iterator[tuple[Data, Tensor, Tensor, dict[str, str]]]:
    """Each set, the images and labels of it to score, and the keys that say which those are."""
    with contextlib.ExitStack() as stack:
        if corrupted := _corruptions(args.data, stack):
            (sets, labels), (channels, *size) = corrupted, record["image_shape"]
            say("Labels from labels.npy")
            for name, images in sets.items():
                with blame(f"{args.data}, {name}.npy"):
                    check_room(name, images.shape[0], (channels, *size))
                    options = dict(size=tuple(size), levels=record.get("levels", ()), name=name)
                    data = make_data(images.load(), labels.load(), only_scored=True, **options)
                yield data, *_whole(data), {"data": str(args.data), "corruption": name}
            return
    data = _noted(_data_to_score(args, record))
    if data.labels_from:
        say(f"Labels from {data.labels_from}")
    for images, labels, what in _parts_to_score(record, data):
        yield data, images, labels, {"data": data.name, "scored": what}


def _show(figures: dict[str, Any]) -> None:
    what = f"{figures['examples']:,} {figures['scored']} of {_escaped(figures['data'])}"
    print(f"Accuracy {figures['accuracy']:.2%} on {what}")
    print(f"Loss {figures['loss']:.4f} | calibration error {figures['calibration_error']:.2%}")
    rows = (figures[key] for key in ("classes", "class_examples", "class_accuracies"))
    for name, count, accuracy in zip(*rows, strict=True):
        if count:
            print(f"{accuracy:9.2%} of {count:<7,} {_escaped(name)}")


def _corruption_row(name: str, rows: list[dict[str, Any]]) -> str:
    keys = ("accuracy", "loss", "calibration_error")
    accuracy, loss, error = (sum(row[key] for row in rows) / len(rows) for key in keys)
    return f"{_escaped(name):20}{accuracy:9.2%}{loss:9.4f}{error:19.2%}"


def _score_checkpoint(args: argparse.Namespace, net: nn.Module, record: dict[str, Any]) -> None:
    if out := getattr(args, "out", None):
        check_writable("--out", out / "scores.jsonl")
    classes, channels = [*map(str, record["classes"])], record["image_shape"][0]
    corruptions: list[dict[str, Any]] = []
    smoothing = record["hyp"].get("label_smoothing")
    for data, images, labels, which in _sets_to_score(args, record):
        if images.shape[1] != channels:
            raise BadInput(
                f"{args.load} takes images of {channels} channels; give --data such a set"
            )
        labels = _in_classes_of(record, data)[labels]
        logits = _logits(net, record, images, args.device, args.precision)
        figures = dict(format=FORMAT, checkpoint=str(args.load), label_smoothing=smoothing)
        figures |= which | _figures(logits, labels, classes)
        if out:
            append_result(out / "scores.jsonl", figures)
        if "corruption" not in which:
            _show(figures)
            continue
        if not corruptions:
            print(f"{'corruption':20} accuracy     loss  calibration error")
        corruptions.append(figures)
        print(_corruption_row(which["corruption"], [figures]), flush=True)
    if corruptions:
        print(_corruption_row(f"mean of {len(corruptions)}", corruptions))
    if smoothing:
        effect = "makes its probabilities too low, which raises the loss and calibration error"
        say(f"This net was trained with label smoothing of {smoothing:g}. That {effect}.")


def use_checkpoint(args: argparse.Namespace) -> None:
    (_label_files if args.predict else _score_checkpoint)(args, *load_checkpoint(args.load))
