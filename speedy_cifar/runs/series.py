"""A series of runs: its outputs, and resuming it."""

import argparse
import contextlib
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from speedy_cifar.code_hash import STARTED_AT
from speedy_cifar.data.load import load_data
from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import full_settings, learning_rates
from speedy_cifar.messages import BadInput, Diverged, Refusal, blame, quietly, say, show
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.checkpoints import read_checkpoint, save_checkpoint, stored_levels
from speedy_cifar.runs.device import choose_device, prepare
from speedy_cifar.runs.plan import plan
from speedy_cifar.runs.records import (
    append_result,
    digest,
    identity,
    read_results,
    result_line,
    target,
    timed_on,
)
from speedy_cifar.runs.summaries import driver, p_value, summary, times
from speedy_cifar.runs.train import train
from speedy_cifar.scripts import names_if_running


def check_writable(option: str, path: Path) -> None:
    with blame(f"{option} {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Refusal("a file cannot be written there; choose another place")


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
                taken = not (real.is_file() and read_checkpoint(real))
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


class _Stored:
    """The runs of this command that --out has, which other processes may be adding to."""

    def __init__(self, args: argparse.Namespace, data: Data, overrides: Hyp, seeds: range) -> None:
        self.args, self.seeds, self.results = args, seeds, args.out / "results.jsonl"
        self.h, self.images, _ = plan(data, args.recipe, args.script, overrides)
        self.precision = choose_device(args.device, args.precision, args.script)[1]

    def _alike(self, seeds: Collection[int]) -> Iterator[dict[str, Any]]:
        for run in read_results(self.results, runs_only=True):
            whole = not run["custom"] and not run.get("stopped") and run["seed"] in seeds
            if whole and self.images.are_those_of(run) and run["precision"] == self.precision:
                yield run

    def _counts(self, run: dict[str, Any]) -> bool:
        return digest(run["hyp"]) == digest(self.h) and self.args.script.could_repeat(run)

    def resumed(self) -> dict[int, Any]:
        """By seed, the runs that are not to be made again."""
        args, runs = self.args, list(self._alike(self.seeds))
        done = {run["seed"]: run for run in runs if self._counts(run)}
        show(f"Resuming: {len(done)} of {args.runs} runs are in {self.results} already.")
        if any(run["seed"] not in done and not args.script.could_repeat(run) for run in runs):
            others = "runs of other code, other files or another torch"
            say(f"{self.results} also has {others}. They stay there, but do not count.")
        unsaved = [seed for seed in sorted(done) if args.save and not _holds(args, done[seed])]
        if unsaved:
            named = ", ".join(map(str, unsaved))
            way_out = "to get one, train that seed again without --resume"
            say(f"No checkpoint is written for the resumed seeds {named}; {way_out}.")
        return done

    def claimed(self, done: dict[int, Any]) -> Iterator[int]:
        """The seeds to train, each under a lock. Those that others finish are put in `done`."""
        (locks := self.args.out / ".locks").mkdir(exist_ok=True)
        what = self.args.script.source_hash, self.images.id, self.h, self.precision
        for timeout in (0, -1):  # first those that nobody has, and then it waits for the rest
            for seed in (seed for seed in self.seeds if seed not in done):
                with contextlib.suppress(Timeout), FileLock(locks / identity(*what, seed), timeout):
                    with quietly():  # `resumed` has named any line that is not whole
                        done |= {r["seed"]: r for r in self._alike([seed]) if self._counts(r)}
                    if seed not in done:
                        yield seed


def _holds(args: argparse.Namespace, record: dict[str, Any]) -> bool:
    """Whether --save has this very run's checkpoint already."""
    with contextlib.suppress(BadInput):
        saved = read_checkpoint(_checkpoint_path(args, record["seed"]))
        return json.loads(result_line(saved["record"])) == record
    return False


def _save(path: Path, net: nn.Module, record: dict[str, Any]) -> None:
    """A net that may be no better than chance goes beside a checkpoint, and never over it."""
    is_taken = path.exists() and path.stat().st_size
    if is_taken and record["failed"]:
        beside = (path.with_name(f"unproven-{n}{path.suffix}") for n in itertools.count(1))
        kept, path = path, next(other for other in beside if not other.exists())
        say(f"This net scores no better than chance, so {kept} is kept, and it is saved as {path}.")
    elif is_taken:
        with contextlib.suppress(BadInput):
            old = read_checkpoint(path)["record"]
            if old.get("weights_hash") != record["weights_hash"]:
                say(f"This net replaces another in {path}, of seed {old.get('seed')}.")
    save_checkpoint(path, net, record)


def _keep(args: argparse.Namespace, net: nn.Module, record: dict[str, Any]) -> None:
    """The checkpoint comes first, so that an interruption leaves no seed done without its net."""
    failure = None
    try:
        if args.save:
            _save(_checkpoint_path(args, record["seed"]), net, record)
    except Exception as error:  # if one of the two cannot be written, the other still is
        failure = error
    try:
        if args.out:
            append_result(args.out / "results.jsonl", record)
    except OSError as error:
        print(result_line(record))
        problem = f"cannot write to {args.out} ({error.strerror})"
        raise OSError(f"{problem}; make room, and add the line above to its results") from error
    if failure:
        raise failure


def _ending(args: argparse.Namespace, runs: list[Any], first_result: float | None) -> Iterator[str]:
    """All that a claim of a record reports. `first_result` is when this command had one."""
    accuracies, aim = [run["accuracy"] for run in runs], target(runs[0])
    yield summary(accuracies, aim)
    if aim and len(set(accuracies)) > 1:
        p = p_value(accuracies, aim)
        yield f"One-sided t-test that the mean reaches {aim:.0%}: p = {p:.2g}"
    device, precision = choose_device(args.device, args.precision, args.script)
    name = prepare(device)
    yield from times(runs, timed_on({"device": name, "compiled": args.compile}))
    setup = [name, f"driver {driver()}"] if device.type == "cuda" else [name]
    setup += [f"torch {torch.__version__}", precision]
    if first_result and "IPython" not in sys.modules:  # a notebook's process began long ago
        setup.append(f"{first_result - STARTED_AT:.1f} s from the prompt to the first result")
    yield " | ".join(setup)


def run_series(args: argparse.Namespace, overrides: Hyp) -> None:
    """Train on each seed, and keep each result as soon as it exists."""
    args.script.require_trainable()
    seeds = range(args.seed, args.seed + args.runs)
    _check_outputs(args, args.out and args.out / "results.jsonl", seeds)
    started = time.perf_counter()
    start = args.start_from
    size = args.image_size or (start.size if start else 0)  # a checkpoint brings its own
    levels = stored_levels(start.saved if start else None)
    h = full_settings(args.recipe, args.script, overrides, start and start.settings)
    with args.script.set_to(h):  # its loader may read them
        data = load_data(args.data, size, levels, args.labels, args.script)
    keys = "device", "precision", "compile", "eval_every", "script"
    options: Any = {key: getattr(args, key) for key in keys} | {"start_from": start}
    options["load_seconds"] = time.perf_counter() - started
    stored = _Stored(args, data, overrides, seeds) if args.resume else None
    done = stored.resumed() if stored else {}
    first_result = None
    for seed in stored.claimed(done) if stored else seeds:
        net, done[seed] = train(data, args.recipe, seed=seed, hyp=overrides, **options)
        options["load_seconds"], first_result = 0, first_result or time.time()
        if names := names_if_running(args.given.names.get("__file__")):
            names.update(net=net, record=done[seed])  # for a notebook or `python -i` to look at
        if done[seed]["failed"] == "blew up":
            rates = learning_rates(done[seed]["hyp"])
            raise Diverged(f"seed {seed} blew up, so it is not kept; lower {rates}")
        _keep(args, net, done[seed])
    if args.runs > 1:
        show(*_ending(args, [*done.values()], first_result))
