"""Run settings over seeds through `main.train`, each run once for all commands and workers."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import main
from lab.common import own_device
from lab.store import Store

Record = dict[str, Any]


class Runner:
    def __init__(self, args: argparse.Namespace, base: main.Hyp) -> None:
        self.base, self.device, self.compile = base, own_device(args.device), args.compile
        self.precision = main.choose_device(self.device, args.precision)[1]
        self.store = Store(args.out, args.storage)
        self.data = main.load_data(args.data, args.image_size)
        self.data_hash = main.select(self.data, main.settings())[1]
        self._old_keys = dict(self._stored_runs())

    def _identity(self, h: main.Hyp, seed: int) -> str:
        return main.identity(self.data_hash, h, self.precision, seed)

    def _stored_runs(self) -> Iterator[tuple[str, str]]:
        """Each run's identity today and its key. They differ once you add a setting to `hyp`."""
        for key, record in self.store.items():
            h, seed = record.get("hyp", {}), record["seed"]
            if key == self._identity(h, seed):  # it is of this data and precision
                yield self._identity(main.stored_settings(h), seed), key

    def hyp(self, changes: main.Hyp) -> main.Hyp:
        overrides = self.base | changes
        return main.settings_for(self.data, overrides.pop("recipe", "speedy"), overrides)

    def key(self, changes: main.Hyp, seed: int) -> str:
        identity = self._identity(self.hyp(changes), seed)
        return self._old_keys.get(identity, identity)

    def train(self, changes: main.Hyp, seed: int) -> Record:
        how: Any = {"device": self.device, "precision": self.precision, "compile": self.compile}
        try:
            overrides = self.base | changes
            return main.train(
                self.data, seed=seed, eval_every=0, verbose=False, **how, **overrides
            )[1]
        except main.Diverged as error:
            return {"diverged": str(error), "hyp": self.hyp(changes), "seed": seed}

    def one(self, changes: main.Hyp, seed: int) -> Record:
        record = self.store.once(self.key(changes, seed), lambda: self.train(changes, seed))
        if record.get("source_hash", main.source_hash()) != main.source_hash():
            warn_of_edit()
        return record

    def many(self, label: str, settings: Sequence[main.Hyp], seeds: range) -> list[list[Record]]:
        """For each setting, its runs. Seed by seed, so that a study cut short is balanced."""
        jobs = [(changes, seed) for seed in seeds for changes in settings]
        keys = [self.key(*job) for job in jobs]
        self.store.share_out(
            label, keys, lambda i: self.store.get(keys[i]) is not None, lambda i: self.one(*jobs[i])
        )
        return [[self.one(changes, seed) for seed in seeds] for changes in settings]


@functools.cache
def warn_of_edit() -> None:
    main.say("Some stored runs are from before main.py was edited; a new --out starts afresh.")


def outcome(records: Sequence[Record]) -> dict[str, Any]:
    finished = [record for record in records if "diverged" not in record]
    return {
        "seeds": [record["seed"] for record in records],
        "accuracies": [record["accuracy"] for record in finished],
        "diverged": len(records) - len(finished),
        "flops": finished[0]["flops"] if finished else None,
    }
