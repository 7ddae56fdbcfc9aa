"""Ordinary edits and uses of the net and of `train` do what they say."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from lab.fp16 import TensorCores
from speedy_cifar.command import main, parse
from speedy_cifar.lab import common
from speedy_cifar.presets import RECIPES
from speedy_cifar.scripts import script_of
from tests.helpers import (
    FLAGS,
    SCRIPT,
    alone,
    one_line,
    stock,
    train,
)


@pytest.fixture(scope="module", params=list(RECIPES))
def trained(tiny, request):
    return train(tiny, request.param)[0]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_stock_layers_train_in_half_precision(tiny, recipe, precision):
    def change(net):
        net.groups[0].conv2 = nn.Conv2d(8, 8, 3, padding=1)
        net.groups[1].activation = nn.PReLU()

    with TensorCores():
        net, record = train(tiny, recipe, make_model=stock(recipe, change), precision=precision)
    assert net.groups[1].activation.weight != 0.25 and net.groups[0].conv2.weight.grad.any()
    assert not record["notes"]


def test_without_its_head_the_net_gives_features(trained):
    net, x = copy.deepcopy(trained), torch.randn(4, 3, 32, 32)
    net.head = nn.Identity()
    net.logit_scale = 1
    torch.testing.assert_close(trained.head(net(x)) * trained.logit_scale, trained(x))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lazy_layers_train(tiny, precision):
    lazy_head = stock(change=lambda net: setattr(net, "head", nn.LazyLinear(10)))
    for make in (lazy_head, lambda _, n: nn.Sequential(nn.Flatten(), nn.LazyLinear(n))):
        net = train(tiny, make_model=make, precision=precision)[0]
        assert list(net.parameters())[-2].grad.any()


def test_hooks_fire_in_every_step_and_see_whole_maps(tiny):
    shapes, counts = [], []

    def change(net):
        for layer in (net.groups[1], net.groups[0].conv1):
            layer.register_forward_hook(lambda _, x, y: shapes.append(tuple(y.shape[1:])))

    own = {"make_model": stock(change=change), "callback": lambda _: counts.append(len(shapes))}
    train(tiny, start_scale=1, **own)
    assert set(np.diff(counts)) == {2} and (8, 31, 31) in shapes


def test_the_trained_net_has_per_example_gradients(trained):
    def first_logit(weights, image):
        return torch.func.functional_call(trained, weights, image[None])[0, 0]

    weights, x = dict(trained.named_parameters()), torch.randn(3, 3, 32, 32)
    each = torch.func.vmap(torch.func.grad(first_logit), (None, 0))(weights, x)
    name = "groups.0.conv1.weight"
    (expected,) = torch.autograd.grad(trained(x[1:2])[0, 0], weights[name])
    torch.testing.assert_close(each[name][1], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_trained_net_can_be_traced_and_pickled(trained):
    x, file = torch.randn(3, 3, 32, 32), io.BytesIO()
    torch.jit.save(torch.jit.trace(trained, x[:2]), file)
    for again in (torch.jit.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(trained))):
        torch.testing.assert_close(again(x), trained(x))


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.DataParallel])
def test_a_wrapped_net_trains_as_a_bare_one(tiny, recipe, wrap, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    wrapped = train(tiny, recipe, make_model=lambda *n: wrap(stock(recipe)(*n)))[1]
    assert wrapped["whitened"]
    assert wrapped["logits"].equal(train(tiny, recipe)[1]["logits"])


def test_the_record_says_when_nothing_was_whitened(tiny):
    own = {"make_model": lambda _, n: nn.Sequential(nn.Flatten(), nn.Linear(3072, n))}
    assert not train(tiny, **own)[1]["whitened"] and not train(tiny, whiten=False)[1]["whitened"]


def test_a_loaded_net_keeps_its_whitening(tiny, tmp_path, recipe):
    net, record = train(tiny, recipe)
    sc.save_checkpoint(path := tmp_path / "net.pt", net, record)
    other = tiny._replace(train_images=tiny.train_images.transpose(2, 3) // 2)
    tuned = train(other, recipe, make_model=lambda *_: sc.load_checkpoint(path)[0])[0]
    assert tuned.whiten.weight.equal(net.whiten.weight)
    assert not tuned.head.weight.equal(net.head.weight)


@pytest.mark.parametrize("look", [lambda run: run.test(), lambda run: run.net.eval()])
def test_evaluating_in_a_callback_changes_nothing(tiny, recipe, look):
    assert train(tiny, recipe, callback=look)[1]["logits"].equal(train(tiny, recipe)[1]["logits"])


def test_a_whole_number_as_a_default_still_allows_fractions(monkeypatch):
    monkeypatch.setitem(SCRIPT.hyp, "epochs", 1)
    assert sc.settings("hlb")["epochs"] == RECIPES["hlb"].changes["epochs"]
    assert parse(["--epochs", "0.5"], script_of())[1] == {"epochs": 0.5}


@pytest.mark.parametrize(
    "default, text, value",
    [
        ((0.9, 0.99), "0.8,0.9", (0.8, 0.9)),
        ((1, 2), "(-3, 4, 5)", (-3, 4, 5)),
        (("a",), "b,cd", ("b", "cd")),
        (-1.0, "-2e-3", -0.002),
        (-1, "3", 3),
        (1, "0.5", 0.5),
        (None, "4", 4),
        ("x", "12", "12"),
    ],
)
def test_a_new_setting_is_a_flag_of_its_own_kind(monkeypatch, default, text, value):
    monkeypatch.setitem(SCRIPT.hyp, "new", default)
    assert sc.settings()["new"] == default
    assert (
        parse(["--new", text], script_of())[1]
        == common.parse_settings([f"new={text}"])
        == {"new": value}
    )


def test_a_bad_tuple_is_one_line(monkeypatch, capsys):
    monkeypatch.setitem(SCRIPT.hyp, "betas", (0.9, 0.99))
    assert main([*FLAGS, "--betas", "0.8,high"]) == 2
    one_line(capsys, "--betas", "0.8,high")


def test_training_leaves_the_callers_random_state_alone(tiny):
    before = torch.get_rng_state()
    train(tiny, seed=5)
    assert torch.get_rng_state().equal(before)


def test_a_numpy_integer_is_a_seed(tiny):
    record = train(tiny, seed=np.int64(3), width=np.int32(8))[1]
    assert type(record["seed"]) is int and record["logits"].equal(train(tiny, seed=3)[1]["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["demo", pytest.param("cifar", marks=pytest.mark.cifar)])
def test_grey_saved_as_rgb_is_learnt_as_grey_is(request, recipe, source):
    images, labels = (tensor[:2500] for tensor in request.getfixturevalue(source)[:2])
    grey, scores = images.float().mean(1, keepdim=True).byte(), []
    for x in (grey, grey.expand(-1, 3, -1, -1)):
        data = x[:1500], labels[:1500], x[1500:], labels[1500:]
        runs = [train(data, recipe, width=16, batch_size=50, epochs=3, seed=s) for s in range(3)]
        scores.append(np.mean([record["accuracy"] for _, record in runs]))  # seeds differ by 0.05
    assert scores[1] > scores[0] - 0.05 > 0.35


@pytest.mark.cifar
def test_no_filter_of_cifar_is_blind(cifar, recipe):
    script, data, h = alone(cifar, recipe)
    assert torch.linalg.matrix_rank(script.whitening(data.train_images, h).flatten(1)) == 12
