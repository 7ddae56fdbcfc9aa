"""The Triton kernels: their values against fp64, and their builds."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from speedy_kernels import block, stem

pytestmark = pytest.mark.cuda("values")

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
ACTIVATIONS = {"gelu": F.gelu, "silu": F.silu, "identity": lambda y: y}
SHAPES = [(2, 8, 2, 2), (2, 16, 3, 2), (3, 24, 7, 9), (5, 72, 6, 5)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DTYPES = pytest.mark.parametrize(
    "dtype", [torch.float16, slow(torch.float32), slow(torch.bfloat16)], ids=str
)


@pytest.fixture(autouse=True)
def new_memory_is_nan():
    """So that a gap in an output shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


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


def plain_block(x, shortcut, norm, momentum, eps, pool, activation, is_forked, training=True):
    y = F.batch_norm(F.max_pool2d(x, 2) if pool else x, *norm, training, momentum, eps)
    y = ACTIVATIONS[activation](y) + (0 if shortcut is None else shortcut)
    return [y] * (1 + is_forked)


def check_block(dtype, x, pool, activation="silu", shortcut=False, is_forked=False):
    vectors = torch.rand(4, x.shape[1]) + 0.5
    x = x.to(dtype, memory_format=torch.channels_last)
    like_y = F.max_pool2d(x.float(), 2).to(x) if pool else x
    pulls = [torch.randn_like(like_y) for _ in range(1 + is_forked)]
    skip = torch.randn_like(like_y) if shortcut else None

    def both_ways(function, device, kind, vector_kind):
        inputs = [
            t if t is None else t.to(device, kind, copy=True).requires_grad_() for t in (x, skip)
        ]
        norm = [vector.to(device, vector_kind, copy=True) for vector in vectors]
        learning = [t.requires_grad_() for t in (*inputs, *norm[2:]) if t is not None]
        ys = function(*inputs, norm, 0.4, 1e-12, pool, activation, is_forked)
        grads = torch.autograd.grad(ys, learning, [pull.to(ys[0]) for pull in pulls])
        return ys[-1].detach(), grads, norm[:2]

    y, grads, running = both_ways(block.block, "cuda", dtype, torch.float32)
    exact_y, exact_grads, exact_running = both_ways(plain_block, "cpu", *[torch.float64] * 2)
    assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
    far = max(1, float(x.nan_to_num().abs().max()) / 50)  # fp32 knows a mean only so well
    close(y, exact_y, dtype, far * float(exact_y.nan_to_num().abs().max()))
    for ours, expected in zip(grads, exact_grads, strict=True):
        # Over two values the input's gradient is all cancellation, so it has no scale of its own.
        close(ours, expected, dtype, far * max(1, float(expected.nan_to_num().abs().max())))
    for ours, expected in zip(running, exact_running, strict=True):
        close(ours, expected, torch.float32)
    return y, *grads


@DTYPES
@pytest.mark.parametrize("activation", ["gelu", slow("silu"), slow("identity")])
def test_a_block_has_the_values_and_gradients_of_fp64(dtype, activation):
    for shape in SHAPES:
        x = maps("usual", shape)
        check_block(dtype, x, True, activation, is_forked=activation == "gelu")
        check_block(dtype, x, False, activation, shortcut=activation != "silu")


def test_a_block_that_takes_a_shortcut_and_gives_one():
    check_block(torch.float16, maps("usual", SHAPES[1]), False, shortcut=True, is_forked=True)


@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["ties", "far from 0", "NaN"])
@pytest.mark.parametrize("pool", [True, slow(False)])
def test_a_block_takes_awkward_values(dtype, kind, pool):
    y, *_ = check_block(dtype, maps(kind, (3, 8, 7, 9)), pool)
    assert y.isnan().sum() == (y[:, 3].numel() if kind == "NaN" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("pool", [True, False])
def test_a_constant_channel_has_no_variance(pool):
    """BatchNorm multiplies it by a million, so the least error in its mean would show."""
    check_block(torch.float32, maps("constant channel", (3, 8, 7, 9)), pool)


def repeats_exactly(check):
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(check())
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.slow
def test_a_program_that_takes_many_tiles_repeats_exactly(monkeypatch):
    monkeypatch.setattr(block, "_MOST_PROGRAMS", 2)
    repeats_exactly(lambda: check_block(torch.float32, maps("far from 0", (5, 8, 13, 13)), True))


@pytest.mark.real_gpu
@pytest.mark.parametrize("pool", [True, False])
def test_a_large_block_has_the_values_of_fp64_and_repeats(pool):
    repeats_exactly(lambda: check_block(torch.float16, torch.randn(64, 96, 31, 31), pool))


@DTYPES
@pytest.mark.parametrize("pool", [True, False])
def test_a_frozen_block_has_the_values_of_fp64(dtype, pool):
    x = torch.randn(3, 24, 7, 9).to(dtype, memory_format=torch.channels_last)
    shortcut, norm = None if pool else torch.randn_like(x), torch.rand(4, 24) + 0.5
    form = 0.4, 1e-12, pool, "gelu", False
    wide = x.double(), None if pool else shortcut.double(), norm.double()
    (exact,) = plain_block(*wide, *form, training=False)
    (ours,) = block.frozen_block(x.cuda(), None if pool else shortcut.cuda(), norm.cuda(), *form)
    close(ours, exact, dtype)


@DTYPES
@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (3, 1, 10, 9), (2, 5, 9, 9)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_the_stem_has_the_values_of_fp64(biased, dtype, shape):
    x, filters, bias = (
        torch.randn(shape).to(dtype),
        torch.randn(40, shape[1], 2, 2),
        torch.randn(40),
    )
    exact = F.gelu(F.conv2d(x.double(), filters.double(), bias.double() if biased else None))
    (ours,) = stem.stem(x.cuda(), filters.cuda(), None, bias.cuda() if biased else None, dtype)
    close(ours, exact, dtype)


@pytest.fixture
def builds(relaunch):
    """Runs each kernel for feature maps of a shape, and returns all builds so far, by hash."""
    built = {}

    def launch(real, *arguments):
        kernel = real(*arguments)
        built[kernel.hash] = kernel

    def run(*shape):
        check_block(torch.float16, x := maps("usual", shape), pool=True, is_forked=True)
        check_block(torch.float16, x, pool=False, shortcut=True)
        stem.stem(x[:, :3].cuda(), torch.randn(24, 3, 2, 2).cuda(), None, None, torch.float16)
        return dict(built)

    relaunch(launch)
    return run


@pytest.mark.slow
def test_another_width_or_size_needs_no_new_build(builds):
    assert builds(3, 8, 5, 5).keys() == builds(4, 16, 4, 6).keys()


def built_for(kernel, *target):
    import triton
    from triton.backends.compiler import GPUTarget

    return triton.compile(kernel.src, target=GPUTarget(*target)).asm


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_on_a100_and_h100_they_move_feature_maps_16_bytes_at_a_time(builds, architecture):
    for kernel in builds(3, 8, 5, 5).values():
        ptx = built_for(kernel, "cuda", architecture, 32)["ptx"]
        moves = Counter(re.findall(r"(ld|st)\.global(\S*)", ptx))
        way = "st" if kernel.name == "_stem_kernel" else "ld"  # the stem's large one is its output
        assert moves[way, ".v4.b32"] or kernel.name == "finish_statistics"
        narrow = [move for move in moves if re.search("8$|16$", move[1])]
        # A pixel of the stem's input has six bytes, so its patches are gathered.
        assert narrow == [("ld", ".b16")] * (kernel.name == "_stem_kernel") and "atom." not in ptx


@pytest.mark.slow
@pytest.mark.parametrize("gpu, lanes", [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32)])
def test_they_build_for_amds_gpus(builds, gpu, lanes):
    assert all(built_for(k, "hip", gpu, lanes)["hsaco"] for k in builds(3, 8, 5, 5).values())
