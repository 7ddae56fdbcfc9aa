import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import speedy_cifar as sc
from lab.shared import cost
from speedy_cifar.recipes.numbers import RECIPES
from speedy_cifar.runs.assembly import new_run
from speedy_cifar.scripts import script_of
from speedy_cifar.speed.tuned import Tuned

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = importlib.import_module("speedy_cifar.stock")  # main.py, as the package has loaded it
SOURCE = (ROOT / "main.py").read_text()
SMALL = {"width": 8, "batch_size": 32, "epochs": 2, "mirror": True}
FLAGS = "--width 8 --batch-size 32 --epochs 2 --mirror --device cpu --precision fp32".split()

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def train(data, recipe="speedy", **options):
    usual = SMALL | {"device": "cpu", "precision": "fp32", "verbose": False, "eval_every": 0}
    return sc.train(data, recipe, return_logits=True, **usual | options)


def started(data, recipe="speedy", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    run = new_run(script_of(), data, sc.settings(recipe, **SMALL | overrides), dtype)
    if isinstance(run, Tuned):
        run.warm_up()
    run.start(0)
    return run


def stock(recipe="speedy", change=lambda net: None):
    """A `make_model` of the usual net, after `change(net)`."""

    def make(channels, classes):
        net = sc.SpeedyResNet(sc.settings(recipe, **SMALL), channels, classes)
        change(net)
        return net

    return make


def all_close(ours, exact, allowed):
    return all((a - b).norm() <= allowed * b.norm() for a, b in zip(ours, exact, strict=True))


def same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


def finish(run):
    while run.step < run.steps:
        list(run.epoch())
    return run


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, out))
        return out

    def inputs(self):
        return [(f.overloadpacket.__name__, cost.tensors(a, k)) for f, a, k, _ in self.calls]


def edited(source, *edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def written(path, *edits, more=""):
    """An edited copy of main.py. `more` goes after its recipe, where it can define names again."""
    path.write_text(edited(SOURCE, *edits, ("\n\ndef main() ->", f"\n{more}\n\ndef main() ->")))
    return path


def documented_edits():
    """Each section of docs/hacking.md that has diffs, as its (old, new) pairs."""
    edits = {}
    for section in (ROOT / "docs/hacking.md").read_text().split("\n## ")[1:]:
        for diff in re.findall(r"(?s)```diff\n(.*?)```", section):
            lines = diff.splitlines(keepends=True)
            pair = ["".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"]
            edits.setdefault(section.partition("\n")[0], []).append(pair)
    return edits


def python(*args, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT} | options)


def one_line(capsys, *words):
    """Standard error ends in one line of error, which has all of `words`."""
    error = capsys.readouterr().err
    assert "Traceback" not in error and error.count("error: ") == 1, error
    last = error.splitlines()[-1]
    assert last.startswith("error: ") and all(str(word) in last for word in words), error
    return error
