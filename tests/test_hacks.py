"""Ordinary edits and uses of the net and of `train` do what they say."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import main
from lab import common
from lab.fp16 import TensorCores
from tests.helpers import FLAGS, SMALL, one_line, train


def stock(recipe="speedy", change=lambda net: None):
    """A `make_model` of the usual net, after `change(net)`."""

    def make(channels, classes):
        net = main.SpeedyResNet(main.settings(recipe, **SMALL), channels, classes)
        change(net)
        return net

    return make


@pytest.fixture(scope="module", params=list(main.RECIPES))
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_its_head_the_net_gives_features(trained, dtype):
    net, x = copy.deepcopy(trained), torch.randn(4, 3, 32, 32, dtype=dtype)
    net.head = nn.Identity()
    torch.testing.assert_close(trained.head(net(x)) * net.logit_scale, trained(x))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lazy_layers_train(tiny, precision):
    lazy_head = stock(change=lambda net: setattr(net, "head", nn.LazyLinear(10)))
    for make in (lazy_head, lambda _, n: nn.Sequential(nn.Flatten(), nn.LazyLinear(n))):
        net = train(tiny, make_model=make, precision=precision)[0]
        assert list(net.parameters())[-2].grad.any()


@pytest.mark.parametrize(
    "option",
    [
        {"stride": (2, 2)},
        {"padding": (2, 2)},
        {"dilation": (2, 2)},
        {"padding_mode": "reflect"},
        {"bias": nn.Parameter(torch.ones(8))},
    ],
    ids=lambda option: next(iter(option)),
)
def test_conv_heeds_its_own_options_in_the_tuned_step_too(tiny, option):
    ((key, value),) = option.items()
    net = stock(change=lambda net: setattr(net.groups[0].conv1, key, value))(3, 10)
    conv = net.groups[0].conv1
    usual = nn.Conv2d(4, 8, 3, **{"padding": 1, "bias": False} | option | {"bias": key == "bias"})
    usual.load_state_dict(conv.state_dict())
    x = torch.randn(2, 4, 31, 31)
    torch.testing.assert_close(conv(x), usual(x))
    with main._swapped(main._swaps(net, {"trim"})):
        torch.testing.assert_close(main.plain_pool(conv(x)), main.plain_pool(usual(x)))


def test_hooks_fire_in_every_step_and_see_whole_maps(tiny):
    shapes, counts = [], []

    def change(net):
        for layer in (net.stem.projection, net.groups[0].conv1):
            layer.register_forward_hook(lambda _, x, y: shapes.append(tuple(y.shape[1:])))

    train(tiny, make_model=stock(change=change), callback=lambda _: counts.append(len(shapes)))
    assert set(np.diff(counts)) == {2} and set(shapes) == {(31, 31, 4), (8, 31, 31)}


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_trained_net_takes_half_precision_outside_autocast(trained, dtype):
    x = torch.randn(4, 3, 32, 32)
    half, full = trained(x.to(dtype)), trained(x)
    assert half.dtype == torch.float32 and (half - full).norm() < 0.05 * full.norm()


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.DataParallel])
def test_a_wrapped_net_trains_as_a_bare_one(tiny, recipe, wrap, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    wrapped = train(tiny, recipe, make_model=lambda *n: wrap(stock(recipe)(*n)), pnorm=True)[1]
    assert wrapped["whitened"]
    assert wrapped["logits"].equal(train(tiny, recipe, pnorm=True)[1]["logits"])


def test_the_record_says_when_nothing_was_whitened(tiny):
    own = {"make_model": lambda _, n: nn.Sequential(nn.Flatten(), nn.Linear(3072, n))}
    assert not train(tiny, **own)[1]["whitened"] and not train(tiny, whiten=False)[1]["whitened"]


def test_a_loaded_net_keeps_its_whitening(tiny, tmp_path, recipe):
    net, record = train(tiny, recipe)
    main.save_checkpoint(path := tmp_path / "net.pt", net, record)
    other = tiny._replace(train_images=tiny.train_images.transpose(2, 3) // 2)
    tuned = train(other, recipe, make_model=lambda *_: main.load_checkpoint(path)[0])[0]
    assert tuned.stem.filters.equal(net.stem.filters)
    assert not tuned.head.weight.equal(net.head.weight)


@pytest.mark.parametrize("look", [main.Run.test, lambda run: run.net.eval()])
def test_evaluating_in_a_callback_changes_nothing(tiny, recipe, look):
    assert train(tiny, recipe, callback=look)[1]["logits"].equal(train(tiny, recipe)[1]["logits"])


def test_a_whole_number_as_a_default_still_allows_fractions(monkeypatch):
    monkeypatch.setitem(main.hyp, "epochs", 1)
    assert main.settings("fast")["epochs"] == 12
    assert main.parse(["--epochs", "0.5"])[1] == {"epochs": 0.5}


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
    monkeypatch.setitem(main.hyp, "new", default)
    assert main.settings()["new"] == default
    assert (
        main.parse(["--new", text])[1] == common.parse_settings([f"new={text}"]) == {"new": value}
    )


def test_a_bad_tuple_is_one_line(monkeypatch, capsys):
    monkeypatch.setitem(main.hyp, "betas", (0.9, 0.99))
    assert main.main([*FLAGS, "--betas", "0.8,high"]) == 2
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
def test_grey_saved_as_rgb_is_learnt_as_grey_is(request, source):
    images, labels = (tensor[:2500] for tensor in request.getfixturevalue(source)[:2])
    grey, scores = images.float().mean(1, keepdim=True).byte(), []
    for x in (grey, grey.expand(-1, 3, -1, -1)):
        data = x[:1500], labels[:1500], x[1500:], labels[1500:]
        scores.append(train(data, "fast", width=16, batch_size=50, epochs=3)[1]["accuracy"])
    assert scores[1] > scores[0] - 0.05 > 0.35


@pytest.mark.cifar
def test_no_filter_of_cifar_is_blind(cifar):
    h, images = main.settings("fast"), cifar.train_images[::10]
    filters = main.whitening_filters(images, main.Scale.of(images), h["whiten_eps"], centre=False)
    assert main._without_blind(filters, h["whiten_eps"]).equal(filters)
