import subprocess
import sys
from pathlib import Path

import torch

import main

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"width": 8, "batch_size": 32, "epochs": 2}
FLAGS = "--width 8 --batch-size 32 --epochs 2 --device cpu --precision fp32".split()


def train(data, recipe="speedy", **options):
    usual = SMALL | {"device": "cpu", "precision": "fp32", "verbose": False, "eval_every": 0}
    return main.train(data, recipe, return_logits=True, **usual | options)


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
