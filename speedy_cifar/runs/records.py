"""Records: when two runs are the same, and result lines."""

import contextlib
import hashlib
import json
import math
import os
import platform
from collections.abc import Callable, Collection
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import nn

from speedy_cifar.messages import BadInput, say
from speedy_cifar.presets import RECIPES, Hyp

FORMAT = 2  # of result lines; migrations.py reads the settings of format 1
CIFAR10_HASH = "eaf6b1f18c20192d84a105c2285ce05b"  # half for each split, in a record's `data_hash`
_COLUMNS = "epoch", "train_loss", "accuracy_no_tta", "train_seconds"  # of its `history`


def identity(source_hash: str, images: Any, h: Hyp, precision: str, seed: int) -> str:
    """What makes two runs the same run, as far as is known before it. Every setting counts."""
    return digest([source_hash, images, h, precision, seed, torch.__version__])


def provenance(script: Any) -> dict[str, Any]:
    """The part of a record that says whether it may stand in for a new run."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {"source_hash": script.source_hash, "files": dict(script.files), "versions": versions}


def timed_on(record: dict[str, Any]) -> str:
    """All that its seconds depend on, but for its settings."""
    asked_to_compile = record.get("compile_seconds") or record.get("compiled")
    return record["device"] + (" with --compile" if asked_to_compile else "")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def weights_hash(net: nn.Module) -> str | None:
    """Two settings that give the same from one seed differ in nothing that trains."""
    with contextlib.suppress(Exception):  # a model may keep what is no plain tensor
        tensors = (tensor.cpu().flatten().view(torch.uint8) for tensor in net.state_dict().values())
        return hashlib.sha256(torch.cat(list(tensors)).numpy().tobytes()).hexdigest()[:16]
    return None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _list_of(test: Callable[[Any], bool], least: int = 0) -> Callable[[Any], bool]:
    return lambda items: (
        type(items) in (list, tuple) and len(items) >= least and all(map(test, items))
    )


def _of_type(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_hyp(h: Any) -> bool:
    """An edited script may have keys of any kind, so only those that every script needs count."""
    return type(h) is dict and _is_number(h.get("epochs")) and type(h.get("batch_size")) is int


def _is_row(row: Any) -> bool:
    if type(row) is not dict or not _is_number(row.get("epoch")):
        return False
    return all(row.get(key) is None or _is_number(row[key]) for key in _COLUMNS)


_FIELDS: dict[str, Callable[[Any], bool]] = {  # those that are read again, and what each must be
    **dict.fromkeys(["accuracy", "tempered_loss"], _is_number),
    **dict.fromkeys(["train_seconds", "eval_seconds", "compile_seconds"], _is_number),
    "flops": lambda flops: flops is None or _is_number(flops),
    **dict.fromkeys(["format", "seed", "train_examples", "test_examples"], _of_type(int)),
    **dict.fromkeys(["recipe", "data", "data_hash", "device", "precision"], _of_type(str)),
    "hyp": _is_hyp,
    **dict.fromkeys(["own", "files", "versions", "kernels"], _of_type(dict)),
    "custom": _of_type(bool),
    **dict.fromkeys(["source_hash", "labels"], _of_type(str, type(None))),
    "classes": _list_of(_of_type(str, int), least=2),
    "image_shape": _list_of(_of_type(int), least=3),
    "scale": _list_of(_list_of(_is_number, least=1), least=2),
    "history": _list_of(_is_row),
    "levels": lambda pair: _list_of(_is_number)(pair) and (not pair or pair[:1] < pair[1:]),
}


def check_record(record: Any, needed: str, optional: Collection[str] = tuple(_FIELDS)) -> None:
    """Called wherever a stored record is read, so that no later code has to doubt it."""
    if type(record) is not dict:
        raise ValueError("it holds no record")
    for field in needed.split():
        if field not in record:
            raise ValueError(f"it lacks {field!r}")
    for field in (*needed.split(), *optional):
        if field in record and not _FIELDS[field](record[field]):
            raise ValueError(f"its {field!r} is of the wrong type")


def as_plain(value: Any) -> Any:
    """NumPy's values and paths as Python's own, which JSON and `weights_only` can read."""
    if isinstance(value, dict):
        return {as_plain(key): as_plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def result_line(record: dict[str, Any]) -> str:
    kept = {key: value for key, value in record.items() if key not in ("logits", "scored_ids")}
    return json.dumps(as_plain(kept))


def append_result(path: Path, record: dict[str, Any]) -> None:
    line = result_line(record) + "\n"
    with FileLock(f"{path}.lock"), path.open("ab+") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        torn = file.read(1) not in (b"", b"\n")  # by a kill; that line must not spoil this one
        file.write(b"\n" * torn + line.encode())


def read_results(path: Path, runs_only: bool = False) -> list[dict[str, Any]]:
    """Every line that has a format; with `runs_only`, only the whole records of runs."""
    records = []
    run = "hyp seed accuracy data_hash image_shape classes precision custom source_hash"
    run += " device train_seconds"
    needed, optional = (f"format {run}", tuple(_FIELDS)) if runs_only else ("format", ())
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            record = json.loads(line)
            version = record.get("format") if type(record) is dict else None
            newer = type(version) is int and version > FORMAT
            if runs_only and version and "diverged" in record:  # a sweep's run that has no score
                continue
            if not newer:
                check_record(record, needed, optional)
        except ValueError as error:
            say(f"Line {number} of {path} is not a whole result ({error}), and is passed over.")
            continue
        if newer:
            raise BadInput(f"{path} has results in a newer format; update speedy-cifar")
        records.append(record)
    return records


def target(record: dict[str, Any]) -> float | None:
    """The accuracy that a run's recipe aims at, if the run was scored on CIFAR-10's test set."""
    on_cifar10 = str(record.get("data_hash"))[16:] == CIFAR10_HASH[16:]
    return RECIPES.get(record.get("recipe", ""), RECIPES["speedy"]).target if on_cifar10 else None
