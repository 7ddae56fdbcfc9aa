"""Run settings over seeds through `train`, each run once for all commands and workers."""

import argparse
import contextlib
import io
from collections.abc import Sequence
from typing import Any

from filelock import FileLock

from lab.shared import stats
from lab.shared.common import load_announced, own_device
from lab.shared.store import Store
from speedy_cifar import BadInput, Diverged, load_data, train
from speedy_cifar.data.demo import DEMO
from speedy_cifar.data.selection import fingerprint_of
from speedy_cifar.data.sets import Data
from speedy_cifar.data.splits import keys_of
from speedy_cifar.messages import counted, say
from speedy_cifar.recipes.settings import refuse_idle
from speedy_cifar.recipes.suiting import plan
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.runs.device import choose_device
from speedy_cifar.runs.records import FORMAT, append_result, digest, identity, read_results
from speedy_cifar.runs.train import describe
from speedy_cifar.scripts import Hyp, Script, script_of

Record = dict[str, Any]


def _identity_of(data: Data) -> list[Any]:
    """Of the whole set. `identify` would refuse some that a sweep can use with validation."""
    fingerprints = [fingerprint_of(keys_of(*part)) for part in (data[:2], data[2:4])]
    return [fingerprints, data.train_images.shape[1:], data.classes]


class Runner:
    """Changes may name a `recipe`, or a `script`: an edited copy of main.py to train with."""

    def __init__(self, args: argparse.Namespace, base: Hyp) -> None:
        self.args, self.base, self.device = args, base, own_device(args.device)
        self.precision = choose_device(self.device, args.precision)[1]
        self.store = Store(args.out, args.storage)
        self.data = load_announced(args)
        self.notes: list[str] = []  # for the stored answer
        self.kept: dict[str, str] = {}  # for each edited copy, where in --out its text is
        self._plans: dict[str, tuple[Hyp, str]] = {}
        self._used: dict[tuple[str, str], Record] = {}  # by key and arm
        # By its path: each script, the set as it reads it, and that set's fingerprint.
        self._arms = {None: (script_of(), self.data, _identity_of(self.data))}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            say(message)

    def arm(self, changes: Hyp) -> tuple[Script, Data, Any]:
        path = (self.base | changes).get("script")
        if path not in self._arms:
            script, data, args = script_of(path), self.data, self.args
            self.kept[str(path)] = name = f"scripts/{script.source_hash}.py"
            (args.out / name).parent.mkdir(exist_ok=True)
            write_whole(args.out / name, script.text.encode())  # the file will be edited again
            if data.in_order:  # CIFAR-10, which the script reads for itself
                data = load_data(args.data, args.image_size, script=script)
            self._arms[path] = script, data, _identity_of(data)
            if self._arms[path][2] != self._arms[None][2]:
                self.note(f"{path} reads other images or labels than main.py does.")
        return self._arms[path]

    def _plan(self, changes: Hyp) -> tuple[Hyp, str]:
        """An arm's settings, and the fingerprint of the images that it is scored on."""
        if (key := digest(changes)) not in self._plans:
            script, data, _ = self.arm(changes)
            given = {key: value for key, value in (self.base | changes).items() if key != "script"}
            h, images, setters = plan(data, given.pop("recipe", "speedy"), given, script)
            if setters["the data"] and data.name != DEMO:
                self.note(f"Set by the data: {describe(setters['the data'])}")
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
        its, ours, h = self.arm(changes)[0].hyp, script_of().hyp, self.hyp(changes)
        edited = [key for key in ours if its.get(key, ours[key]) != ours[key]]
        if lost := [key for key in edited if h[key] != its[key] and key not in changes]:
            path = (self.base | changes)["script"]
            problem = f"{path} changes {', '.join(lost)}, but --set or the recipe overrides that"
            raise BadInput(f"{problem}; give it beside the file's name, as KEY=VALUE")

    def key(self, changes: Hyp, seed: int) -> str:
        script, _, images = self.arm(changes)
        return identity(script.source_hash, images, self.hyp(changes), self.precision, seed)

    def train(self, changes: Hyp, seed: int) -> Record:
        script, data, _ = self.arm(changes)
        how: Any = {"device": self.device, "precision": self.precision, "seed": seed}
        how |= {"compile": self.args.compile, "eval_every": 0, "verbose": False}
        try:
            with contextlib.redirect_stderr(warnings := io.StringIO()):
                return train(data, **how | self.base | changes | {"script": script})[1]
        except Diverged as error:
            print(f"This run diverged: {error}.", file=warnings)
            lost = {"diverged": str(error), "hyp": self.hyp(changes), "seed": seed}
            return lost | {"source_hash": script.source_hash}
        finally:
            for warning in warnings.getvalue().splitlines():
                say(f"{describe(changes)}, seed {seed}: {warning}")

    def one(self, changes: Hyp, seed: int) -> Record:
        record = self.store.once(key := self.key(changes, seed), lambda: self.train(changes, seed))
        self._used[key, describe(changes)] = record
        return record

    def publish(self) -> None:
        """Append each run of this sweep to results.jsonl, once for each name that its arm has."""
        with FileLock(self.args.out / ".answers.lock"):
            path = self.args.out / "results.jsonl"
            there = {(line.get("run"), line.get("arm")) for line in read_results(path)}
            for (key, arm), record in self._used.items():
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
        "diverged": len(records) - len(finished),
        "flops": finished[0]["flops"] if finished else None,
    }
