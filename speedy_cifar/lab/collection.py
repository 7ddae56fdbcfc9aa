"""Many runs on random parts of one set, with each run's logits for every image."""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speedy_cifar import BadInput, predict, settings, train
from speedy_cifar.data.selection import Images
from speedy_cifar.data.sets import Data
from speedy_cifar.data.splits import keys_of
from speedy_cifar.files_read import are_unchanged
from speedy_cifar.hyperparameters import describe, refuse_idle
from speedy_cifar.lab import common
from speedy_cifar.lab.scores import Array, image_scores
from speedy_cifar.lab.store import Store
from speedy_cifar.messages import blame, escaped
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.runs.device import choose_device
from speedy_cifar.runs.plan import plan
from speedy_cifar.runs.records import digest, identity
from speedy_cifar.scripts import Script, script_for


def corrupted(labels: Tensor, share: float, classes: int) -> Tensor:
    """`share` of the labels, each changed to another class at random; the same ones every time."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    shifts = torch.zeros_like(labels)
    shifts[rows] = torch.from_numpy(rng.integers(1, classes, len(rows)))
    return (labels + shifts) % classes


def random_rows(count: int, kept: int, seed: int) -> Array:
    return np.random.default_rng([seed, 1]).permutation(count)[:kept]  # not `corrupted`'s stream


def write_arrays(path: Path, **arrays: Any) -> None:
    np.savez(file := io.BytesIO(), format=common.FORMAT, **arrays)
    write_whole(path, file.getvalue())


def _have_same_files(folder: Path, script: Script) -> bool:
    """Whether the user's files that these runs read are as they were."""
    for path in folder.glob("run-*.npz"):
        with blame(path), np.load(path) as run:
            if not are_unchanged(json.loads(str(run.get("files", "{}"))), script.folder):
                return False
    return True


class Collection:
    """The runs of one setting on one set, in a folder of their own."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, changes = args, common.parse_settings(args.set)
        self.recipe, script = script_for(changes.get("recipe"))
        device = common.own_device(args.device)
        precision = choose_device(device, args.precision)[1]
        self.where: Any = {"device": device, "precision": precision}
        self.store, given = Store(args.out, args.storage), common.load_announced(args, script)
        overrides = {key: value for key, value in changes.items() if key != "recipe"}
        refuse_idle(overrides, [settings(self.recipe, **overrides)])
        self.h, images, _ = plan(given, self.recipe, script, overrides)
        self._choose_images(images)
        # The stored arrays follow the set's rows, so another order is another collection.
        rows: list[Any] = [images.id, self.train_ids.tolist(), self.test_ids.tolist()]
        rows += [str(keys_of(*self.data[:2])), str(keys_of(*self.data[2:4]))]
        run = identity(script.source_hash, rows, self.h, precision, seed=0)
        self.name = digest([run, args.share, args.corrupt])[:8]
        while not _have_same_files(args.out / f"collect-{self.name}", script):
            self.name = digest(self.name)[:8]
        self.folder = args.out / f"collect-{self.name}"
        self.folder.mkdir(exist_ok=True)
        self.seeds = range(args.seed, args.seed + args.runs)
        words = changes | {"share": args.share, "corrupt": args.corrupt}
        self.setting = f"{escaped(given.name)}, {describe(words)}, {precision}, {args.runs} runs"

    def _choose_images(self, images: Images) -> None:
        """Split first and corrupt after, so that the labels that are scored on stay clean."""
        split = images.data
        self.train_ids, order = images.trained.sort()
        self.test_ids, test_order = images.scored.sort()
        paths = images.paths
        self.paths = [paths[row] if paths else f"row {row}" for row in self.train_ids.tolist()]
        self.clean_labels = split.train_labels[order]
        labels = corrupted(self.clean_labels, self.args.corrupt, len(split.classes))
        test = split.test_images[test_order], split.test_labels[test_order]
        self.data = Data(split.train_images[order], labels, *test, split.classes, split.name)

    def train(self, rows: Array, seed: int) -> tuple[torch.nn.Module, dict[str, Any]]:
        how = self.h | self.where | {"validation": 0.0, "subset": 1.0}  # those are applied already
        how |= {"compile": self.args.compile, "eval_every": 0, "verbose": False}
        return train(self.data, self.recipe, seed=seed, indices=rows, **how)

    def _path(self, seed: int) -> Path:
        return self.folder / f"run-{seed}.npz"

    def _make(self, seed: int) -> None:
        count = len(self.train_ids)
        rows = random_rows(count, round(self.args.share * count), seed)
        net, record = self.train(rows, seed)
        write_arrays(
            self._path(seed),
            seen=np.isin(np.arange(count), rows),
            train_logits=predict(net, record, self.data.train_images, **self.where).numpy(),
            test_logits=predict(net, record, self.data.test_images, **self.where).numpy(),
            accuracy=record["accuracy"],
            source_hash=str(record["source_hash"]),
            files=json.dumps(record["files"]),
        )

    def read(self, seed: int) -> dict[str, Array]:
        with blame(self._path(seed)), np.load(self._path(seed)) as file:
            if file["format"] > common.FORMAT:
                raise BadInput(f"{self._path(seed)} is in a newer format; update speedy-cifar")
            run = {key: file[key] for key in ("seen", "train_logits", "accuracy")}
            count, classes = len(self.train_ids), len(self.data.classes)
            if (run["seen"].shape, run["train_logits"].shape) != ((count,), (count, classes)):
                raise ValueError("its arrays are not of this set")
        return run

    def fill(self) -> dict[str, Array]:
        """Make the runs that are missing, with any other workers. Returns the images' scores."""
        write_arrays(
            self.folder / "set.npz",
            train_ids=self.train_ids,
            train_paths=self.paths,
            train_labels=self.data.train_labels,
            clean_labels=self.clean_labels,
            test_ids=self.test_ids,
            test_labels=self.data.test_labels,
            classes=self.data.classes,
        )
        seeds = self.seeds
        jobs = [f"{self.name} {seed}" for seed in seeds]
        self.store.share_out(
            "Runs", jobs, lambda i: self._make(seeds[i]), lambda i: self._path(seeds[i]).exists()
        )
        return image_scores(map(self.read, seeds), self.data.train_labels.numpy())


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_run_options(parser)
    common.add_study_options(parser)
    add = parser.add_argument
    add("--runs", type=common.at_least(2, common.MOST_RUNS), default=10, help="runs to collect")
    add("--share", type=common.fraction, default=0.5, help="of the set, drawn anew for each run")
    add("--corrupt", type=common.fraction, default=0.0, metavar="SHARE", help="of labels to spoil")
