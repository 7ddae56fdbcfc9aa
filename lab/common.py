"""What the lab's commands share: their options, their exit status and their JSON files."""

import argparse
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

import main

FORMAT = 1  # of the lab's JSON files and of its table of runs


@contextlib.contextmanager
def lab_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is missing; install the lab with: pip install ".[lab]"')


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="as for main.py")
    add("--image-size", type=int, default=0, metavar="N", help="as for main.py")
    add("--device", default="auto", help="as for main.py; under torchrun, each worker's own GPU")
    add("--precision", default="auto", choices=["auto", *main.PRECISIONS])
    add("--compile", action="store_true", help="as for main.py")
    add("--seed", type=at_least(0), default=0, help="the first seed")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="keys of hyp, or recipe=NAME")


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def own_device(name: str) -> str:
    if name in ("auto", "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


def split_pair(pair: str) -> tuple[str, str]:
    key, equals, text = pair.partition("=")
    if not equals:
        raise main.BadInput(f"{pair!r} is not of the form KEY=VALUE")
    return key.replace("-", "_"), text


def parse_value(key: str, text: str) -> Any:
    """`text` as the type that `hyp` has for `key`, checked."""
    value = main.read_setting(text, main.hyp.get(key, ""))
    return main.settings(**{key: value}).get(key, value)  # `recipe` is checked, but is no key


def parse_settings(pairs: Iterable[str]) -> main.Hyp:
    return {key: parse_value(key, text) for key, text in map(split_pair, pairs)}


def describe(settings: main.Hyp) -> str:
    words = (f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())
    return " ".join(words) or "defaults"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    part = path.with_name(f".{path.name}.{os.urandom(4).hex()}")  # workers may write at once
    part.write_text(json.dumps({"format": FORMAT, "kind": kind, **content}), encoding="utf-8")
    part.replace(path)


def run_command(command: Callable[[], None]) -> NoReturn:
    """Exit as main.py does: one line for an error, with the same statuses."""
    sys.exit(main.exit_status(command))


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
