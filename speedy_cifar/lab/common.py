"""What the lab's commands share: their options, their exit status and their JSON files."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock

from speedy_cifar import BadInput, load_data
from speedy_cifar.command import exit_status, read_setting, unbreakable_output
from speedy_cifar.data.sets import Data, first_classes
from speedy_cifar.hyperparameters import defaults, full_settings
from speedy_cifar.messages import escaped, say
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.runs.device import PRECISIONS
from speedy_cifar.scripts import Script, script_for

FORMAT = 1  # of the lab's JSON files and of its table of runs
ADDS_UP: Any = {"nargs": "+", "action": "extend", "default": []}  # if the flag is given twice
SET_HELP = "keys of hyp, or recipe=NAME, or FILE.py: an edited copy of either script"
MOST_RUNS = 100_000  # of one question; each is looked up before any is made
LAST_SEED = 2**63 - 10**7  # a search goes on to twice its seed, and PyTorch takes 64 bits


@contextlib.contextmanager
def lab_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        way_out = 'install speedy-cifar with its extra, as in pip install -e ".[lab]"'
        sys.exit(f"error: {error.name} is missing; {way_out}")


def add_run_options(parser: argparse.ArgumentParser, scripts: bool = False) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="as for main.py")
    add("--labels", metavar="NAME", help="as for main.py")
    add("--image-size", type=int, default=0, metavar="N", help="as for main.py")
    add("--device", default="auto", help="as for main.py; under torchrun, each worker's own GPU")
    add("--precision", default="auto", choices=["auto", *PRECISIONS])
    add("--compile", action="store_true", help="as for main.py")
    add("--seed", type=at_least(0, LAST_SEED), default=0, help="the first seed")
    shared = SET_HELP if scripts else "keys of hyp, or recipe=NAME"
    add("--set", **ADDS_UP, metavar="KEY=VALUE", help=shared)


def at_least(least: int, most: float = math.inf) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}")
        return int(text)

    return count


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def add_study_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out", type=Path, default=Path("runs/study"), metavar="DIR", help="by default, runs/study"
    )
    add("--storage", metavar="URL", help="PostgreSQL, in place of DIR/study.db")


def own_device(name: str) -> str:
    if name in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


def load_announced(args: argparse.Namespace, script: Any = None) -> Data:
    """The lab's runs are quiet, so say here what was read."""
    data = load_data(args.data, args.image_size, labels=args.labels, script=script)
    sizes = f"{len(data.train_labels):,} training and {len(data.test_labels):,} test images"
    say(escaped(f"{data.name}, {sizes} | {first_classes(data.classes)}"))
    if data.labels_from:
        say(f"Labels from {data.labels_from}")
    return data


def split_pair(pair: str) -> tuple[str, str]:
    key, equals, text = pair.partition("=")
    if not equals:
        raise BadInput(f"{pair!r} is not of the form KEY=VALUE")
    return key.replace("-", "_"), text


def parse_value(key: str, text: str, chosen: Hyp) -> Any:
    """`text` as a value of `key`, checked. `chosen` may name the `recipe` and the `script`."""
    recipe, script = script_for(chosen.get("recipe"), chosen.get("script"))
    value = read_setting(text, defaults(script).get(key, ""))
    return full_settings(recipe, script, {key: value})[key]


def parse_settings(pairs: Iterable[str], shared: Hyp | None = None) -> Hyp:
    """The recipe among them, or that of `shared`, decides which keys there are."""
    texts = dict(map(split_pair, pairs))
    recipe = {"recipe": texts.pop("recipe")} if "recipe" in texts else {}
    chosen = (shared or {}) | recipe
    script_for(chosen.get("recipe"), chosen.get("script"))
    return recipe | {key: parse_value(key, text, chosen) for key, text in texts.items()}


def scripts_and_changes(
    words: Sequence[str], recipes: Iterable[str] | None = None, usual: Iterable[str] = RECIPES
) -> tuple[dict[str, Script], Hyp]:
    """The script of each recipe, and the changes that all must take, from the words of --set.

    A recipe or an edited copy among those words takes the place of the `usual` recipes.
    """
    files = [word.removeprefix("script=") for word in words if word.endswith(".py")]
    if len(files) > 1:
        raise BadInput(f"--set takes one script, and not also {files[1]}")
    texts = dict(split_pair(word) for word in words if not word.endswith(".py"))
    named, file = texts.pop("recipe", None), next(iter(files), None)
    chosen = [named] if named or (file and not recipes) else recipes or usual
    scripts = dict(script_for(recipe, file) for recipe in chosen)
    for recipe, script in scripts.items():
        context = {"recipe": recipe, "script": script}
        changes = {key: parse_value(key, text, context) for key, text in texts.items()}
    return scripts, changes


def whitening_filters(weights: dict[str, Any]) -> list[Any] | None:
    """Those of a script's net among these weights, without fast.py's negated copies."""
    found = [tensor for name, tensor in weights.items() if name.endswith("whiten.weight")]
    return found[0][: found[0][0].numel()].tolist() if found else None


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": FORMAT, "kind": kind, **content}).encode())


def _supersedes(answer: dict[str, Any], path: Path) -> bool:
    try:
        old = json.loads(path.read_bytes())
        larger = all(now >= then for now, then in zip(answer["size"], old["size"], strict=True))
        return old["question"] == answer["question"] and larger
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def save_answer(folder: Path, kind: str, name: str, answer: dict[str, Any]) -> Path:
    """It replaces only an answer to the same `question` whose `size`, in runs, was no greater."""
    with FileLock(folder / ".answers.lock"):
        path, number = folder / f"{kind}-{name}.json", 1
        while path.exists() and not _supersedes(answer, path):
            number += 1
            path = folder / f"{kind}-{name}-{number}.json"
        write_json(path, kind, answer)
    return path


def run_command(command: Callable[[], None]) -> NoReturn:
    """Exit as main.py does: one line for an error, with the same statuses."""

    def even_if_nobody_reads() -> None:
        with unbreakable_output():
            command()

    sys.exit(exit_status(even_if_nobody_reads))


def as_text(rows: list[list[str]]) -> str:
    rows = [[*map(escaped, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
