"""Counting, probing and saving never harm a run's result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.runs import checkpoints, flops
from speedy_cifar.runs.records import read_results
from tests.helpers import FLAGS, same_weights, train


def small(wrap=lambda layer: layer):
    def make(channels, classes):
        body = wrap(nn.Conv2d(channels, 8, 3)), nn.BatchNorm2d(8), nn.AdaptiveMaxPool2d(1)
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(8, classes))

    return make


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


def test_a_seed_is_done_only_once_its_net_is_saved(tiny_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    words = ["--data", tiny_file, *FLAGS, "--out", str(tmp_path), "--resume"]
    words += ["--save", str(tmp_path / "net.pt")]
    with monkeypatch.context() as inside:
        inside.setattr(checkpoints, "write_whole", interrupt)
        assert main(words) == 130
    assert not read_results(tmp_path / "results.jsonl")
    assert main(words) == 0 and (tmp_path / "net.pt").exists()


def test_a_checkpoint_without_a_probe_says_so_when_it_is_saved(tiny, tmp_path, capsys):
    net, record = train(tiny, make_model=small(), lr=0.01)
    net.register_forward_pre_hook(lambda *_: 1 / 0)
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    assert "has no probe (division by zero)" in capsys.readouterr().err
    same_weights(sc.load_checkpoint(tmp_path / "net.pt", small())[0], net)


def test_an_exported_net_takes_bytes_as_bytes(tiny):
    net, record = train(tiny)
    expected = sc.predict(net, record, tiny.test_images, "cpu", tta=1)
    for images in (tiny.test_images, tiny.test_images / 255):
        torch.testing.assert_close(sc.export(net, record)(images), expected, atol=1e-4, rtol=1e-3)


def test_a_model_that_returns_a_tuple_gets_one_line(tiny):
    class TwoHeads(nn.Linear):
        def forward(self, images):
            logits = super().forward(images.mean((2, 3)))
            return (logits, logits) if self.training else logits

    with pytest.raises(sc.BadInput, match="returns a tuple"):
        train(tiny, make_model=TwoHeads)


def test_ones_own_optimizer_gets_true_gradients_in_the_layout_that_was_asked_for(tiny):
    def make_optimizer(net):
        assert all(weight.is_contiguous() for weight in net.parameters())
        return torch.optim.SGD(net.parameters(), lr=0.1)

    def check(run):
        targets = F.one_hot(tiny.train_labels[run.batch.ids], 10)
        errors.append((run.batch.logits.softmax(1) - targets).mean(0))
        torch.testing.assert_close(run.net[-1].bias.grad, errors[-1])

    errors, plain = [], {"label_smoothing": 0, "cutmix": 0, "channels_last": False}
    train(tiny, make_model=small(), make_optimizer=make_optimizer, callback=check, **plain)
    assert len(errors) == 8


@pytest.mark.parametrize("count", [2, 4])
def test_load_data_takes_the_tuples_that_train_takes(tiny, count):
    given = tuple(map(np.asarray, tiny[:count]))
    assert train(sc.load_data(given))[1]["logits"].equal(train(given)[1]["logits"])
