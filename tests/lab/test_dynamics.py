import math

import numpy as np
import pytest
import torch
from torch import nn

from lab import report
from lab.dynamics import Dynamics, effective_rank, record_run, separation
from speedy_cifar.lab.plots import MEASURES
from tests.helpers import train


def test_it_records_every_measure_and_changes_nothing(tiny, recipe):
    dynamics, options = Dynamics(probe=64), {"epochs": 5, "ema_from": 0.2}
    watched = train(tiny, recipe, callback=dynamics, **options)[1]
    assert watched["logits"].equal(train(tiny, recipe, **options)[1]["logits"])
    for measure in MEASURES:
        values = dynamics.samples[-1][measure].values()
        assert len(values) >= 4 and all(map(math.isfinite, values))
        assert min(values) > 0 or measure in ("dead_channels", "separation")


def test_the_measures_of_a_model_whose_truth_is_known(tiny):
    def make_model(channels, classes):
        conv = nn.Conv2d(channels, 4, 3)
        conv.bias.data[0] = -1000  # one channel in four is dead
        return nn.Sequential(conv, nn.ReLU(), nn.Flatten(), nn.Linear(3600, classes))

    def make_optimizer(net):
        return torch.optim.SGD(net.parameters(), lr=5e-3)

    own, dynamics = {"make_model": make_model, "make_optimizer": make_optimizer}, Dynamics()
    train(tiny, callback=dynamics, warmup=0, start_scale=1, final_lr_ratio=1, **own)
    (sample,) = dynamics.samples
    step = 5e-3 * sample["gradient_norm"]["0.weight"] / sample["weight_norm"]["0.weight"]
    assert sample["update_ratio"]["0.weight"] == pytest.approx(step, rel=1e-2)
    assert sample["dead_channels"] == {"0": 0.25}


def test_effective_rank_and_separation():
    three = torch.randn(5000, 3) @ torch.linalg.qr(torch.randn(16, 3))[0].T
    assert effective_rank(three + 7) == pytest.approx(3, abs=0.01)
    labels, noise = torch.randint(4, (2000,)), torch.randn(2000, 4)
    assert separation(noise + 20 * torch.eye(4)[labels], labels) == 1
    assert separation(noise, labels) == pytest.approx(0.25, abs=0.05)


def test_each_set_gets_its_own_file_even_with_20000_classes(tmp_path, capsys):
    x, y = np.random.default_rng(0).integers(0, 256, (40, 9, 9), np.uint8), np.arange(40) % 2
    for count in (2, 20_000):
        np.savez(tmp_path / "set.npz", x=x, y=y, classes=np.arange(count))
        where = ["--data", str(tmp_path / "set.npz"), "--out", str(tmp_path)]
        record_run([*where, "--set", "width=2", "batch_size=8", "epochs=2"])
    assert capsys.readouterr().err.count("confusion matrix is left out") == 1
    report.report([str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert page.count("Inside one run") == 2 and "Left out" not in page
