"""The faster CPU convolution gives PyTorch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from speedy_cifar.data.arrays import make_data
from speedy_cifar.speed import cpu, winograd
from tests.helpers import all_close, alone


def maps(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def values_and_gradients(x, weight, pool=1, **form):
    y = F.max_pool2d(F.conv2d(x, weight, **form), pool)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    learning = [t for t in (x, weight, form.get("bias")) if t is not None and t.requires_grad]
    return y, *torch.autograd.grad(y, learning, grad)


@pytest.fixture
def calls(monkeypatch):
    """Small convolutions take the path too, in several chunks; this lists the size of each pass."""
    torch.manual_seed(0)
    monkeypatch.setattr(cpu, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(cpu, "FEWEST_IMAGES", 2)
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
    with cpu.Winograd():
        ours = values_and_gradients(x, weight, padding=padding)
    exact = values_and_gradients(x.double(), weight.double(), padding=padding)
    assert len(calls) == 2
    assert all_close(ours, exact, 1e-4)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in ours)


def test_only_what_a_pool_drops_is_skipped(calls):
    x, weight = maps(3, 6, 15, 8).requires_grad_(), maps(4, 6, 3, 3).requires_grad_()
    with cpu.Winograd():
        ours = values_and_gradients(x, weight, pool=2, padding=1)
    assert calls == [[15, 8], [14, 8]]
    assert all_close(ours, values_and_gradients(x, weight, pool=2, padding=1), 1e-4)


def test_a_gradient_of_zero_on_a_single_pixel_gives_zero(calls):
    x, weight = maps(3, 6, 3, 3).requires_grad_(), maps(4, 6, 3, 3).requires_grad_()
    with cpu.Winograd():
        (0 * F.conv2d(x, weight)).sum().backward()
    assert calls == [[1, 1], [0, 0]]
    assert not x.grad.any() and not weight.grad.any()


@pytest.mark.parametrize(
    "form",
    [
        {"stride": 2},
        {"dilation": 2},
        {"padding": (1, 0)},
        {"padding": 2},
        {"groups": 2},
        {"bias": torch.ones(4, requires_grad=True)},
    ],
)
def test_other_forms_are_left_to_pytorch(calls, form):
    x = maps(2, 6, 8, 8)
    weight = torch.randn(4, 6 // form.get("groups", 1), 3, 3, requires_grad=True)
    with cpu.Winograd():
        ours = values_and_gradients(x, weight, **form)
    assert not calls
    assert all_close(ours, values_and_gradients(x, weight, **form), 0)


def test_second_derivatives_and_gradients_for_each_image_still_work(calls):
    x, weight = maps(4, 6, 8, 8).requires_grad_(), maps(4, 6, 3, 3).requires_grad_()

    def loss(weight, x):
        return F.conv2d(x, weight, padding=1).square().mean()

    def derivatives():
        (slope,) = torch.autograd.grad(loss(weight, x), x, create_graph=True)
        each = torch.vmap(torch.func.grad(loss), (None, 0))(weight, x[:, None])
        return *torch.autograd.grad(slope.square().sum(), weight), each

    with cpu.Winograd():
        ours = derivatives()
    assert calls
    assert all_close(ours, derivatives(), 1e-3)


SMALL = dict(width=8, epochs=1, batch_size=32, warmup=0.0)
ON_CPU = dict(device="cpu", precision="fp32", verbose=False)


@pytest.fixture
def data(calls, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK", 2**22)
    return make_data(torch.rand(64, 3, 16, 16), torch.arange(64) % 2)


def test_a_run_takes_it_by_default_and_learns_and_counts_the_same(calls, data):
    _, plain = sc.train(data, winograd=False, **SMALL, **ON_CPU)
    assert not calls
    _, ours = sc.train(data, **SMALL, **ON_CPU)
    assert calls
    assert ours["flops"] == plain["flops"]
    assert ours["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-3)


def test_the_script_runs_as_written_though_the_package_is_there(calls, data):
    script, scaled, h = alone(data, **SMALL)
    script.speedrun(scaled, **h)
    assert not calls


def test_a_callback_runs_outside_it(calls, data):
    x, weight, made = maps(4, 6, 8, 8), maps(4, 6, 3, 3), []
    sc.train(data, callback=lambda run: made.append(F.conv2d(x, weight)), **SMALL, **ON_CPU)
    assert calls and made
    assert all(torch.equal(y, F.conv2d(x, weight)) for y in made)
