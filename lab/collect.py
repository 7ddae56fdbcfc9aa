"""Train many runs, keep their logits for every image, and score each image. See docs/lab.md."""

import argparse
import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common

with common.lab_extra():
    from lab import tables
    from lab.scores import Array, image_scores, top
    from lab.store import Store, database_errors

SHOWN = 24  # images in each of the report's galleries
RANKINGS = ("difficulty", "suspicion", "memorisation")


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
    main._write_whole(path, file.getvalue())


class Collection:
    """The runs of one setting on one set, in a folder of their own."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, changes = args, common.parse_settings(args.set)
        self.recipe = changes.get("recipe", "speedy")
        device = common.own_device(args.device)
        precision = main.choose_device(device, args.precision)[1]
        self.where: Any = {"device": device, "precision": precision}
        self.store = Store(args.out, args.storage)
        self._overrides = {key: value for key, value in changes.items() if key != "recipe"}

        def has_runs(data: main.Data) -> bool:
            return (args.out / f"collect-{self._take(data)}").exists()

        begun = any(args.out.glob("collect-*/set.npz"))
        given = common.load_data(args, is_theirs=has_runs if begun else None)
        common.announce(given)
        self.name = self._take(given)
        self.folder = args.out / f"collect-{self.name}"
        self.folder.mkdir(exist_ok=True)
        self.seeds = range(args.seed, args.seed + args.runs)
        self.notes = common.Notes()
        words = changes | {"share": args.share, "corrupt": args.corrupt}
        self.setting = f"{given.name}, {common.describe(words)}, {precision}, {args.runs} runs"

    def _take(self, given: main.Data) -> str:
        """Choose the settings and images for this set. Returns the collection's name."""
        self.h = main.settings_for(given, self.recipe, self._overrides)
        images = main.identify(given, self.h)
        self._choose_images(images)
        identity = main.identity("", self.h, self.where["precision"], seed=0)
        # The stored arrays follow the set's rows, so another order is another collection.
        by_content = (self.train_ids, images.trained), (self.test_ids, images.scored_by_content)
        orders = [torch.searchsorted(ids, in_order).tolist() for ids, in_order in by_content]
        rows = [orders, self.train_ids.tolist(), self.test_ids.tolist()]
        return common.digest([images.id, rows, identity, self.args.share, self.args.corrupt])[:8]

    def _choose_images(self, images: main.Images) -> None:
        """Split first and corrupt after, so that the labels that are scored on stay clean."""
        split = images.data
        self.train_ids, order = images.trained.sort()
        self.test_ids, test_order = images.scored.sort()
        paths = images.paths
        self.paths = [paths[row] if paths else f"row {row}" for row in self.train_ids.tolist()]
        self.clean_labels = split.train_labels[order]
        labels = corrupted(self.clean_labels, self.args.corrupt, len(split.classes))
        test = split.test_images[test_order], split.test_labels[test_order]
        self.data = main.Data(split.train_images[order], labels, *test, split.classes, split.name)

    def train(self, rows: Array, seed: int) -> tuple[torch.nn.Module, dict[str, Any]]:
        how = self.h | self.where | {"validation": 0.0, "subset": 1.0}  # those are applied already
        how |= {"compile": self.args.compile, "eval_every": 0, "verbose": False}
        return main.train(self.data, self.recipe, seed=seed, indices=rows, **how)

    def _path(self, seed: int) -> Path:
        return self.folder / f"run-{seed}.npz"

    def _make(self, seed: int) -> None:
        count = len(self.train_ids)
        rows = random_rows(count, round(self.args.share * count), seed)
        net, record = self.train(rows, seed)
        write_arrays(
            self._path(seed),
            seen=np.isin(np.arange(count), rows),
            train_logits=main.predict(net, record, self.data.train_images, **self.where).numpy(),
            test_logits=main.predict(net, record, self.data.test_images, **self.where).numpy(),
            accuracy=record["accuracy"],
            source_hash=str(record["source_hash"]),
        )

    def read(self, seed: int) -> dict[str, Array]:
        with main.blame(self._path(seed)), np.load(self._path(seed)) as file:
            if file["format"] > common.FORMAT:
                raise main.BadInput(f"{self._path(seed)} is in a newer format; update speedy-cifar")
            run = {key: file[key] for key in ("seen", "train_logits", "accuracy", "source_hash")}
            count, classes = len(self.train_ids), len(self.data.classes)
            if (run["seen"].shape, run["train_logits"].shape) != ((count,), (count, classes)):
                raise ValueError("its arrays are not of this set")
        return run

    def note_edit(self, source_hash: object) -> None:
        self.notes.check_code({"source_hash": source_hash})

    def _done(self, seed: int) -> bool:
        if exists := self._path(seed).exists():
            self.note_edit(self.read(seed)["source_hash"])
        return exists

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
            "Runs", jobs, lambda i: self._done(seeds[i]), lambda i: self._make(seeds[i])
        )
        return image_scores(map(self.read, seeds), self.data.train_labels.numpy())


def gallery(collection: Collection, scores: dict[str, Array], places: Array) -> list[Any]:
    data, shown = collection.data, []
    for place in places.tolist():
        image = data.train_images[place, :3]
        image = image if len(image) == 3 else image[:1].expand(3, -1, -1)
        size = tuple(min(side, 48) for side in image.shape[1:])
        shown.append(
            {
                "id": int(collection.train_ids[place]),
                "label": data.classes[data.train_labels[place]],
                "rival": data.classes[scores["rival"][place]],
                "pixels": main.rescaled(image[None], size)[0].permute(1, 2, 0).tolist(),
            }
        )
    return shown


def answer_of(collection: Collection, scores: dict[str, Array]) -> dict[str, Any]:
    wrong = (collection.data.train_labels != collection.clean_labels).numpy()
    count = int(wrong.sum())
    ranked = [name for name in RANKINGS if count and not np.isnan(scores[name]).all()]
    suspects = top(scores["suspicion"], SHOWN)
    return {
        "setting": collection.setting,
        "accuracies": [float(collection.read(seed)["accuracy"]) for seed in collection.seeds],
        "corrupted": count,
        "found": {name: float(wrong[top(scores[name], count)].mean()) for name in ranked},
        "hardest": gallery(collection, scores, top(scores["difficulty"], SHOWN)),
        "mislabelled": gallery(collection, scores, suspects[scores["suspicion"][suspects] > 0]),
        "notes": collection.notes,
        "question": common.digest([collection.name, collection.seeds.start]),
        "size": [len(collection.seeds)],
    }


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_suspects(path: Path, collection: Collection, scores: dict[str, Array]) -> int:
    """The images whose rival is likelier than their label, worst first. Returns how many."""
    classes, labels = collection.data.classes, collection.data.train_labels
    places = top(scores["suspicion"], int((scores["suspicion"] > 0).sum())).tolist()
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["path", "label", "rival", "suspicion"])
    for place in places:
        cells = collection.paths[place], classes[labels[place]], classes[scores["rival"][place]]
        writer.writerow([*map(_as_text, cells), round(float(scores["suspicion"][place]), 3)])
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    main._write_whole(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))
    return len(places)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_run_options(parser)
    common.add_study_options(parser)
    add = parser.add_argument
    add("--runs", type=common.at_least(2, common.MOST_RUNS), default=10, help="runs to collect")
    add("--share", type=share, default=0.5, help="of the training set, drawn anew for each run")
    add("--corrupt", type=share, default=0.0, metavar="SHARE", help="of labels to make wrong")


def collect(argv: Sequence[str] | None = None) -> None:
    parser = main.Parser(description=__doc__)
    add_options(parser)
    args = parser.parse_args(argv)
    with database_errors():
        collection = Collection(args)
        scores = collection.fill()
    answer = answer_of(collection, scores)
    seeds = f"{collection.seeds[0]}-{collection.seeds[-1]}"
    table = collection.folder / f"scores-{seeds}.npz"
    suspects = collection.folder / f"suspects-{seeds}.csv"
    count = write_suspects(suspects, collection, scores)
    write_arrays(table, ids=collection.train_ids, **scores)
    path = common.save_answer(args.out, "collect", collection.name, answer)
    print(collection.setting, tables.collection(answer), *collection.notes, sep="\n")
    print(f"Saved as {path}; every image's scores are in {table}")
    print(f"{count:,} labels are suspect: {suspects}")


if __name__ == "__main__":
    common.run_command(collect)
