import numpy as np
import pytest
import torch

import main
from tests import pieces
from tests.helpers import finish, started

CIFAR = (50_000, 3, 32, 32)


def schedule(recipe="speedy", **overrides):
    return main.Schedule(main.settings(recipe, **overrides), CIFAR)


def blends(plan):
    return {n: d for n in range(1, plan.steps + 1) if (d := plan.ema_decay(n)) is not None}


@pytest.mark.parametrize("epochs, steps, rows", [(0.3, 14, 1), (2, 96, 2), (12.6, 605, 13)])
def test_fractional_epochs(epochs, steps, rows):
    plan = schedule(epochs=epochs)
    assert (plan.steps, plan.epochs, max(blends(plan))) == (steps, rows, steps)


def test_the_schedule_of_speedy():
    plan = schedule()
    cycle = np.interp(np.arange(605), [0, 0.23 * 605, 605], [0, 1, 0.05])
    np.testing.assert_allclose([plan.rate(step) for step in range(605)], cycle)
    assert [plan.cutmix(epoch) for epoch in range(13)] == [0] * 8 + [3] * 5
    expected = {n: 0.95**5 * (n / 605) ** 3 for n in range(100, 606, 5)}
    assert blends(plan) == pytest.approx(expected)


def test_the_schedule_of_the_record():
    plan = schedule(
        "fast", epochs=8.875, batch_size=1536, full_epochs=3, sample_share=2 / 3,
        start_scale=0.75, grow_until=0.676, ema_epochs=0.75,
    )  # fmt: skip
    line = np.maximum(1 - np.arange(284) / 272, 0.05)
    np.testing.assert_allclose([plan.rate(step) for step in range(284)], line, atol=1e-3)
    assert blends(plan) == dict.fromkeys(range(264, 285, 4), 0.7)
    shapes = [(plan.phase(step).batch, plan.phase(step).size[0]) for step in range(284)]
    assert shapes == [(1536, 24)] * 96 + [(1024, 28)] * 96 + [(1024, 32)] * 92


def test_eager_sgd_updates_all_its_weights_at_once(tiny):
    assert all(group["foreach"] for group in started(tiny).groups)


@pytest.mark.parametrize("update", [main.muon_update, main._stacked_muon_update])
def test_muon_orthogonalises_nesterovs_update(update):
    shapes = [(8, 4, 3, 3), (8, 8, 3, 3), (6, 4, 3, 3)]
    weights = [torch.randn(s).contiguous(memory_format=torch.channels_last) for s in shapes]
    plain, velocity = [w.clone() for w in weights], [0, 0, 0]
    muon = main.Muon(weights, torch.float32, lr=0.2, momentum=0.655, decay=0.01)
    muon.update = update
    for _ in range(3):
        for i, weight in enumerate(weights):
            weight.grad = 100 * torch.randn_like(weight)
            velocity[i] = 0.655 * velocity[i] + weight.grad
            update = pieces.newton_schulz((weight.grad + 0.655 * velocity[i]).flatten(1))
            plain[i] = (plain[i] - 0.2 * update.view(shapes[i])) * (1 - 0.2 * 0.01)
        muon.step()
    torch.testing.assert_close(weights, plain, atol=1e-4, rtol=1e-4)


def test_muon_rescales_often_and_then_rarely():
    weight, when = torch.randn(16, 4, 3, 3), []
    muon = main.Muon([weight], torch.float32, lr=0.2, momentum=0.6, decay=0)
    for step in range(284):
        weight.mul_(1.1)
        muon.rescale(step)
        when += [step] * bool(abs(weight.norm() - 4) < 1e-4)
    gaps = np.diff(when)
    assert gaps[0] == 2 and gaps[-1] >= 16 and (np.diff(gaps) >= 0).all()


def test_lookahead_overwrites_weights_and_statistics_in_place():
    net = main.SpeedyResNet(main.settings(width=8))
    addresses = [t.data_ptr() for t in net.state_dict().values()]
    ema = main.LookaheadEMA(net)
    for value, decay, expected in ((1, 0.9, 1), (5, 0.75, 2), (10, 0.5, 6)):
        for tensor in net.state_dict().values():
            tensor.fill_(value)
        ema.blend(decay)
        assert all((t == expected).all() for t in net.state_dict().values() if t.ndim)
    assert addresses == [t.data_ptr() for t in net.state_dict().values()]


def test_the_result_is_the_average_even_between_multiples(tiny):
    run = finish(started(tiny))
    assert run.step == 8
    final = {name: t for name, t in run.net.state_dict().items() if t.is_floating_point()}
    torch.testing.assert_close(final, run.ema.average, atol=0, rtol=0)


def test_a_fraction_of_an_epoch_is_no_harder_than_a_whole_one(tiny, monkeypatch):
    run = started(tiny, "fast", full_epochs=1, sample_share=0.5, epochs=2.25)
    counts, real = [], main.hard_examples
    monkeypatch.setattr(main, "hard_examples", lambda *a: counts.append(a[1]) or real(*a))
    assert finish(run).step == 9
    assert counts == [64, 64]
