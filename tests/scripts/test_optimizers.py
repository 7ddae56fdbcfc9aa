import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from tests import oracles
from tests.helpers import FAST, SCRIPT, alone, module_of, stock, train

pytestmark = pytest.mark.stock


def schedule(monkeypatch, recipe="speedy", **changes):
    """With 48 steps an epoch: each one's share of the peak rate and its shape, and the blends."""
    script, images = module_of(recipe), torch.randn(48 * 6, 1, 16, 16)
    data = script.Data(images, torch.arange(len(images)) % 2, images, None, 2)
    h = script.hyp | {"batch_size": 6, "width": 2, "precision": "fp32"} | changes
    optimizers = script.make_optimizers(net := script.make_net(data, h), h)
    monkeypatch.setattr(script, "make_optimizers", lambda *_: optimizers)
    rates, shapes, blends = [], [], {}
    monkeypatch.setattr(script, "lookahead", lambda *given: blends.update({len(shapes): given[2]}))
    net.register_forward_pre_hook(lambda _, x: shapes.append((len(x[0]), x[0].shape[2])))
    for _ in script.train_steps(net, data, h):
        group = optimizers[0].param_groups[0]
        rates.append(group["lr"] / group["peak_lr"])
    return rates, shapes, blends


@pytest.mark.parametrize("epochs, steps", [(0.3, 14), (1, 48), (1.6, 77)])
def test_fractional_epochs(monkeypatch, epochs, steps):
    rates, _, blends = schedule(monkeypatch, epochs=epochs, ema_from=0.9)
    assert len(rates) == max(blends) == steps


def test_one_cycle_and_an_average_that_ramps_up(monkeypatch):
    cycle = {"epochs": 2.5, "warmup": 0.25, "final_lr_ratio": 0.1}
    average = {"ema_from": 0.4, "ema_every": 7, "ema_decay": 0.8, "ema_warmup": 2}
    rates, _, blends = schedule(monkeypatch, **cycle, **average)
    np.testing.assert_allclose(rates, np.interp(range(120), [0, 30, 120], [0, 1, 0.1]))
    assert blends == pytest.approx({n: 0.8 * (n / 120) ** 2 for n in [*range(49, 120, 7), 120]})


def test_a_fall_that_ends_early_while_batches_shrink_and_images_grow(monkeypatch):
    fall = {"epochs": 3, "decay_until": 0.5, "final_lr_ratio": 0.1}
    sizes = {"full_epochs": 1, "sample_share": 2 / 3, "start_scale": 0.75, "grow_until": 2 / 3}
    rates, shapes, _ = schedule(monkeypatch, "fast", **fall, **sizes)
    np.testing.assert_allclose(rates, np.interp(range(144), [0, 72], [1, 0.1]))
    assert shapes == [(6, 12)] * 48 + [(4, 14)] * 48 + [(4, 16)] * 48


def test_sgd_updates_all_its_weights_at_once(tiny):
    script, data, h = alone(tiny)
    (sgd,) = script.make_optimizers(script.make_net(data, h), h)
    assert all(group["foreach"] for group in sgd.param_groups)


def test_every_parameter_is_trained_and_only_batchnorms_biases_at_their_rate(recipe):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.LayerNorm(4))
    script, rates = module_of(recipe), {}
    for optimizer in script.make_optimizers(net, h := script.hyp):
        for group in optimizer.param_groups:
            rates |= dict.fromkeys(group["params"], group["lr"])
    expected = [h.get("muon_lr", h["lr"]), h["lr"], h["lr"], h["bias_lr"], *[h["lr"]] * 3]
    assert [rates[weight] for weight in net.parameters()] == expected


@pytest.mark.parametrize("loss_scale", [1, 4096])
def test_an_optimizer_sees_the_gradients_of_the_mean_loss(tiny, recipe, loss_scale, monkeypatch):
    script, data, h = alone(tiny, recipe, loss_scale=loss_scale, start_scale=1)
    net = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    criterion, seen = script.make_criterion(h), []
    watched = lambda *given: seen.append(given) or criterion(*given)  # noqa: E731
    monkeypatch.setattr(script, "make_criterion", lambda h: watched)
    next(script.train_steps(net, data, h))
    logits, targets = seen[0]
    smoothed = targets.lerp(torch.tensor(0.1), h["label_smoothing"])
    torch.testing.assert_close(net[1].bias.grad, (logits.softmax(1) - smoothed).mean(0))


def muon_of(weights, **changes):
    usual = dict(lr=0.2, momentum=0.655, weight_decay=0.01, rescale_gap=2, rescale_growth=18)
    orthogonalise = functools.partial(FAST.orthogonalise_layers, dtype=torch.float32)
    return FAST.Muon(weights, orthogonalise, **usual | changes)


def test_muon_orthogonalises_nesterovs_update_in_each_group():
    shapes, rates = [(8, 4, 3, 3), (8, 8, 3, 3), (8, 4, 3, 3), (6, 4, 3, 3)], [0.2, 0.2, 0.2, 0.1]
    weights = [torch.randn(s).contiguous(memory_format=torch.channels_last) for s in shapes]
    plain, velocity = [w.clone() for w in weights], [0] * 4
    groups = [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.1}]
    muon = muon_of(groups, rescale_gap=math.inf)
    for _ in range(3):
        for i, weight in enumerate(weights):
            weight.grad = 100 * torch.randn_like(weight)
            velocity[i] = 0.655 * velocity[i] + weight.grad
            update = oracles.newton_schulz((weight.grad + 0.655 * velocity[i]).flatten(1))
            plain[i] = (plain[i] - rates[i] * update.view(shapes[i])) * (1 - rates[i] * 0.01)
        muon.step()
    torch.testing.assert_close(weights, plain, atol=1e-4, rtol=1e-4)


def test_muon_goes_on_from_its_state_dict():
    weight, grads = torch.randn(8, 4, 3, 3), torch.randn(2, 8, 4, 3, 3)
    muon = muon_of([weight])
    weight.grad = grads[0]
    muon.step()
    resumed = muon_of([its_copy := weight.clone()])
    resumed.load_state_dict(copy.deepcopy(muon.state_dict()))
    weight.grad = its_copy.grad = grads[1]
    muon.step()  # this one rescales
    resumed.step()
    assert its_copy.equal(weight)


def test_muon_rescales_often_and_then_rarely_and_only_what_has_a_gradient():
    weight, frozen, when = torch.randn(16, 4, 3, 3), torch.ones(16, 4, 3, 3), []
    weight.grad = torch.ones_like(weight)
    muon = muon_of([weight, frozen], lr=0)
    for step in range(284):
        weight.mul_(1.1)
        muon.step()
        when += [step] * bool(abs(weight.norm() - 4) < 1e-4)
    gaps = np.diff(when)
    assert gaps[0] == 2 and gaps[-1] >= 16 and (np.diff(gaps) >= 0).all() and (frozen == 1).all()


def test_lookahead_overwrites_weights_and_statistics_in_place():
    net = sc.SpeedyResNet(sc.settings(width=8))
    addresses = [t.data_ptr() for t in net.state_dict().values()]
    average = {}
    for value, decay, expected in ((1, 0.9, 1), (5, 0.75, 2), (10, 0.5, 6)):
        for tensor in net.state_dict().values():
            tensor.fill_(value)
        SCRIPT.lookahead(net, average, decay)
        assert all((t == expected).all() for t in net.state_dict().values() if t.ndim)
    assert addresses == [t.data_ptr() for t in net.state_dict().values()]


def test_the_result_is_the_average_even_between_multiples(tiny, recipe):
    averages = []
    watch = {"callback": lambda run: averages.append(run.ema.average)}
    net, record = train(tiny, recipe, ema_from=0.5, ema_every=5, **watch)
    final = {name: t for name, t in net.state_dict().items() if t.is_floating_point()}
    assert record["steps"] == 8
    torch.testing.assert_close(final, averages[-1], atol=0, rtol=0)


def test_muon_trains_a_layer_that_starts_at_zero(tiny):
    def zeroed(net):
        net.groups[2].residual = True
        net.groups[2].conv2.weight.data.zero_()

    net, _ = train(tiny, "fast", make_model=stock("fast", zeroed), rate=lambda done: done > 0.3)
    assert 0 < net.groups[2].conv2.weight.norm() < math.inf
