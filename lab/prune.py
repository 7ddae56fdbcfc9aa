"""Does pruning by collect.py's difficulty beat pruning at random? See docs/lab.md."""

from collections.abc import Sequence
from typing import Any

from speedy_cifar.command import Parser
from speedy_cifar.lab import common
from speedy_cifar.messages import show
from speedy_cifar.runs.records import digest

with common.lab_extra():
    from speedy_cifar.lab import stats, tables
    from speedy_cifar.lab.collection import Collection, add_options, random_rows
    from speedy_cifar.lab.runner import outcome
    from speedy_cifar.lab.scores import Array, top
    from speedy_cifar.lab.store import database_errors


def measure(collection: Collection, jobs: list[tuple[Array, int]]) -> list[dict[str, Any]]:
    """A record for each (rows, seed), made once for all commands and workers."""
    store = collection.store
    keys = [digest([collection.name, sorted(rows.tolist()), seed]) for rows, seed in jobs]

    def do(i: int) -> dict[str, Any]:
        return store.once(keys[i], lambda: collection.train(*jobs[i])[1])

    store.share_out("Pruned runs", keys, do)
    return [do(i) for i in range(len(jobs))]


def prune(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add_options(parser)
    add = parser.add_argument
    add("--keep", type=common.fraction, default=0.5, metavar="SHARE", help="of the training set")
    add("--drop", choices=["easiest", "hardest"], default="easiest", help="which images go")
    add("--pruned-runs", type=common.at_least(2, 1000), default=5, help="of each kind of pruning")
    args = parser.parse_args(argv)
    with database_errors():
        collection = Collection(args)
        difficulty = collection.fill()["difficulty"]
        count, kept = len(difficulty), round(args.keep * len(difficulty))
        chosen = top(difficulty if args.drop == "easiest" else -difficulty, kept)
        jobs: list[tuple[Array, int]] = []
        for seed in range(args.seed + 10**6, args.seed + 10**6 + args.pruned_runs):  # fresh ones
            jobs += (random_rows(count, kept, seed), seed), (chosen, seed)
        records = measure(collection, jobs)
    at_random = {"settings": {"keep": args.keep, "drop": "at random"}, **outcome(records[0::2])}
    by_score = {"settings": {"keep": args.keep, "drop": args.drop}, **outcome(records[1::2])}
    pair = stats.paired(at_random["accuracies"], by_score["accuracies"])
    answer = {
        "setting": collection.setting,
        "sides": [at_random, by_score],
        **pair,
        "paired": [pair],
        "question": digest([collection.name, args.seed, args.runs, args.keep, args.drop]),
        "size": [args.pruned_runs],
    }
    path = common.save_answer(args.out, "prune", answer["question"][:8], answer)
    rows, conclusion = tables.prune(answer)
    show(collection.setting, common.as_text(rows), conclusion)
    show(f"Saved as {path}")


if __name__ == "__main__":
    common.run_command(prune)
