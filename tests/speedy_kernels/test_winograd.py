"""The faster CPU convolution gives PyTorch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import speedy_cifar as sc
from speedy_cifar.data.arrays import make_data
from speedy_kernels import accelerate, convolution, winograd
from tests.helpers import all_close, alone


def maps(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def values_and_gradients(x, weight, padding, method=None, pool=1):
    if method:
        (y,) = convolution.convolve(x, weight, padding, method)
    else:
        y = F.conv2d(x, weight, padding=padding)
    y = F.max_pool2d(y, pool)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, [t for t in (x, weight) if t.requires_grad], grad)


@pytest.fixture
def calls(monkeypatch):
    """Small convolutions take the path too, in several chunks; this lists the size of each pass."""
    monkeypatch.setattr(convolution, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(convolution, "FEWEST_IMAGES", 2)
    monkeypatch.setattr(winograd, "CHUNK", 1500)
    seen, tiles = [], winograd.tiles
    monkeypatch.setattr(winograd, "tiles", lambda *a: seen.append(a[1]) or tiles(*a))
    return seen


@pytest.mark.parametrize("size", [(3, 3), (7, 7), (8, 8), (15, 15), (16, 5), (4, 31)])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("for_x", [True, False])
def test_it_equals_the_direct_sum_in_fp64(calls, size, padding, for_x):
    x = maps(5, 6, *size).requires_grad_(for_x)
    weight = torch.randn(4, 6, 3, 3, requires_grad=True)
    ours = values_and_gradients(x, weight, padding, "winograd")
    assert len(calls) == 2
    assert all_close(ours, values_and_gradients(x.double(), weight.double(), padding), 1e-4)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in ours)


def test_only_what_a_pool_drops_is_skipped(calls):
    x, weight = maps(3, 6, 15, 8).requires_grad_(), maps(4, 6, 3, 3).requires_grad_()
    ours = values_and_gradients(x, weight, 1, "winograd", pool=2)
    assert calls == [[15, 8], [14, 8]]
    assert all_close(ours, values_and_gradients(x, weight, 1, pool=2), 1e-4)


def test_a_gradient_of_zero_on_a_single_pixel_gives_zero(calls):
    x, weight = maps(3, 6, 3, 3).requires_grad_(), maps(4, 6, 3, 3).requires_grad_()
    (0 * convolution.convolve(x, weight, 0, "winograd")[0]).sum().backward()
    assert calls == [[1, 1], [0, 0]]
    assert not x.grad.any() and not weight.grad.any()


FORMS = [{"stride": 2}, {"dilation": 2}, {"padding": (1, 0)}, {"padding": 2}, {"groups": 2}]
FORMS += [{"bias": True}, {"padding": "same"}, {"padding": "valid"}]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_only_a_plain_convolution_is_swapped(calls, forget_programs, form):
    net = nn.Sequential(nn.Conv2d(6, 4, 3, **{"bias": False} | form), nn.ReLU(inplace=True))
    forward, x = accelerate(net), maps(2, 6, 8, 8)
    torch.testing.assert_close(forward(x), net(x), atol=1e-4, rtol=1e-4)
    assert forward.report.used("winograd") == isinstance(form.get("padding"), str) == bool(calls)


def test_second_derivatives_and_gradients_for_each_image_still_work(calls, forget_programs):
    def derivatives(forward):
        each = torch.vmap(torch.func.grad(lambda x: forward(x).square().mean()))(x[:, None])
        (slope,) = torch.autograd.grad(forward(x).square().mean(), x, create_graph=True)
        return *torch.autograd.grad(slope.square().sum(), net.weight), each

    x, net = maps(4, 6, 8, 8).requires_grad_(), nn.Conv2d(6, 4, 3, padding=1, bias=False)
    assert all_close(derivatives(accelerate(net)), derivatives(net), 1e-3) and calls


def test_with_no_convolution_to_swap_a_cpu_gets_the_net_itself(monkeypatch):
    monkeypatch.setattr(convolution, "has_amx", lambda: False)
    narrow, wide = nn.Conv2d(8, 8, 3), nn.Conv2d(64, 64, 3)
    assert accelerate(narrow) is narrow and accelerate(wide, winograd=False) is wide
    assert accelerate(wide.to("meta")) is wide  # as on an Apple GPU


@pytest.mark.parametrize("images, in_bf16", [(2, False), (64, True)])
def test_a_call_that_cannot_gain_never_reaches_dynamo(monkeypatch, images, in_bf16):
    monkeypatch.setattr(convolution, "has_amx", lambda: False)
    monkeypatch.setattr("speedy_kernels.frontend._compiled", None)
    with torch.autocast("cpu", enabled=in_bf16):
        assert len(accelerate(nn.Conv2d(64, 64, 3))(maps(images, 64, 3, 3))) == images


SMALL = dict(width=8, epochs=1, batch_size=32, warmup=0.0, start_scale=1.0, tta=1)
ON_CPU = dict(device="cpu", precision="fp32", verbose=False)


@pytest.fixture
def data(calls, monkeypatch, forget_programs):
    monkeypatch.setattr(winograd, "CHUNK", 2**22)
    return make_data(torch.rand(64, 3, 16, 16), torch.arange(64) % 2)


def test_a_run_takes_it_by_default_and_learns_and_counts_the_same(calls, data):
    _, plain = sc.train(data, winograd=False, **SMALL, **ON_CPU)
    assert not calls
    _, ours = sc.train(data, **SMALL, **ON_CPU)
    assert calls and not ours["notes"]
    assert ours["flops"] == plain["flops"]
    assert ours["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-3)


def test_a_script_takes_it_with_no_flag(calls, data):
    script, scaled, h = alone(data, **SMALL)
    script.speedrun(scaled, **h)
    assert calls
