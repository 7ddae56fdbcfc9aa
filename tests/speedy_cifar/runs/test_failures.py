"""Runs that blow up, learn nothing or cannot be made."""

import pytest
import torch
from torch import nn

import speedy_cifar as sc
from speedy_cifar.runs.evaluation import failure
from tests.helpers import command_on, one_line, train


@pytest.mark.parametrize(
    "count, accuracy, words",
    [(18, 10 / 18, "too small to tell"), (18, 1 / 3, "too small"), (900, 0.34, "learnt nothing")],
)
def test_a_small_test_set_cannot_show_that_nothing_was_learnt(count, accuracy, words):
    record = {"accuracy": accuracy, "test_loss": 1, "split": "test", "own": ["make_optimizer"]}
    record["hyp"] = {}
    record |= {"steps": 100, "classes": list("abc")}
    assert words in failure(torch.arange(count) % 3, record)[1]


def test_a_run_that_blew_up_says_so_and_returns(tiny, capsys):
    def linear(channels, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, classes))

    record = train(tiny, make_model=linear, lr=512.0)[1]
    assert record["notes"] == capsys.readouterr().err.splitlines()
    assert "blew up" in record["notes"][0] and "Lower --lr" in record["notes"][0]


@pytest.mark.slow
def test_a_run_that_learnt_nothing_says_so_and_one_that_learnt_does_not(demo, capsys):
    def zero_head(channels, classes):  # a random head can beat chance before any training
        net = sc.SpeedyResNet(sc.settings(width=8), channels, classes)
        nn.init.zeros_(net.head.weight)
        return net

    short = {"subset": 0.2, "epochs": 1, "make_model": zero_head}
    (note,) = train(demo, rate=lambda done: 0, **short)[1]["notes"]
    assert "learnt nothing" in note and "--lr" in note and note in capsys.readouterr().err
    assert not train(demo, **short)[1]["notes"]


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--batch-size 1 --image-size 16", "--batch-size"),
        ("--batch-size 1 --image-size 20 --recipe fast", "--batch-size"),
        ("--epochs 1e8", "--epochs"),
        ("--width 640000", "--width"),
    ],
)
def test_a_run_that_cannot_be_made_is_one_line(tiny_file, capsys, words, cause):
    assert command_on(tiny_file, *words.split()) == 2
    assert one_line(capsys, cause).count("\n") == 1
