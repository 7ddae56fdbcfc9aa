"""What the lab's commands share: their options, their exit status and their JSON files."""

import argparse
import contextlib
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock

import main

FORMAT = 1  # of the lab's JSON files and of its table of runs
MOST_RUNS = 100_000  # of one question; each is looked up before any is made
LAST_SEED = 2**63 - 10**7  # a search goes on to twice its seed, and PyTorch takes 64 bits
EDITED = "Some stored runs are from before main.py was edited; a new --out starts afresh."


class Notes(list[str]):
    """Warnings for a stored answer. Each is also said, once."""

    def add(self, message: str) -> None:
        if message not in self:
            self.append(message)
            main.say(message)

    def check_code(self, record: dict[str, Any]) -> None:
        if main.by_other_code(record):
            self.add(EDITED)


@contextlib.contextmanager
def lab_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is missing; install the lab with: pip install ".[lab]"')


def add_run_options(parser: argparse.ArgumentParser, scripts: bool = False) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="as for main.py")
    add("--labels", metavar="NAME", help="as for main.py")
    add("--image-size", type=int, default=0, metavar="N", help="as for main.py")
    add("--device", default="auto", help="as for main.py; under torchrun, each worker's own GPU")
    add("--precision", default="auto", choices=["auto", *main.PRECISIONS])
    add("--compile", action="store_true", help="as for main.py")
    add("--seed", type=at_least(0, LAST_SEED), default=0, help="the first seed")
    shared = "keys of hyp, or recipe=NAME" + ", or FILE.py: an edited copy of main.py" * scripts
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help=shared)


def at_least(least: int, most: float = math.inf) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}")
        return int(text)

    return count


def add_study_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/study"), metavar="DIR")
    add("--storage", metavar="URL", help="PostgreSQL, in place of DIR/study.db")


def own_device(name: str) -> str:
    if name in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


def load_data(args: argparse.Namespace, **stored: Any) -> main.Data:
    """With `records` or `is_theirs`, a study that a release began keeps its reading of the set."""
    labels = getattr(args, "labels", None)
    return main.load_as_stored(args.data, args.image_size, labels=labels, **stored)


def announce(data: main.Data) -> None:
    """The lab's runs are quiet, so say here what was read."""
    sizes = f"{len(data.train_labels):,} training and {len(data.test_labels):,} test images"
    main.say(f"{data.name}, {sizes} | {main._first_classes(data.classes)}")
    if source := getattr(data, "labels_from", None):
        main.say(f"Labels from {source}")


def split_pair(pair: str) -> tuple[str, str]:
    key, equals, text = pair.partition("=")
    if not equals:
        raise main.BadInput(f"{pair!r} is not of the form KEY=VALUE")
    return key.replace("-", "_"), text


def parse_value(key: str, text: str, script: Any = main) -> Any:
    """`text` as the type that the script's `hyp` has for `key`, checked."""
    value = main.read_setting(text, script.hyp.get(key, ""))
    try:
        return script.settings(**{key: value}).get(key, value)  # `recipe` is checked, but is no key
    except script.BadInput as error:
        raise main.BadInput(str(error)) from error


def parse_settings(pairs: Iterable[str], script: Any = main) -> main.Hyp:
    return {key: parse_value(key, text, script) for key, text in map(split_pair, pairs)}


def describe(settings: main.Hyp) -> str:
    words = (f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())
    return " ".join(words) or "defaults"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    main._write_whole(path, json.dumps({"format": FORMAT, "kind": kind, **content}).encode())


def _supersedes(answer: dict[str, Any], path: Path) -> bool:
    try:
        old = json.loads(path.read_bytes())
        if "question" not in old:  # the first release did not store it
            new = json.loads(json.dumps(answer))
            return all(new[key] == old[key] for key in old.keys() - {"format", "kind"})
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
        with main._unbreakable_output():
            command()

    sys.exit(main.exit_status(even_if_nobody_reads))


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
