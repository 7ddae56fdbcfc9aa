"""A series of runs: its outputs, and resuming it."""

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

from torch import nn

from speedy_cifar.data.load import load_data
from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import learning_rates
from speedy_cifar.messages import BadInput, Diverged, Refusal, blame, escaped, say, show
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.checkpoints import read_checkpoint, save_checkpoint, stored_levels
from speedy_cifar.runs.device import choose_device
from speedy_cifar.runs.plan import plan
from speedy_cifar.runs.records import (
    append_result,
    digest,
    read_results,
    result_line,
    summary,
    target,
)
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


def _resumed(args: argparse.Namespace, data: Data, overrides: Hyp, seeds: range) -> dict[int, Any]:
    """By seed, the runs that are not to be made again."""
    h, images, _ = plan(data, args.recipe, args.script, overrides)
    results, source_hash = args.out / "results.jsonl", args.script.source_hash
    precision = choose_device(args.device, args.precision, args.script)[1]
    done, others = {}, set()
    for run in read_results(results, runs_only=True):
        whole = not run["custom"] and not run.get("stopped") and run["seed"] in seeds
        if whole and images.are_those_of(run) and run["precision"] == precision:
            if run["source_hash"] != source_hash:
                others.add(run["seed"])
            elif digest(run["hyp"]) == digest(h):
                done[run["seed"]] = run
    show(f"Resuming: {len(done)} of {args.runs} runs are in {results} already.")
    if others - done.keys():
        say(f"{results} also has runs of other code. They stay there, but do not count.")
    unsaved = [seed for seed in sorted(done) if args.save and not _holds(args, done[seed])]
    if unsaved:
        problem = f"No checkpoint is written for the resumed seeds {', '.join(map(str, unsaved))}"
        say(f"{problem}; to get one, train that seed again without --resume.")
    return done


def _holds(args: argparse.Namespace, record: dict[str, Any]) -> bool:
    """Whether --save has this very run's checkpoint already."""
    with contextlib.suppress(BadInput):
        saved = read_checkpoint(_checkpoint_path(args, record["seed"]))
        return json.loads(result_line(saved["record"])) == record
    return False


def _save(path: Path, net: nn.Module, record: dict[str, Any]) -> None:
    """A net that may be no better than chance goes beside a checkpoint, and never over it."""
    if record["failed"] and path.exists() and path.stat().st_size:
        beside = (path.with_name(f"unproven-{n}{path.suffix}") for n in itertools.count(1))
        kept, path = path, next(other for other in beside if not other.exists())
        say(f"This net scores no better than chance, so {kept} is kept, and it is saved as {path}.")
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


def _times(runs: list[dict[str, Any]]) -> str:
    """Of runs on one device."""
    training = [run["train_seconds"] for run in runs]
    whole = [run["train_seconds"] + run.get("eval_seconds", 0) for run in runs]
    spread = f" (std {statistics.stdev(whole):.2f})" if len(runs) > 1 else ""
    with_tta = f"Mean {statistics.mean(whole):.2f} s{spread} with TTA"
    without = f"{statistics.mean(training):.2f} s of training"
    return f"{with_tta}, and {without}, on {escaped(runs[0]['device'])}"


def run_series(args: argparse.Namespace, overrides: Hyp) -> None:
    """Train on each seed, and keep each result as soon as it exists."""
    args.script.require_trainable()
    seeds = range(args.seed, args.seed + args.runs)
    _check_outputs(args, args.out and args.out / "results.jsonl", seeds)
    started = time.perf_counter()
    start = args.start_from
    size = args.image_size or (start.size if start else 0)  # a checkpoint brings its own
    levels = stored_levels(start.saved if start else None)
    data = load_data(args.data, size, levels, args.labels, args.script)
    keys = "device", "precision", "compile", "eval_every", "script"
    options: Any = {key: getattr(args, key) for key in keys} | {"start_from": start}
    options["load_seconds"] = time.perf_counter() - started
    done = _resumed(args, data, overrides, seeds) if args.resume else {}
    for seed in (seed for seed in seeds if seed not in done):
        net, done[seed] = train(data, args.recipe, seed=seed, hyp=overrides, **options)
        options["load_seconds"] = 0
        if names := names_if_running(args.given.names.get("__file__")):
            names.update(net=net, record=done[seed])  # for a notebook or `python -i` to look at
        if done[seed]["failed"] == "blew up":
            rates = learning_rates(done[seed]["hyp"])
            raise Diverged(f"seed {seed} blew up, so it is not kept; lower {rates}")
        _keep(args, net, done[seed])
    if args.runs > 1:
        print(summary([record["accuracy"] for record in done.values()], target(done[args.seed])))
        for device in dict.fromkeys(record["device"] for record in done.values()):
            print(_times([run for run in done.values() if run["device"] == device]))
