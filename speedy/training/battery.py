# ---- A battery of runs: its outputs, and resuming it ---------------------------------------------

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from speedy.data.errors import BadInput, _quietly, blame
from speedy.data.load import load_as_stored
from speedy.data.selection import Images, _runs_on
from speedy.recipe.data import Data
from speedy.recipe.settings import Hyp
from speedy.speed.basics import say
from speedy.training.checkpoints import _read_checkpoint, _Start, _stored_levels, save_checkpoint
from speedy.training.checks import settings
from speedy.training.device import choose_device
from speedy.training.records import (
    _result_line,
    append_result,
    by_other_code,
    identity,
    read_results,
    stored_settings,
    summary,
)
from speedy.training.train import settings_for, train


def check_writable(option: str, path: Path) -> None:
    with blame(f"{option} {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError("a file cannot be written there")


def _checkpoint_path(args: argparse.Namespace, seed: int) -> Path:
    return args.save.with_stem(f"{args.save.stem}-seed{seed}") if args.runs > 1 else args.save


def _check_replaceable(path: Path, results: Path | None) -> None:
    """--save replaces only a checkpoint. Other files are known by content, under any name."""
    with blame(f"--save {path}"):
        real = path.resolve()
        names = {path.name.lower(), real.name.lower()}
        # These may not be there yet.
        reserved = names & {"results.jsonl", "results.jsonl.lock", "scores.jsonl", "study.db"}
        taken = bool(reserved) or (results is not None and real in results.resolve().parents)
        if not taken and real.exists() and not (real.is_file() and real.stat().st_size == 0):
            try:
                taken = not (real.is_file() and _read_checkpoint(real))
            except BadInput:
                taken = True
    if taken:
        raise BadInput(f"--save {path} would replace what is not a checkpoint; choose another name")


def _check_outputs(args: argparse.Namespace, results: Path | None, seeds: range) -> None:
    """Now, and not after the training."""
    if results:
        check_writable("--out", results)
    if args.save:
        check_writable("--save", args.save)
        with blame(f"--save {args.save}"):
            numbers = (re.findall(r"-seed(\d+)", name) for name in os.listdir(args.save.parent))
            existing = {int(n) for found in numbers for n in found if int(n) in seeds}
        for seed in {seeds[-1], *existing}:  # the last has the longest name
            _check_replaceable(_checkpoint_path(args, seed), results)


def _runs_of(results: Path, h: Hyp, precision: str) -> list[Any]:
    """The stored runs that had these settings and nothing of one's own, and went to the end."""

    def but_for_seed(h: Hyp, precision: str) -> str:
        return identity("", stored_settings(h), precision, seed=0)

    runs = read_results(results, runs_only=True)
    runs = [run for run in runs if not run["custom"] and not run.get("stopped")]
    return [r for r in runs if but_for_seed(r["hyp"], r["precision"]) == but_for_seed(h, precision)]


def _finished(results: Path, data: Data, h: Hyp, precision: str) -> tuple[list[Any], Images | None]:
    """Those of them that had this set, and its images as they had them."""
    runs = _runs_of(results, h, precision)
    return _runs_on(data, h, runs) if runs else ([], None)


def _data_of(args: argparse.Namespace, overrides: Hyp, start: _Start | None) -> Data:
    """A checkpoint brings its size and scale of pixels, and runs to resume their reading."""
    stored = []
    if args.resume:
        precision = choose_device(args.device, args.precision)[1]
        with _quietly():  # `_resume` names any damaged line
            stored = _runs_of(
                args.out / "results.jsonl", settings(args.recipe, **overrides), precision
            )
    size = args.image_size or (start.size if start else 0)
    levels = _stored_levels(start.saved if start else None)
    return load_as_stored(args.data, size, levels, getattr(args, "labels", None), stored)


def _resume(
    args: argparse.Namespace, data: Data, overrides: Hyp, seeds: range
) -> tuple[dict[int, Any], Data]:
    """By seed, the runs that are not to be made again; and the data for the rest."""
    h, results = settings_for(data, args.recipe, overrides), args.out / "results.jsonl"
    found, stored = _finished(results, data, h, choose_device(args.device, args.precision)[1])
    # Of two runs of one seed, this code's comes last, and counts.
    found.sort(key=lambda run: not by_other_code(run))
    done = {run["seed"]: run for run in found if run["seed"] in seeds}
    print(f"Resuming: {len(done)} of {args.runs} runs are in {results} already.")
    if stale := _note_of_edits(done.values()):
        say(f"{stale}. They are kept; use a new --out to measure this one.")
    if done and stored:
        data = stored.given
        if stored.note:
            say(stored.note)
    unsaved = [seed for seed in sorted(done) if args.save and not _holds(args, done[seed])]
    if unsaved:
        problem = f"No checkpoint is written for the resumed seeds {', '.join(map(str, unsaved))}"
        say(f"{problem}; to get one, train that seed again without --resume.")
    return done, data


def _holds(args: argparse.Namespace, record: dict[str, Any]) -> bool:
    """Whether --save has this very run's checkpoint already."""
    with contextlib.suppress(BadInput):
        saved = _read_checkpoint(_checkpoint_path(args, record["seed"]))
        return json.loads(_result_line(saved["record"])) == record
    return False


def _note_of_edits(records: Iterable[dict[str, Any]]) -> str | None:
    count = sum(map(by_other_code, records))
    return f"{count} of these runs are from before the script was edited" if count else None


def _keep(args: argparse.Namespace, net: nn.Module, record: dict[str, Any]) -> None:
    """The result line and the checkpoint. If one cannot be written, the other still is."""
    try:
        if args.out:
            append_result(args.out / "results.jsonl", record)
    except OSError as error:
        print(_result_line(record))
        problem = f"cannot write to {args.out} ({error.strerror})"
        raise OSError(f"{problem}; make room, and add the line above to its results") from error
    finally:
        if args.save:
            save_checkpoint(_checkpoint_path(args, record["seed"]), net, record)


def battery(args: argparse.Namespace, overrides: Hyp) -> None:
    """Train on each seed, and keep each result as soon as it exists."""
    seeds = range(args.seed, args.seed + args.runs)
    _check_outputs(args, args.out and args.out / "results.jsonl", seeds)
    started = time.perf_counter()
    start = _Start.of(args.start_from) if getattr(args, "start_from", None) else None
    data = _data_of(args, overrides, start)
    options = {key: getattr(args, key) for key in ("device", "precision", "compile", "eval_every")}
    options["start_from"] = start
    options["load_seconds"] = time.perf_counter() - started
    done, data = _resume(args, data, overrides, seeds) if args.resume else ({}, data)
    for seed in (seed for seed in seeds if seed not in done):
        net, done[seed] = train(data, args.recipe, seed=seed, **options, **overrides)
        options["load_seconds"] = 0
        if __name__ == "__main__":  # a notebook or `python -i` can then look at them
            globals().update(net=net, record=done[seed])
        _keep(args, net, done[seed])
    if args.runs > 1:
        print(summary([record["accuracy"] for record in done.values()], args.recipe))
        if stale := _note_of_edits(done.values()):
            print(f"{stale}.")
