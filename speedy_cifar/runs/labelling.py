"""--predict: labelling files with a checkpoint."""

import argparse
import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from speedy_cifar.data.listing import ARCHIVE_FILE, list_files
from speedy_cifar.data.pictures import only_pictures, read_picture
from speedy_cifar.data.sets import check_room
from speedy_cifar.messages import BadInput, blame, counted, escaped
from speedy_cifar.runs.prediction import logits_of


def _files_to_label(paths: list[Path], stack: contextlib.ExitStack) -> list[tuple[Any, Any]]:
    """A folder or an archive stands for all the pictures below it."""
    found: list[tuple[Any, Any]] = []
    for path in paths:
        with blame(path):
            own: dict[Any, Any] = {path: functools.partial(path.open, "rb")}
            is_many = not path.is_file() or ARCHIVE_FILE.search(path.name)
            if is_many and not (own := only_pictures(list_files(path, stack))):
                raise BadInput(f"{path} holds no images; check --predict")
        found += own.items()
    return found


def label_files(args: argparse.Namespace, net: nn.Module, record: dict[str, Any]) -> None:
    with contextlib.ExitStack() as stack:
        files, pictures = _files_to_label(args.predict, stack), []
        check_room("--predict", len(files), record["image_shape"])
        for path, opener in counted(files, "Decoding"):
            with blame(path), opener() as file:
                pictures.append(read_picture(file, record["image_shape"], record.get("levels", ())))
    how = args.device, args.precision, None, {"tta_share": 1.0}
    pieces = logits_of(net, record, torch.stack(pictures), *how)
    beliefs = (belief for logits in pieces for belief in logits.softmax(1))
    for (path, _), belief in zip(files, beliefs, strict=True):
        name = record["classes"][belief.argmax()]
        print(f"{escaped(path)}\t{escaped(name)}\t{belief.max():.3f}")
