"""The faster CPU convolution gives PyTorch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from lab import winograd
from speedy_cifar.data.arrays import make_data
from tests.helpers import all_close


def values_and_gradients(x, weight, **form):
    y = F.conv2d(x, weight, **form)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    learning = [t for t in (x, weight, form.get("bias")) if t is not None and t.requires_grad]
    return y, *torch.autograd.grad(y, learning, grad)


@pytest.fixture
def calls(monkeypatch):
    """Small convolutions take the path too, in several chunks; this lists those that did."""
    monkeypatch.setattr(winograd, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(winograd, "CHUNK", 2)
    seen, transforms = [], winograd.transforms
    monkeypatch.setattr(winograd, "transforms", lambda *a: seen.append(a) or transforms(*a))
    return seen


@pytest.mark.parametrize("side", [3, 6, 7, 15, 16])
@pytest.mark.parametrize("kernel, padding", [(3, 1), (3, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("for_x", [True, False])
def test_it_equals_the_direct_sum_in_fp64(calls, side, kernel, padding, for_x):
    torch.manual_seed(0)
    x = torch.randn(5, 6, side, side).requires_grad_(for_x)
    weight = torch.randn(4, 6, kernel, kernel, requires_grad=True)
    with winograd.Winograd():
        ours = values_and_gradients(x, weight, padding=padding)
    exact = values_and_gradients(x.double(), weight.double(), padding=padding)
    assert len(calls) == 2
    assert all_close(ours, exact, 1e-4)


@pytest.mark.parametrize(
    "size, form",
    [
        ((8, 7), {}),
        ((8, 8), {"stride": 2}),
        ((8, 8), {"dilation": 2}),
        ((8, 8), {"padding": (1, 0)}),
        ((8, 8), {"groups": 2}),
        ((8, 8), {"bias": torch.ones(4, requires_grad=True)}),
    ],
)
def test_other_forms_are_left_to_pytorch(calls, size, form):
    x = torch.randn(2, 6, *size)
    weight = torch.randn(4, 6 // form.get("groups", 1), 3, 3, requires_grad=True)
    with winograd.Winograd():
        ours = values_and_gradients(x, weight, **form)
    assert not calls
    assert all_close(ours, values_and_gradients(x, weight, **form), 0)


def test_a_run_learns_the_same_and_counts_the_same_flops(calls):
    data = make_data(torch.rand(64, 3, 12, 12), torch.arange(64) % 2)
    how = dict(width=8, epochs=1, batch_size=32, warmup=0.0, device="cpu", precision="fp32")
    _, plain = sc.train(data, verbose=False, **how)
    with winograd.Winograd():
        _, ours = sc.train(data, verbose=False, **how)
    assert calls
    assert ours["flops"] == plain["flops"]
    assert ours["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-3)
