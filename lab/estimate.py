"""Estimate a recipe's seconds on an A100, and show the estimate's error on published times."""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common, cost
from lab.peers import PUBLISHED

HEADINGS = ["steps", "PFLOP", "GB moved", "estimated s"]


def figures(h: main.Hyp) -> tuple[list[str], float]:
    """The cells under `HEADINGS`, and the estimate unrounded."""
    examples = round(cost.CIFAR10.train_examples * (1 - h["validation"]) * h["subset"])
    sizes = cost.CIFAR10._replace(train_examples=max(2, examples))  # a batch needs two
    totals = cost.count(cost.on_a_gpu(h), sizes=sizes)
    work = f"{totals['flops'] / 1e15:.3g}"
    moved = f"{totals['bytes'].total() / 1e9:.0f}"
    return [str(totals["steps"]), work, moved, f"{totals['estimate']:.2f}"], totals["estimate"]


def print_recipes(recipes: list[str], changes: main.Hyp) -> None:
    rows = [["recipe", *HEADINGS]]
    for recipe in recipes:
        cells, _ = figures(main.settings(recipe, **changes))
        rows.append([recipe, *cells])
    print("Estimates, not measurements: CIFAR-10 on an A100, in fp16, without --compile")
    print(common.as_text(rows))


def print_errors() -> None:
    rows = [["system", *HEADINGS, "their s", "error"]]
    for name, peer in PUBLISHED.items():
        cells, seconds = figures(main.settings(peer.recipe, **peer.changes))
        rows.append([name, *cells, f"{peer.seconds:g}", f"{seconds / peer.seconds - 1:+.0%}"])
    print("\nThe same estimate, against the times that others measured")
    print(common.as_text(rows))


def estimate(argv: Sequence[str] | None = None) -> None:
    parser = main.Parser(description=__doc__)
    add = parser.add_argument
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="keys of hyp, or recipe=NAME")
    changes = common.parse_settings(parser.parse_args(argv).set)
    recipes = [changes.pop("recipe")] if "recipe" in changes else list(main.RECIPES)
    print_recipes(recipes, changes)
    print_errors()


if __name__ == "__main__":
    common.run_command(estimate)
