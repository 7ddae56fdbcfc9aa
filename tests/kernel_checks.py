"""The fused kernels against fp64, on any device: for Triton's interpreter and for CUDA alike."""

import copy

import pytest
import torch
import torch.nn.functional as F

from speedy_cifar.speed import block, stem
from speedy_cifar.speed.muon import MuonStep
from tests import oracles
from tests.helpers import FAST

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
SHAPES = [(2, 8, 2, 2), (2, 16, 3, 2), (3, 24, 7, 9), (5, 72, 6, 5)]


def close(ours, exact, dtype, scale=None):
    """Within a share of the largest value. NaN must be in the same places."""
    scale = float(exact.nan_to_num().abs().max()) if scale is None else scale
    limits = {"atol": TOLERANCE[dtype] * scale, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(ours.cpu().double(), exact.double(), **limits)


def maps(kind, shape):
    x = torch.randn(shape)
    if shape[0] == 2:  # two values that all but tie would leave no digits to compare
        x[0] -= 8
    if kind == "ties":
        x = torch.randint(-3, 0, shape).float()
    if kind == "constant channel":
        x[:, 1], x[:, 2] = 0.7, 0
    if kind == "far from 0":
        x += 1000
    if kind == "NaN":
        x[0, 3, 0, 1] = torch.nan
    return x


def check_block(device, dtype, x, pool, activation="silu", shortcut=False):
    channels = x.shape[1]
    norm = torch.nn.BatchNorm2d(channels, eps=1e-12, momentum=0.4)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 1.5)
    exact = copy.deepcopy(norm).double()
    x = x.to(dtype, memory_format=torch.channels_last)
    pull = torch.randn_like(F.max_pool2d(x.float(), 2).to(x) if pool else x)
    skip = torch.randn_like(pull) if shortcut else None

    def both_ways(function, norm, where, kind):
        inputs = [
            t if t is None else t.to(where, kind, copy=True).requires_grad_() for t in (x, skip)
        ]
        arguments = norm, *inputs, pool, activation
        assert block.block_suits(*arguments) == (function is block.block)
        y = function(*arguments)
        wanted = [t for t in (*inputs, *norm.parameters()) if t is not None]
        grads = torch.autograd.grad(y, wanted, pull.to(y))
        return y.detach(), grads, list(norm.buffers())

    y, grads, buffers = both_ways(block.block, norm.to(device), device, dtype)
    exact_y, exact_grads, exact_buffers = both_ways(block.plain_block, exact, "cpu", torch.float64)
    assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
    far = max(1, float(x.nan_to_num().abs().max()) / 50)  # fp32 knows a mean only so well
    close(y, exact_y, dtype, far * float(exact_y.nan_to_num().abs().max()))
    for ours, expected in zip(grads, exact_grads, strict=True):
        # Over two values the input's gradient is all cancellation, so it has no scale of its own.
        scale = far * max(1, float(expected.nan_to_num().abs().max()))
        close(ours, expected, dtype, scale)
    for ours, expected in zip(buffers, exact_buffers, strict=True):
        close(ours, expected, torch.float32)
    return y, *grads


class Checks:
    """Subclasses give the `device`."""

    @DTYPES
    @pytest.mark.parametrize("activation", block.ACTIVATIONS)
    def test_a_block_has_the_values_and_gradients_of_fp64(self, dtype, activation):
        for shape in SHAPES:
            x = maps("usual", shape)
            check_block(self.device, dtype, x, True, activation)
            check_block(self.device, dtype, x, False, activation, shortcut=activation != "silu")

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    @pytest.mark.parametrize("kind", ["ties", "far from 0", "NaN"])
    @pytest.mark.parametrize("pool", [True, False])
    def test_a_block_takes_awkward_values(self, dtype, kind, pool):
        y, *_ = check_block(self.device, dtype, maps(kind, (3, 8, 7, 9)), pool)
        assert y.isnan().sum() == (y[:, 3].numel() if kind == "NaN" else 0)

    @pytest.mark.parametrize("pool", [True, False])
    def test_a_constant_channel_has_no_variance(self, pool):
        """BatchNorm multiplies it by a million, so the least error in its mean would show."""
        check_block(self.device, torch.float32, maps("constant channel", (3, 8, 7, 9)), pool)

    def test_a_program_that_takes_many_tiles_repeats_exactly(self, monkeypatch):
        monkeypatch.setattr(block, "_MOST_PROGRAMS", 2)
        results = []
        for _ in range(2):
            torch.manual_seed(0)
            x = maps("far from 0", (5, 8, 13, 13))
            results.append(check_block(self.device, torch.float32, x, True))
        torch.testing.assert_close(*results, atol=0, rtol=0)

    @DTYPES
    @pytest.mark.parametrize("shape", [(2, 3, 9, 12), (3, 1, 10, 9), (2, 5, 9, 9)], ids=str)
    @pytest.mark.parametrize("biased", [False, True])
    def test_the_stem_has_the_values_of_fp64(self, biased, dtype, shape):
        x = torch.randn(shape).to(dtype, memory_format=torch.channels_last)
        given = [x, torch.randn(40, shape[1], 2, 2), torch.randn(40)][: 2 + biased]
        assert stem.stem_suits(*given)
        exact = stem.plain_stem(*(tensor.double() for tensor in given))
        close(stem.stem(*(tensor.to(self.device) for tensor in given)), exact, dtype)

    def test_muon_orthogonalises_nesterovs_update(self):
        shapes = [(4, 8), (6, 16), (16, 8), (16, 64), (16, 16), (16, 8), (16, 24)]  # 2, then 5
        noise = [torch.randn(3, *shape, 3, 3) for shape in shapes]
        weights = [
            w.to(self.device, memory_format=torch.channels_last, copy=True) for w, *_ in noise
        ]
        weights = list(map(torch.nn.Parameter, weights))
        muon = FAST.Muon(weights, torch.float32, lr=0.2, momentum=0.6, weight_decay=0.1)
        step = MuonStep(muon, graphed=self.device == "cuda")
        for weight, (_, grad, old) in zip(weights, noise, strict=True):
            weight.grad = torch.empty_like(weight).copy_(grad)
            muon.state[weight]["momentum_buffer"].copy_(old)
        step()
        assert step.steps_taken == 1
        for weight, (before, grad, old) in zip(weights, noise, strict=True):
            velocity = muon.state[weight]["momentum_buffer"]
            close(velocity, 0.6 * old.double() + grad, torch.float32)
            update = oracles.newton_schulz((grad + 0.6 * (0.6 * old + grad)).flatten(1))
            close(weight.detach(), (before - 0.2 * update.view_as(before)) * 0.98, torch.float32)
