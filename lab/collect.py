"""Train many runs, keep their logits for every image, and score each image. See docs/lab.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speedy_cifar.command import Parser
from speedy_cifar.data.arrays import rescaled
from speedy_cifar.lab import common
from speedy_cifar.lab.exports import as_csv
from speedy_cifar.messages import show
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.runs.records import digest

with common.lab_extra():
    from speedy_cifar.lab import tables
    from speedy_cifar.lab.collection import Collection, add_options, write_arrays
    from speedy_cifar.lab.scores import Array, top
    from speedy_cifar.lab.store import database_errors

SHOWN = 24  # images in each of the report's galleries
RANKINGS = ("difficulty", "suspicion", "memorisation")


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
                "pixels": rescaled(image[None], size)[0].permute(1, 2, 0).tolist(),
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
        "question": digest([collection.name, collection.seeds.start]),
        "size": [len(collection.seeds)],
    }


def write_suspects(path: Path, collection: Collection, scores: dict[str, Array]) -> int:
    """The images whose rival is likelier than their label, worst first. Returns how many."""
    classes, labels = collection.data.classes, collection.data.train_labels
    places = top(scores["suspicion"], int((scores["suspicion"] > 0).sum())).tolist()
    rows: list[Any] = [["path", "label", "rival", "suspicion"]]
    for place in places:
        cells = collection.paths[place], classes[labels[place]], classes[scores["rival"][place]]
        rows.append([*cells, round(float(scores["suspicion"][place]), 3)])
    write_whole(path, as_csv(rows))
    return len(places)


def collect(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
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
    show(collection.setting, tables.collection(answer))
    show(f"Saved as {path}; every image's scores are in {table}")
    show(f"{count:,} labels are suspect: {suspects}")


if __name__ == "__main__":
    common.run_command(collect)
