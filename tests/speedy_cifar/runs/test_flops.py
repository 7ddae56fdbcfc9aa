"""Counting a run's FLOPs, which must leave its net alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.runs import flops
from speedy_cifar.runs.records import read_results
from tests.helpers import FLAGS, same_weights, small, train


@pytest.mark.parametrize("name", ["spectral_norm", "weight_norm", "orthogonal"])
def test_a_parametrised_layer_is_counted_and_saved(tiny, tmp_path, name):
    make = small(getattr(parametrizations, name))
    net, record = train(tiny, make_model=make, lr=0.01)
    assert record["flops"] >= train(tiny, make_model=small(), lr=0.01)[1]["flops"] > 0
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    same_weights(sc.load_checkpoint(tmp_path / "net.pt", make)[0], net)


def test_a_count_that_fails_is_null_and_loses_nothing(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setattr(flops, "FlopCounterMode", None)
    assert main(["--data", tiny_file, *FLAGS, "--out", str(tmp_path)]) == 0
    (record,) = read_results(tmp_path / "results.jsonl", runs_only=True)
    assert record["flops"] is None and record["steps"] == 8


def test_nothing_changes_the_net_after_its_last_step(tiny, tmp_path):
    class Centred(nn.Linear):
        def __init__(self, channels, classes):
            super().__init__(channels, classes)
            self.centre = nn.Parameter(torch.zeros(channels), requires_grad=False)

        def forward(self, images):
            if self.training:
                self.centre.data.lerp_(images.mean((0, 2, 3)), 0.5)
            return super().forward(images.mean((2, 3)) - self.centre)

    seen = []
    net, record = train(tiny, make_model=Centred, callback=lambda r: seen.append(r.net.centre * 1))
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    assert net.centre.equal(seen[-1]) and not net.centre.equal(seen[-2])
