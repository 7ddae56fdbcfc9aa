import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import main
from lab import cost

ROOT = Path(__file__).resolve().parents[1]
SOURCE = (ROOT / "main.py").read_text()
SMALL = {"width": 8, "batch_size": 32, "epochs": 2}
FLAGS = "--width 8 --batch-size 32 --epochs 2 --device cpu --precision fp32".split()

every_recipe = pytest.mark.parametrize("recipe", main.RECIPES)


def train(data, recipe="speedy", script=main, **options):
    usual = SMALL | {"device": "cpu", "precision": "fp32", "verbose": False, "eval_every": 0}
    return script.train(data, recipe, return_logits=True, **usual | options)


def started(data, recipe="speedy", dtype=torch.float32, compile=False, **overrides):
    torch.manual_seed(0)
    h = main.settings(recipe, **SMALL | overrides)
    run = main.Run(main.SpeedyResNet(h), data, h, dtype)
    run.warm_up(compile)
    run.start(0)
    return run


def finish(run):
    while run.step < run.schedule.steps:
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


def imported(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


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
