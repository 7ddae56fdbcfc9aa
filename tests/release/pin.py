"""Write down what a release offers and stores, for tests/test_release.py to hold later code to.

python tests/release/pin.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np

SMALL = {"width": 4, "widen_second": 1, "widen_third": 1, "batch_size": 16, "epochs": 2}
FLAGS = [word for key, n in SMALL.items() for word in ("--" + key.replace("_", "-"), str(n))]
WHERE = "--data set.npz --device cpu --precision fp32 --out .".split()
SET = ["--set", *(f"{key}={n}" for key, n in SMALL.items())]
QUESTIONS = [
    "compare --b lr=1e9 loss_scale=1e9 weight_decay=1e9 --runs 2",  # the second side diverges
    "search --space lr=1e-4:1e-2:log --trials 2 --finalists 1 --runs 2",
]
MORE_QUESTIONS = [
    "ablate --tricks tta --runs 2",
    "exchange --epochs 1 2 4 --runs 2 --target 0.3",
    "search --space epochs=1,2 --trials 2 --finalists 1 --runs 2 --front seconds",
]
COLLECTION = [*WHERE, "--runs", "2", "--corrupt", "0.25", *SET]
PRUNING = [*COLLECTION, "--pruned-runs", "2"]
COMMANDS = {
    "main.main": [[]],
    "lab.bench.bench": [[]],
    "lab.collect.collect": [[]],
    "lab.core.core": [[]],
    "lab.dynamics.record_run": [[]],
    "lab.estimate.estimate": [[]],
    "lab.gpu.gpu": [[]],
    "lab.prune.prune": [[]],
    "lab.standings.draw": [[]],
    "lab.sweep.sweep": [["compare"], ["ablate"], ["exchange"], ["search"]],
}


def write_set(path):
    """Pixels from arithmetic alone, so that no library's random numbers can change them."""
    numbers = np.arange(60 * 20 * 20 * 3).reshape(60, 20, 20, 3)
    x, y = (numbers**2 % 65537 % 256).astype(np.uint8), np.arange(60) % 3
    np.savez(path, x_train=x[:48], y_train=y[:48], x_test=x[48:], y_test=y[48:])


def parameters(function):
    """Each as `kind name` or `kind name=default`."""

    def shown(default):
        """Without the path of a module, or the address of a function."""
        return re.sub(r" (from '.*'|at 0x\w+)>", ">", repr(default))

    found = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + f"={shown(p.default)}" * (p.default is not p.empty)
        for p in found
    ]


def interface(module):
    """The parameters of each public function, class and method; null for a constant or property."""
    found, source = dict.fromkeys(getattr(module, "__all__", ())), inspect.getsource(module)
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        if getattr(value, "__module__", None) != module.__name__ or not callable(value):
            if re.search(rf"(?m)^(\w+, )*{name}(, \w+)*(: .*)? = ", source):
                found[name] = None
        elif not inspect.isclass(value):
            found[name] = parameters(value)
        else:
            found[name] = None if issubclass(value, Exception) else parameters(value)
            for method in (method for method in vars(value) if not method.startswith("_")):
                if inspect.isfunction(function := getattr(value, method)):
                    found[f"{name}.{method}"] = parameters(function)
                elif isinstance(function, property):
                    found[f"{name}.{method}"] = None
    return found


def flags(command, words):
    module, _, function = command.rpartition(".")
    text = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        getattr(importlib.import_module(module), function)([*words, "--help"])
    text.seek(0)
    return re.findall(r"(?m)^  (--[\w-]+)", text.read())


def offered(checkout):
    """For each module, its interface."""
    files = [*checkout.glob("lab/[a-z]*.py"), *checkout.glob("speedy_formats/[a-z]*.py")]
    modules = ["main", "speedy_formats", *sorted(f"{f.parent.name}.{f.stem}" for f in files)]
    return {name: interface(importlib.import_module(name)) for name in modules}


def store_everything():
    """Run each command that stores anything, in the current folder."""
    import main
    from lab import dynamics, gpu, prune, sweep

    write_set("set.npz")
    dynamics.record_run([*WHERE, *SET, "ema_every=4"])
    Path("results.jsonl").unlink()
    for recipe in main.RECIPES:
        assert not main.main([*WHERE, *FLAGS, "--recipe", recipe, "--save", f"{recipe}.pt"])
    for question in QUESTIONS + MORE_QUESTIONS:
        sweep.sweep([*question.split(), *WHERE, *SET])
    prune.prune(PRUNING)
    prune.collect.collect(COLLECTION)
    gpu.gpu([*WHERE, *SET, "--only", "fast eager", "--runs", "1"])
    with contextlib.closing(sqlite3.connect("study.db")) as study:
        Path("study.sql").write_text("\n".join(study.iterdump()) + "\n")  # a tenth of the size


def pin(checkout, out):
    sys.path.insert(0, str(checkout))
    out.mkdir(exist_ok=True)
    options = {" ".join([c, *w]): flags(c, w) for c, forms in COMMANDS.items() for w in forms}
    for name, content in (("interface", offered(checkout)), ("flags", options)):
        (out / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_everything()
        scratch = shutil.ignore_patterns(".*", "*.lock", "*.db")
        Path("set.npz").unlink()  # the tests write it again
        shutil.copytree(".", out, ignore=scratch, dirs_exist_ok=True)


if __name__ == "__main__":
    pin(*(Path(word).resolve() for word in sys.argv[1:]))
