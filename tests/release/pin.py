"""Write down what a release stores, for test_migrations.py to hold later code to.

python tests/release/pin.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT
"""

import contextlib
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


def write_set(path, side=20, classes=3):
    """Pixels from arithmetic alone, so that no library's random numbers can change them."""
    numbers = np.arange(60 * side * side * 3).reshape(60, side, side, 3)
    x, y = (numbers**2 % 65537 % 256).astype(np.uint8), np.arange(60) % classes
    np.savez(path, x_train=x[:48], y_train=y[:48], x_test=x[48:], y_test=y[48:])


def store_everything():
    """Run each command that stores anything, in the current folder."""
    from lab import bench, collect, dynamics, gpu, prune, sweep
    from speedy_cifar.command import main
    from speedy_cifar.presets import RECIPES

    write_set("set.npz")
    dynamics.record_run([*WHERE, *SET, "ema_every=4"])
    Path("results.jsonl").unlink()
    for recipe in RECIPES:
        assert not main([*WHERE, *FLAGS, "--recipe", recipe, "--save", f"{recipe}.pt"])
        assert not main([*WHERE, "--load", f"{recipe}.pt"])
    for question in QUESTIONS + MORE_QUESTIONS:
        sweep.sweep([*question.split(), *WHERE, *SET])
    prune.prune(PRUNING)
    collect.collect(COLLECTION)
    gpu.gpu([*WHERE, *SET, "--only", "fast runs", "--runs", "1"])
    write_set("peers.npz", side=32, classes=10)
    bench.bench([*WHERE, *SET, "--data", "peers.npz", "--peers", "--rounds", "1"])
    with contextlib.closing(sqlite3.connect("study.db")) as study:
        Path("study.sql").write_text("\n".join(study.iterdump()) + "\n")  # a tenth of the size


def pin(checkout, out):
    sys.path.insert(0, str(checkout))
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_everything()
        scratch = shutil.ignore_patterns(".*", "*.lock", "*.db")
        for name in ("set.npz", "peers.npz"):
            Path(name).unlink()  # the tests write them again
        shutil.copytree(".", out, ignore=scratch, dirs_exist_ok=True)


if __name__ == "__main__":
    pin(*(Path(word).resolve() for word in sys.argv[1:]))
