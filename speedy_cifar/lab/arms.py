"""Reading the settings that a sweep compares from its command line."""

import argparse
import json
from pathlib import Path

from speedy_cifar.hyperparameters import defaults
from speedy_cifar.lab import common
from speedy_cifar.messages import BadInput, blame
from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import script_for


def words_of_arms(args: argparse.Namespace) -> list[list[str]]:
    return [args.a, *[args.b] * bool(args.b), *args.arm]


def _is_winner(word: str) -> bool:
    return word.startswith("winner=")


def winner_named(words: list[str]) -> str | None:
    return next((word.removeprefix("winner=") for word in words if _is_winner(word)), None)


def _winner(name: str, folder: Path) -> Hyp:
    """All the settings of a search's winner. `name` is the search's --name, or else its file."""
    answers = sorted(folder.glob("search-*.json"), key=lambda path: path.stat().st_mtime)
    for path in [Path(name)] if name.endswith(".json") else reversed(answers):
        with blame(path):
            answer = json.loads(path.read_bytes())
            if name in (answer.get("name"), str(path)):
                if not answer["winner"] or "shared" not in answer:
                    raise BadInput(f"{path} names no winner; search again, without --front")
                shared = {k: v for k, v in answer["shared"].items() if k != "validation"}
                return shared | answer["winner"]["settings"]
    raise BadInput(f"no search in {folder} has the name {name!r}; give one that --name")


def _choices(words: list[str], folder: Path) -> tuple[Hyp, list[str]]:
    """What these words say of the script and the recipe, and the KEY=VALUE pairs that are left."""
    files = [word for word in words if word.endswith(".py") and not _is_winner(word)]
    if len(files) > 1:
        raise BadInput(f"one setting has one script; to compare it, give --arm {files[1]}")
    chosen = _winner(name, folder) if (name := winner_named(words)) else {}
    chosen |= {"script": files[0].removeprefix("script=")} if files else {}
    pairs = dict(common.split_pair(w) for w in words if w not in files and not _is_winner(w))
    chosen |= {"recipe": pairs.pop("recipe")} if "recipe" in pairs else {}
    return chosen, [f"{key}={text}" for key, text in pairs.items()]


def parse_arms(args: argparse.Namespace) -> tuple[Hyp, list[Hyp]]:
    """The shared settings, and each arm's changes. Any may name a `script` or a `recipe`."""
    shared, shared_pairs = _choices(args.set, args.out)
    arms, contexts = [], []
    for words in words_of_arms(args):
        chosen, pairs = _choices(words, args.out)
        contexts.append(shared | chosen)
        arms.append(chosen | common.parse_settings(pairs, contexts[-1]))
    keys = [defaults(script_for(c.get("recipe"), c.get("script"))[1]) for c in contexts]
    for key, text in map(common.split_pair, shared_pairs):  # only one arm's script need have it
        context = next(
            (c for c, its in zip(contexts, keys, strict=True) if key in its), contexts[0]
        )
        shared[key] = common.parse_value(key, text, context)
    for words, arm in zip(words_of_arms(args), arms, strict=True):
        if winner_named(words):  # what its search had gives way to this command's --set
            own = [word.partition("=")[0].replace("-", "_") for word in words]
            for key in (shared.keys() & arm.keys()) - {"script", "recipe", *own}:
                arm[key] = shared[key]
    return {"validation": 0.1} | shared, arms
