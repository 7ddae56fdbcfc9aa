import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.presets import RECIPES, SCRIPTS
from speedy_cifar.runs.scaling import for_script
from speedy_cifar.scripts import script_for

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"width": 8, "batch_size": 32, "epochs": 2, "mirror": True}
# With these, a batch shows the images of the set as they are.
STILL = {"translate": 0, "mirror": False, "cutmix": 0, "brightness": 0, "contrast": 0}
FLAGS = "--width 8 --batch-size 32 --epochs 2 --mirror --device cpu --precision fp32".split()

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def module_of(recipe="speedy"):
    """The script that runs a recipe, as the package has loaded it."""
    return sys.modules[script_for(recipe)[1].names["__name__"]]


def source_of(recipe="speedy"):
    return (ROOT / SCRIPTS[RECIPES[recipe].script]).read_text()


SCRIPT, FAST = module_of("speedy"), module_of("fast")


def train(data, recipe=None, **options):
    usual = SMALL | {"device": "cpu", "precision": "fp32", "verbose": False, "eval_every": 0}
    return sc.train(data, recipe, return_logits=True, **usual | options)


def alone(data, recipe="speedy", **changes):
    """For calling a script's own functions: its module, its `Data` and its `h`."""
    script = module_of(recipe)
    h = script.hyp | RECIPES[recipe].changes | SMALL | {"precision": "fp32"} | changes
    return script, for_script(script, data, "cpu")[0], h


def channels_last(tensor):
    return tensor.ndim == 4 and tensor.stride(1) == 1


def as_in(run, images):
    """Bytes, scaled as a callback's run has scaled its own."""
    mean, std = run.data.scale
    return (images - mean) / std


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def stock(recipe="speedy", change=lambda net: None):
    """A `make_model` of the usual net, after `change(net)`."""

    def make(channels, classes):
        net = module_of(recipe).SpeedyResNet(sc.settings(recipe, **SMALL), channels, classes)
        change(net)
        return net

    return make


def all_close(ours, exact, allowed):
    return all((a - b).norm() <= allowed * b.norm() for a, b in zip(ours, exact, strict=True))


def same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


class Watch(TorchDispatchMode):
    """Under it, an accelerated net runs as written."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, out))
        return out

    def inputs(self):
        return [(f.overloadpacket.__name__, tensors(a, k)) for f, a, k, _ in self.calls]


def edited(source, *edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def written(path, *edits, more="", recipe="speedy"):
    """An edited copy of a script. `more` goes after its recipe, where it can define names again."""
    path.write_text(
        edited(source_of(recipe), *edits, ("\n\ndef main() ->", f"\n{more}\n\ndef main() ->"))
    )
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


def small(wrap=lambda layer: layer):
    def make(channels, classes):
        body = wrap(nn.Conv2d(channels, 8, 3)), nn.BatchNorm2d(8), nn.AdaptiveMaxPool2d(1)
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(8, classes))

    return make


def damaged(record):
    """The record without each field in turn, and with a wrong type in it."""
    for field in record:
        yield {key: value for key, value in record.items() if key != field}
        for wrong in (None, "x", 1.5, [[]], {"width": "x"}):
            yield record | {field: wrong}


def command_on(data, *more, script=None):
    return main(["--data", str(data), *FLAGS, *map(str, more)], script)


def full_disk(monkeypatch):
    real = Path.write_bytes

    def write_bytes(path, content):
        real(path, content[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
