"""Run settings over seeds through `main.train`, each run once for all commands and workers."""

import argparse
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import main
from lab.common import EDITED, Notes, announce, digest, load_data, own_device
from lab.scripts import Script
from lab.store import Store

Record = dict[str, Any]


def _fingerprint(data: main.Data) -> str:
    return digest(main.identify(data, main.settings()).id)


class Runner:
    """Changes may name a `recipe`, or a `script`: an edited copy of main.py to train with."""

    def __init__(self, args: argparse.Namespace, base: main.Hyp) -> None:
        self.base, self.device, self.compile = base, own_device(args.device), args.compile
        self.precision = main.choose_device(self.device, args.precision)[1]
        self.store = Store(args.out, args.storage)
        stored = self.store.items()
        self.data = load_data(args, records=[record for _, record in stored])
        announce(self.data)
        self.notes = Notes()
        self._scripts: dict[str | None, Script] = {}
        self.kept: dict[str, str] = {}  # for each edited copy, where in --out its text is
        self.data_hash = _fingerprint(self.data)
        self._args, self._as_read = args, self.data_hash
        self._own_data: dict[str | None, tuple[main.Data, str]] = {}  # of edits that change it
        self._continue_version_1(stored)
        # A run's identity today, and its key. They differ once you add a setting to `hyp`.
        self._old_keys = {
            self._identity(main.stored_settings(record.get("hyp", {})), record["seed"]): key
            for key, record in self._under(self.data_hash, stored)
        }

    def _identity(self, h: main.Hyp, seed: int) -> str:
        return main.identity(self.data_hash, h, self.precision, seed)

    def _under(self, data_hash: str, stored: list[Any]) -> list[tuple[str, Record]]:
        """Those stored runs that have this fingerprint and our precision in their keys."""
        return [
            (key, record)
            for key, record in stored
            if key
            == main.identity(data_hash, record.get("hyp", {}), self.precision, record["seed"])
        ]

    def _continue_version_1(self, stored: list[Any]) -> None:
        """A study that the first release began keeps its keys, and its split of the data."""
        if not stored:
            return
        old = main.identify(self.data, main.settings(), first_release=True)
        records = [record for _, record in self._under(old.fingerprint, stored)]
        # Those keys leave out the images' shape and the classes, but a finished run names them.
        forms = [[r.get("image_shape"), r.get("classes")] for r in records if "diverged" not in r]
        if records and (not forms or old.id[1:] in forms):
            split = main.settings(validation=self.base.get("validation", 0.0))
            if old.note and main.select(old.given, split)[1] != main.select(self.data, split)[1]:
                self.notes.add(old.note)
            self.data, self.data_hash = old.given, old.fingerprint

    def script(self, changes: main.Hyp) -> Script:
        path = (self.base | changes).get("script")
        if path not in self._scripts:
            self._scripts[path] = Script(path)
            if path:
                self.kept[path] = self._scripts[path].keep_in(self._args.out)
                self._read_by(self._scripts[path])
        return self._scripts[path]

    def _read_by(self, script: Script) -> None:
        """An edit may be to the readers, so a copy reads the set for itself."""
        if getattr(getattr(self.data, "how", None), "release", None):
            self.notes.add(
                f"{script.path} gets the stored runs' reading; a new --out gets its own."
            )
            return
        try:
            data = script.read(self._args)
        except main.BadInput as error:  # a copy of an old release knows fewer formats
            self.notes.add(f"main.py reads the set for a script that cannot ({error}).")
            return
        if (fingerprint := _fingerprint(data)) != self._as_read:
            self._own_data[script.path] = data, fingerprint
            self.notes.add(f"{script.path} reads other images or labels than main.py does.")

    def data_for(self, changes: main.Hyp) -> main.Data:
        data, _ = self._own_data.get(self.script(changes).path, (self.data, self.data_hash))
        return data

    def _overrides(self, changes: main.Hyp) -> main.Hyp:
        given = {key: value for key, value in (self.base | changes).items() if key != "script"}
        if self.data.name != main.DEMO:
            return given
        # The demo's small settings would override an edit of the same keys.
        edits = self.script(changes).edited_settings(given.get("recipe", "speedy"))
        return {key: edits[key] for key in edits.keys() & main.DEMO_HYP.keys()} | given

    def hyp(self, changes: main.Hyp) -> main.Hyp:
        overrides = self._overrides(changes)
        recipe = overrides.pop("recipe", "speedy")
        return self.script(changes).call("settings_for", self.data_for(changes), recipe, overrides)

    def note_lost_edits(self, changes: main.Hyp) -> None:
        """A copy's `hyp` gives way to its recipe and to --set, as it does in a run of its own."""
        script, h = self.script(changes), self.hyp(changes)
        edits = script.edited_settings((self.base | changes).get("recipe", "speedy"))
        if lost := [key for key in edits if h[key] != edits[key] and key not in changes]:
            problem = f"{script.path} changes {', '.join(lost)}, but --set or the recipe overrides"
            self.notes.add(f"{problem} that, so the edit does not count; give it as KEY=VALUE.")

    def scored_images(self, changes: main.Hyp) -> str:
        """A fingerprint of the images that these settings are scored on."""
        split, _ = self.script(changes).call("select", self.data_for(changes), self.hyp(changes))
        return main.by_content(split.test_images, split.test_labels)[2]

    def key(self, changes: main.Hyp, seed: int) -> str:
        identity, script = self._identity(self.hyp(changes), seed), self.script(changes)
        if script.module is main:
            return self._old_keys.get(identity, identity)
        # There the edit is the question, so each has its own runs.
        if script.path in self._own_data:
            _, fingerprint = self._own_data[script.path]
            return digest([identity, script.source_hash, fingerprint])
        return digest([identity, script.source_hash])

    def train(self, changes: main.Hyp, seed: int) -> Record:
        how: Any = {"device": self.device, "precision": self.precision, "compile": self.compile}
        how |= {"seed": seed, "eval_every": 0, "verbose": False} | self._overrides(changes)
        script = self.script(changes)
        try:
            return script.call("train", self.data_for(changes), **how)[1]
        except main.Diverged as error:
            lost = {"diverged": str(error), "hyp": self.hyp(changes), "seed": seed}
            return lost | {"source_hash": script.source_hash}

    def _stands(self, changes: main.Hyp, record: Record | None) -> bool:
        """A score always does. A divergence does until the code is edited, which may mend it."""
        if record is None:
            return False
        if self.script(changes).module is main:  # a copy's runs are stored under its own hash
            knows_its_code = "source_hash" in record  # the first release's divergences do not
            if "diverged" in record and knows_its_code and main.by_other_code(record):
                return False
            self.notes.check_code(record)
        return True

    def look_up(self, jobs: Iterable[tuple[main.Hyp, int]]) -> list[bool]:
        """Which runs are stored. If other code made any, this says so."""
        return [self._stands(c, self.store.get(self.key(c, seed))) for c, seed in jobs]

    def one(self, changes: main.Hyp, seed: int) -> Record:
        stands = functools.partial(self._stands, changes)
        return self.store.once(self.key(changes, seed), lambda: self.train(changes, seed), stands)

    def many(self, label: str, settings: Sequence[main.Hyp], seeds: range) -> list[list[Record]]:
        """For each setting, its runs. Seed by seed, so that a study cut short is balanced."""
        jobs = [(changes, seed) for seed in seeds for changes in settings]
        keys = [self.key(*job) for job in main.counted(jobs, "Planning")]
        # `share_out` asks about every job first, so a warning comes before any training.
        self.store.share_out(
            label, keys, lambda i: self.look_up([jobs[i]])[0], lambda i: self.one(*jobs[i])
        )
        return [[self.one(changes, seed) for seed in seeds] for changes in settings]


@functools.cache
def warn_of_edit() -> None:
    """For scripts of your own; a `Runner` keeps its warnings in `notes`."""
    main.say(EDITED)


def outcome(records: Sequence[Record]) -> dict[str, Any]:
    finished = [record for record in records if "diverged" not in record]
    return {
        "seeds": [record["seed"] for record in records],
        "accuracies": [record["accuracy"] for record in finished],
        "diverged": len(records) - len(finished),
        "flops": finished[0]["flops"] if finished else None,
    }
