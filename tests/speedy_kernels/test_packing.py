"""Packed convolutions give PyTorch's values and gradients. They run on any CPU, if slowly."""

import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from speedy_cifar.data.arrays import make_data
from speedy_kernels import convolution, packing
from tests.helpers import all_close
from tests.speedy_kernels.test_winograd import maps, values_and_gradients


@pytest.fixture
def calls(monkeypatch):
    """Small convolutions take the path too; this lists the shape of whatever is packed."""
    torch.manual_seed(0)
    monkeypatch.setattr(convolution, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(convolution, "FEWEST_IMAGES", 2)
    seen, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda x: seen.append(x.shape) or pack(x))
    return seen


@pytest.mark.parametrize("images", [5, 32, 70])
@pytest.mark.parametrize(
    ("size", "padding"), [((1, 1), 1), ((2, 2), 1), ((3, 3), 0), ((7, 7), 1), ((20, 16), 0)]
)
@pytest.mark.parametrize("for_x", [True, False])
def test_in_fp64_it_equals_the_direct_sum(calls, monkeypatch, images, size, padding, for_x):
    monkeypatch.setitem(convolution.DTYPES, "packing", torch.float64)
    x = maps(images, 6, *size).double().requires_grad_(for_x)
    weight = maps(4, 6, 3, 3).double().requires_grad_()
    ours = values_and_gradients(x, weight, padding, "packing")
    assert len(calls) == 3
    assert all_close(ours, values_and_gradients(x, weight, padding=padding), 1e-12)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in ours)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (2, 5), (5, 2), (3, 3), (4, 4), (7, 7)])
def test_in_bf16_it_is_within_a_rounding_of_the_direct_sum(calls, size):
    x = maps(70, 32, *size).bfloat16().requires_grad_()
    weight = maps(48, 32, 3, 3).bfloat16().requires_grad_()
    ours = values_and_gradients(x, weight, 1, "packing")
    exact = values_and_gradients(x.double(), weight.double(), padding=1)
    assert calls and all(t.dtype == torch.bfloat16 for t in ours)
    assert all_close(ours, exact, 2**-7)


def test_a_wide_map_is_left_to_pytorch():
    widths = packing.WIDEST, packing.WIDEST + 1
    assert [convolution.takes("packing", maps(2, 6, 3, n)) for n in widths] == [True, False]


def test_its_output_can_be_changed_in_place(calls):
    x, weight = maps(5, 6, 3, 3).bfloat16(), maps(4, 6, 3, 3).bfloat16().requires_grad_()
    convolution.convolve(x, weight, 1, "packing")[0].relu_().sum().backward()
    (plain,) = torch.autograd.grad(F.conv2d(x, weight, padding=1).relu().sum(), weight)
    assert calls and all_close([weight.grad], [plain], 2**-6)


def test_with_amx_a_run_takes_it_and_learns_and_counts_the_same(
    calls, monkeypatch, forget_programs
):
    data = make_data(torch.rand(64, 3, 16, 16), torch.arange(64) % 2)
    how = dict(width=8, epochs=1, batch_size=32, device="cpu", precision="bf16", verbose=False)
    monkeypatch.setattr(convolution, "has_amx", lambda: False)
    sc.train(data, **how)
    monkeypatch.setattr(convolution, "has_amx", lambda: True)
    _, plain = sc.train(data, packing=False, **how)
    assert not calls
    _, ours = sc.train(data, **how)
    assert calls and not ours["notes"]
    assert ours["flops"] == plain["flops"]
    assert ours["test_loss"] == pytest.approx(plain["test_loss"], rel=0.02)
