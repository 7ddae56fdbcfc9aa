"""`--recipe hlb` against its oracle, which shares no code with main.py."""

import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.presets import RECIPES
from tests import hlb_oracle as oracle
from tests.helpers import SCRIPT

pytestmark = pytest.mark.stock


@pytest.fixture
def in_fp64():
    """In fp32 a last bit can change which value wins a maximum, and the gap then grows."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def state(net):
    return [tensor.clone() for tensor in net.state_dict().values()]


def both(monkeypatch, count, width, batch_size):
    """Images, their labels, and main.py's settings, at a size that the oracle then has too."""
    monkeypatch.setattr(oracle, "hyp", oracle.hyp | {"width": width, "batch_size": batch_size})
    h = SCRIPT.hyp | RECIPES["hlb"].changes | {"width": width, "batch_size": batch_size}
    h["weight_decay"] *= batch_size / 1024  # the original's decay is for each image
    return torch.randn(count, 3, 32, 32), torch.arange(count) % 10, h | {"precision": "fp32"}


def test_every_step_and_the_tta_are_the_oracles(monkeypatch, in_fp64):
    """With CIFAR's 48 steps an epoch, so that the whole schedule is the real one."""
    images, labels, h = both(monkeypatch, 48 * 4 + 1, width=2, batch_size=4)
    theirs, steps = oracle.Net(images), []
    ours = SCRIPT.make_net(data := SCRIPT.Data(images, labels, images, labels, 10), h)
    for tensor, start in zip(ours.state_dict().values(), state(theirs), strict=True):
        tensor.copy_(start)

    def batches(*arguments, real=oracle.batches):
        for x, targets in real(*arguments):
            steps.append((state(theirs), x, targets.double()))
            yield steps[-1][1:]

    monkeypatch.setattr(oracle, "batches", batches)
    oracle.train(theirs, images, labels)
    assert len(steps) == 605

    def loader(data, h, real=SCRIPT.batches):
        for (ids, _, own_targets), (before, x, targets) in zip(real(data, h), steps, strict=True):
            torch.testing.assert_close(state(ours), before, atol=1e-8, rtol=1e-8)
            # So narrow a net is chaotic: left alone, a last bit grows to 1e-4 within 100 steps.
            torch._foreach_copy_(list(ours.state_dict().values()), before)
            is_mixed = [bool((each.amax(1) < 1).any()) for each in (own_targets, targets)]
            mixed.append(is_mixed)
            yield ids, x, targets

    mixed = []
    monkeypatch.setattr(SCRIPT, "batches", loader)
    list(SCRIPT.train_steps(ours, data, h))
    torch.testing.assert_close(state(ours), state(theirs), atol=1e-8, rtol=1e-8)
    torch.testing.assert_close(SCRIPT.predict(ours, images, h), oracle.predict(theirs, images))
    assert [side.index(True) for side in zip(*mixed, strict=True)] == [384, 384]


def test_a_new_net_has_the_oracles_whitening_and_start(monkeypatch, demo):
    _, labels, h = both(monkeypatch, 1200, width=32, batch_size=8)
    images = (demo.train_images[:1200] - 128.0) / 60
    theirs = state(oracle.Net(images))
    ours = state(SCRIPT.make_net(SCRIPT.Data(images, labels, images, labels, 10), h))
    # An eigenvector's sign is arbitrary; this product does not depend on it.
    a, b = (net[0].flatten(1) for net in (ours, theirs))
    torch.testing.assert_close(a.T @ a, b.T @ b, atol=0.01, rtol=0.01)
    for mine, expected in zip(ours[1:], theirs[1:], strict=True):
        assert (mine == 1).equal(expected == 1) and (mine == 0).equal(expected == 0)
        assert 0.8 <= (1e-9 + mine.float().norm()) / (1e-9 + expected.float().norm()) <= 1.25


def test_it_has_the_oracles_size_and_mirrors_by_chance():
    h = sc.settings("hlb")
    assert all(h[key] == oracle.hyp[key] for key in ("width", "batch_size", "translate", "cutmix"))
    assert h["mirror"] and not h["alternate_mirror"]
