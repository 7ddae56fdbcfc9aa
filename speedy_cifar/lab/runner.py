"""Run settings over seeds through `train`, each run once for all commands and workers."""

import argparse
import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from filelock import FileLock

from speedy_cifar import BadInput, Diverged, load_data, train
from speedy_cifar.data.demo import DEMO
from speedy_cifar.data.selection import fingerprint_of
from speedy_cifar.data.sets import Data
from speedy_cifar.data.splits import keys_of
from speedy_cifar.files_read import are_unchanged
from speedy_cifar.hyperparameters import defaults, describe, refuse_idle
from speedy_cifar.lab import stats
from speedy_cifar.lab.common import load_announced, own_device
from speedy_cifar.lab.store import Store
from speedy_cifar.messages import counted, say
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.runs.device import choose_device
from speedy_cifar.runs.plan import MIRROR_ADVICE, plan
from speedy_cifar.runs.records import (
    FORMAT,
    append_result,
    digest,
    identity,
    provenance,
    read_results,
    timed_on,
)
from speedy_cifar.scripts import Script, script_for, script_of

Record = dict[str, Any]


def _identity_of(data: Data) -> list[Any]:
    """Of the whole set. `identify` would refuse some that a sweep can use with validation."""
    fingerprints = [fingerprint_of(keys_of(*part)) for part in (data[:2], data[2:4])]
    return [fingerprints, data.train_images.shape[1:], data.classes]


class Arm(NamedTuple):
    recipe: str
    script: Script
    overrides: Hyp
    data: Data  # as its script reads it
    data_id: Any


class Runner:
    """Changes may name a `recipe`, or a `script`: an edited copy to train with."""

    def __init__(self, args: argparse.Namespace, base: Hyp) -> None:
        self.args, self.base, self.device = args, base, own_device(args.device)
        self.precision = choose_device(self.device, args.precision)[1]
        self.store = Store(args.out, args.storage)
        self.data = load_announced(args)
        self.notes: list[str] = []  # for the stored answer
        self.kept: dict[str, str] = {}  # for each edited copy, where in --out its text is
        self.names: dict[str, str] = {}  # by the digest of its changes, each arm that has one
        self._plans: dict[str, tuple[Hyp, str]] = {}
        self._keys: dict[str, str] = {}
        self.used: dict[tuple[str, str], Record] = {}  # by key and arm
        self._files: dict[str, Script] = {}  # each is read once, as it may be edited meanwhile
        self.sets = {script_of(): (self.data, _identity_of(self.data))}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            say(message)

    def name(self, changes: Hyp) -> str:
        return self.names.get(digest(changes)) or describe(changes)

    def arm(self, changes: Hyp) -> Arm:
        args, given = self.args, self.base | changes
        path = given.pop("script", None)
        if path and path not in self._files:
            self._files[path] = script = script_of(path)
            self.kept[path] = name = f"scripts/{script.source_hash}.py"
            (args.out / name).parent.mkdir(exist_ok=True)
            write_whole(args.out / name, script.text or b"")
        recipe, script = script_for(given.pop("recipe", None), self._files.get(path))
        if "validation" in script.hyp:
            raise BadInput(f"a sweep needs the key validation; rename it in {script.file}")
        if script not in self.sets:
            self.sets[script] = usual = self.sets[script_of()]
            if self.data.in_order:  # CIFAR-10, which the script reads for itself
                data = load_data(args.data, args.image_size, script=script)
                if (data_id := _identity_of(data)) != usual[1]:
                    self.note(f"{script.file} reads other images or labels than main.py does.")
                if data_id != usual[1] or data.scale != self.data.scale or data.loaded_by:
                    self.sets[script] = data, data_id
        # A shared key may be one that only another arm's script has.
        overrides = {k: v for k, v in given.items() if k in changes or k in defaults(script)}
        return Arm(recipe, script, overrides, *self.sets[script])

    def _plan(self, changes: Hyp) -> tuple[Hyp, str]:
        """An arm's settings, and the fingerprint of the images that it is scored on."""
        if (key := digest(changes)) not in self._plans:
            arm = self.arm(changes)
            h, images, setters = plan(arm.data, arm.recipe, arm.script, arm.overrides)
            if setters["the data"] and arm.data.name != DEMO:
                self.note(f"Set by the data: {describe(setters['the data'])}")
            if "mirror" in setters["the data"]:
                self.note(MIRROR_ADVICE.replace("--mirror", "--set mirror=on"))
            self._plans[key] = h, images.fingerprint[16:]
        return self._plans[key]

    def hyp(self, changes: Hyp) -> Hyp:
        return self._plan(changes)[0]

    def scored_images(self, changes: Hyp) -> str:
        return self._plan(changes)[1]

    def refuse_idle(self, arms: Sequence[Hyp]) -> None:
        """A key of one arm must have an effect there, and a shared key in some arm."""
        runs = [self.hyp(changes) for changes in arms]
        refuse_idle(self.base, runs)
        for changes, h in zip(arms, runs, strict=True):
            refuse_idle(changes, [h])

    def refuse_lost_edits(self, changes: Hyp) -> None:
        """A copy's `hyp` gives way to its recipe and to --set, as it does in a run of its own."""
        arm, h = self.arm(changes), self.hyp(changes)
        its, ours = defaults(arm.script), defaults(script_for(arm.recipe)[1])
        edited = [key for key in ours if its.get(key, ours[key]) != ours[key]]
        beside_it = changes if "script" in changes else self.base | changes
        if lost := [key for key in edited if h[key] != its[key] and key not in beside_it]:
            problem = f"{arm.script.file} changes {', '.join(lost)}"
            way_out = "give it beside the file's name, as KEY=VALUE"
            raise BadInput(f"{problem}, but --set or the recipe overrides that; {way_out}")

    def have_same_outcome(self, a: Hyp, b: Hyp, publish: bool = True) -> bool:
        """Whether the first seed trains the very same weights under both, and scores them alike."""
        runs = [self.one(changes, self.args.seed, publish) for changes in (a, b)]
        first, second = ((run.get("weights_hash"), run.get("test_loss")) for run in runs)
        return None not in first and first == second

    def key(self, changes: Hyp, seed: int) -> str:
        arm, h = self.arm(changes), self.hyp(changes)
        if self.args.eval_every:  # a run without a learning curve cannot stand in for one with it
            h = h | {"eval_every": self.args.eval_every}
        first = key = identity(arm.script.source_hash, arm.data_id, h, self.precision, seed)
        # Only a finished run knows its files. If they have changed, a new run takes the next key.
        while first not in self._keys:
            if are_unchanged((self.store.get(key) or {}).get("files", {}), arm.script.folder):
                self._keys[first] = key
            key = digest(key)
        return self._keys[first]

    def train(self, changes: Hyp, seed: int) -> Record:
        arm = self.arm(changes)
        how: Any = {"device": self.device, "precision": self.precision, "seed": seed}
        how |= {"compile": self.args.compile, "eval_every": self.args.eval_every, "verbose": False}
        try:
            with contextlib.redirect_stderr(warnings := io.StringIO()):
                return train(arm.data, arm.recipe, script=arm.script, hyp=arm.overrides, **how)[1]
        except Diverged as error:
            print(f"This run diverged: {error}.", file=warnings)
            lost = {"diverged": str(error), "hyp": self.hyp(changes), "seed": seed}
            return lost | provenance(arm.script)
        finally:
            for warning in warnings.getvalue().splitlines():
                say(f"{self.name(changes)}, seed {seed}: {warning}")

    def one(self, changes: Hyp, seed: int, publish: bool = True) -> Record:
        key = self.key(changes, seed)
        is_new = self.store.get(key) is None
        record = self.store.once(key, lambda: self.train(changes, seed))
        if publish:
            self.used[key, self.name(changes)] = record
            if is_new:  # now, so that a report can show a sweep that is running, or was killed
                self.publish()
        return record

    def publish(self) -> None:
        """Append each run of this sweep to results.jsonl, once for each name that its arm has."""
        with FileLock(self.args.out / ".answers.lock"):
            path = self.args.out / "results.jsonl"
            there = {(line.get("run"), line.get("arm")) for line in read_results(path)}
            for (key, arm), record in self.used.items():
                if (key, arm) not in there:
                    append_result(path, {"format": FORMAT, "run": key, "arm": arm} | record)

    def many(self, label: str, arms: Sequence[Hyp], seeds: range) -> list[list[Record]]:
        """For each arm, its runs. Seed by seed, so that a study cut short is balanced."""
        jobs = [(changes, seed) for seed in seeds for changes in arms]
        keys = [self.key(*job) for job in counted(jobs, "Planning")]
        self.store.share_out(label, keys, lambda i: self.one(*jobs[i]))
        return [[self.one(changes, seed) for seed in seeds] for changes in arms]


def outcome(records: Sequence[Record]) -> dict[str, Any]:
    finished = [record for record in records if "diverged" not in record]
    scores = [record["accuracy"] for record in finished]
    ends = stats.mean_interval(scores) if len(scores) == len(records) else [None] * 3
    return {
        **dict(zip(("mean", "mean_low", "mean_high"), ends, strict=True)),
        "seeds": [record["seed"] for record in records],
        "accuracies": scores,
        "losses": [record["tempered_loss"] for record in finished],
        "diverged": len(records) - len(finished),
        "flops": finished[0]["flops"] if finished else None,
        "train_seconds": [record["train_seconds"] for record in finished],
        "devices": sorted(set(map(timed_on, finished))),
        "histories": [record["history"] for record in finished],
    }
