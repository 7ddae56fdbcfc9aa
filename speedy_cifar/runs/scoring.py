"""--load: scoring a checkpoint."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.data.arrays import as_number, make_data
from speedy_cifar.data.formats.numpy_files import arrays_in
from speedy_cifar.data.listing import Files, list_files, without_pattern
from speedy_cifar.data.load import is_stored, load_data
from speedy_cifar.data.named_arrays import place_of
from speedy_cifar.data.readers import read_listed
from speedy_cifar.data.selection import fair_to_score, identify
from speedy_cifar.data.sets import Data, Request, check_room, first_classes
from speedy_cifar.data.splits import UNKNOWN, hashes_of, keys_of
from speedy_cifar.hyperparameters import package_settings
from speedy_cifar.messages import BadInput, blame, escaped, say
from speedy_cifar.runs.checkpoints import (
    UNCHECKED,
    load_checkpoint,
    read_checkpoint,
    require_recipe,
    trained_on,
)
from speedy_cifar.runs.evaluation import ImageScores
from speedy_cifar.runs.labelling import label_files
from speedy_cifar.runs.prediction import logits_of, stored_settings
from speedy_cifar.runs.records import append_result
from speedy_cifar.runs.series import check_writable
from speedy_cifar.scripts import known_script

_FORMAT = 1  # of scores.jsonl
_BINS = 15  # of the calibration error, as Guo and others (2017) have it


def _calibration_error(scores: ImageScores) -> float:
    """How far confidence is from accuracy, among answers of like confidence; the mean of that."""
    bins = (scores.confidences * _BINS).ceil().long()
    excess = bins.bincount(scores.confidences.double() - scores.right.double())
    return float(excess.abs().sum()) / len(bins)


def _figures(scores: ImageScores, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    counts = labels.bincount(minlength=len(classes)).tolist()
    right = labels[scores.right].bincount(minlength=len(classes)).tolist()
    return {
        "accuracy": scores.accuracy,
        "loss": scores.loss,
        "calibration_error": _calibration_error(scores),
        "examples": len(labels),
        "classes": classes,
        "class_examples": counts,
        "class_accuracies": [r / n if n else None for r, n in zip(right, counts, strict=True)],
    }


def _all_as_test(data: Data) -> Data:
    sources = None, torch.cat(list(data.sources))
    images, labels = torch.cat(data[0:4:2]), torch.cat(data[1:4:2])
    return Data(images[:0], labels[:0], images, labels, *data[4:]).noting(sources=sources)


def _parts_to_score(record: dict[str, Any], data: Data, script: Any) -> dict[str, Data]:
    """Each has its images as its test set. Only on the run's own data is the split the run's."""
    h = package_settings(record["hyp"], script)
    with contextlib.suppress(BadInput):  # other data may be too small for the run's split
        if (images := identify(data, h)).are_those_of(record):
            if not h["validation"]:
                return {"test images": images.data.noting(left_out=images.left_out)}
            parts = {"validation images": images.data, "test images": data}
            with contextlib.suppress(BadInput):  # none is left; then only exact copies are known
                whole = identify(data, h | {"validation": 0})
                parts["test images"] = whole.data.noting(left_out=whole.left_out)
            return parts
    return {"images": _all_as_test(data)} if data.unsplit else {"test images": data}


def _unseen(data: Data, seen: Tensor) -> Tensor:
    """A mask of the test images that the net did not train on."""
    if UNKNOWN in seen:  # then it may have trained on this set's own training images
        seen = torch.cat([seen, hashes_of(keys_of(*data[:2]), data.sources[0]).flatten()])
    fair = fair_to_score(data, hashes_of(keys_of(*data[2:4]), data.sources[1]), seen)
    if not fair.any():
        raise BadInput(f"the net trained on all of these images of {data.name}; give --data others")
    return fair


def _in_classes_of(record: dict[str, Any], data: Data) -> Tensor:
    """Each class of `data` as the net numbers it: by its name, or else as the number that it is."""
    names = [str(name) for name in record["classes"]]
    if names == data.classes:
        return torch.arange(len(names))
    numbered = not all(name.isdecimal() for name in names)
    for known in (names, [str(i) for i in range(len(names))] if numbered else []):
        if set(data.classes) <= set(known):
            return torch.tensor([known.index(name) for name in data.classes])
        places = {as_number(name): place for place, name in enumerate(known)}
        if len(places) == len(known) and {*map(as_number, data.classes)} <= places.keys():
            return torch.tensor([places[as_number(name)] for name in data.classes])
    problem = f"{data.name} has other classes than the net's {first_classes(names)}"
    raise BadInput(f"{problem}; give --data a set of those")


def _corruptions(files: Files) -> tuple[dict[str, Any], Any] | None:
    """CIFAR-10-C's layout: labels.npy, and beside it those images under each corruption."""
    homes = [file.parent for file in files if file.name == "labels.npy"]
    beside = [file for file in files if file.parent in homes[:1] and file.suffix == ".npy"]
    if len(homes) != 1 or len(beside) < 2:
        return None
    arrays = arrays_in({file.name: files[file] for file in beside})
    labels = arrays.pop("labels")
    sets = {name: array for name, array in sorted(arrays.items()) if len(array.shape) > 2}
    usual = any(place_of(name, array.shape) != (None, None, False) for name, array in sets.items())
    return (sets, labels) if sets and not usual else None


def _read_to_score(files: Files, path: Path, request: Request, record: dict[str, Any]) -> Data:
    """As the run read it, if it can be. Other data may lack its column, or a training split."""
    column = request.labels or record.get("labels")
    tries = [request._replace(labels=name) for name in dict.fromkeys([column, request.labels])]
    *first, last = [each._replace(only_scored=only) for each in tries for only in (False, True)]
    for each in first:
        with contextlib.suppress(BadInput):
            return read_listed(files, path, each)
    return read_listed(files, path, last)


def _sets_to_score(
    args: argparse.Namespace, record: dict[str, Any]
) -> Iterator[tuple[Data, dict[str, str]]]:
    """Each set whose test images are to be scored, and the keys that say which those are."""
    size, levels = tuple(record["image_shape"][1:]), record.get("levels", ())
    if not is_stored(args.data):
        data = load_data(args.data, size, levels, args.labels, args.script)
    else:
        path, ending = without_pattern(Path(args.data).expanduser())
        request = Request(size, levels, args.labels, True, ending, args.script)
        with blame(path), contextlib.ExitStack() as stack:
            files = list_files(path, stack)
            if args.labels in (None, "labels") and (corrupted := _corruptions(files)):
                say("Labels from labels.npy")
                for name, images in corrupted[0].items():
                    with blame(f"{args.data}, {name}.npy"):
                        check_room(name, images.shape[0], record["image_shape"])
                        arrays = images.load(), corrupted[1].load()
                        data = make_data(*arrays, name=name, request=request)
                    yield _all_as_test(data), {"data": str(args.data), "corruption": name}
                return
            data = _read_to_score(files, path, request, record)
    if data.labels_from:
        say(f"Labels from {data.labels_from}")
    for what, part in _parts_to_score(record, data, args.script).items():
        yield part, {"data": data.name, "scored": what}


def _show(figures: dict[str, Any]) -> None:
    what = f"{figures['examples']:,} {figures['scored']} of {escaped(figures['data'])}"
    print(f"Accuracy {figures['accuracy']:.2%} on {what}")
    if figures["left_out"]:
        print(f"{figures['left_out']:,} more are left out, as the net trained on copies of them.")
    print(f"Loss {figures['loss']:.4f} | calibration error {figures['calibration_error']:.2%}")
    rows = (figures[key] for key in ("classes", "class_examples", "class_accuracies"))
    for name, count, accuracy in zip(*rows, strict=True):
        if count:
            print(f"{accuracy:9.2%} of {count:<7,} {escaped(name)}")


def _corruption_row(name: str, rows: list[dict[str, Any]]) -> str:
    keys = ("accuracy", "loss", "calibration_error")
    accuracy, loss, error = (sum(row[key] for row in rows) / len(rows) for key in keys)
    return f"{escaped(name):20}{accuracy:9.2%}{loss:9.4f}{error:19.2%}"


def _score_checkpoint(args: argparse.Namespace, net: nn.Module, record: dict[str, Any]) -> None:
    if out := args.out:
        check_writable("--out", out / "scores.jsonl")
    classes, channels = [*map(str, record["classes"])], record["image_shape"][0]
    corruptions: list[dict[str, Any]] = []
    smoothing = record["hyp"].get("label_smoothing")
    seen = trained_on(net)
    for data, which in _sets_to_score(args, record):
        if data.test_images.shape[1] != channels:
            raise BadInput(f"{args.load} takes images of {channels} channels; give --data such")
        numbers, fair = _in_classes_of(record, data), _unseen(data, seen)
        images, labels = data.test_images[fair], numbers[data.test_labels[fair]]
        logits = logits_of(net, record, images, args.device, args.precision)
        figures = dict(format=_FORMAT, checkpoint=str(args.load), label_smoothing=smoothing)
        figures |= dict(
            left_out=data.left_out + len(fair) - len(labels), checked=UNKNOWN not in seen
        )
        figures |= which | _figures(ImageScores.of(logits, labels), labels, classes)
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
    if UNKNOWN in seen:
        print(UNCHECKED)
    if smoothing:
        effect = "makes its probabilities too low, which raises the loss and calibration error"
        say(f"This net was trained with label smoothing of {smoothing:g}. That {effect}.")


def use_checkpoint(args: argparse.Namespace) -> None:
    if args.recipe:  # first, since loading with the wrong script would blame the net
        require_recipe(args.recipe, args.load, read_checkpoint(args.load)["record"])
    net, record = load_checkpoint(args.load, script=args.script)
    args.script = known_script(record)  # our main.py gives way to fast.py for a net of that
    with args.script.set_to(stored_settings(record, args.script)):  # its loader may read them
        (label_files if args.predict else _score_checkpoint)(args, net, record)
