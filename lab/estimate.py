"""Estimate a recipe's seconds on an A100, and show the estimate's error on published times."""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common, cost
from lab.shared.peers import PUBLISHED
from lab.shared.stepper import CIFAR10
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import settings
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.scripts import script_for

HEADINGS = ["steps", "PFLOP", "GB moved", "launches a step", "estimated s"]


def figures(recipe: str, changes: Hyp) -> tuple[list[str], float]:
    """The cells under `HEADINGS`, and the estimate unrounded."""
    h = settings(recipe, **changes)
    examples = round(CIFAR10.train_examples * (1 - h["validation"]) * h["subset"])
    sizes = CIFAR10._replace(train_examples=max(2, examples))  # a batch needs two
    totals = cost.count(script_for(recipe)[1], h, sizes)
    work = f"{totals['flops'] / 1e15:.3g}"
    moved = f"{totals['bytes'] / 1e9:.0f}"
    launches = f"{totals['launches'] / totals['steps']:.0f}"
    seconds = totals["estimate"]
    return [str(totals["steps"]), work, moved, launches, f"{seconds:.2f}"], seconds


def print_recipes(recipes: list[str], changes: Hyp) -> None:
    rows = [["recipe", *HEADINGS]]
    for recipe in recipes:
        cells, _ = figures(recipe, changes)
        rows.append([recipe, *cells])
    print("Estimates, not measurements: CIFAR-10 on an A100, in fp16, without --compile")
    print(common.as_text(rows))


def print_errors() -> None:
    rows = [["system", *HEADINGS, "their s", "error"]]
    for name, peer in PUBLISHED.items():
        cells, seconds = figures(peer.recipe, peer.changes)
        rows.append([name, *cells, f"{peer.seconds:g}", f"{seconds / peer.seconds - 1:+.0%}"])
    print("\nThe same estimate, against the times that others measured")
    print(common.as_text(rows))


def estimate(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--set", **common.ADDS_UP, metavar="KEY=VALUE", help="keys of hyp, or recipe=NAME")
    pairs = parser.parse_args(argv).set
    named = dict(map(common.split_pair, pairs)).get("recipe")
    recipes = [named] if named else list(RECIPES)
    print_recipes(recipes, common.shared_settings(pairs, recipes))
    print_errors()


if __name__ == "__main__":
    common.run_command(estimate)
