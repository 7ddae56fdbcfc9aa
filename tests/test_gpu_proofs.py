"""What can be proved about the GPU's path without one. docs/gpu.md lists the claims."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import speedy_cifar as sc
from lab.fp16 import TensorCores
from lab.shared import cost
from speedy_cifar.recipes.images import resize
from speedy_cifar.recipes.phases import phases_of
from speedy_cifar.runs.assembly import new_run
from speedy_cifar.runs.device import Clocks
from speedy_cifar.scripts import script_of
from speedy_cifar.speed.cpu import Winograd
from tests.helpers import SCRIPT, Watch, every_recipe, finish, started, train


def telling_steps(run):
    """The first step of every phase, a blend, and the last, which has CutMix and hard examples."""
    for step in [*(steps[0] for steps in phases_of(run)), run.steps - 1]:
        run.step = step
        next(run.epoch())


@pytest.mark.parametrize("fused", [False, True])
@every_recipe
def test_no_step_waits_for_the_gpu_or_mixes_devices_or_types(recipe, fused):
    with cost.meta_run(
        sc.settings(recipe, pnorm=True, fused=fused, graphs=False), cost.Meter()
    ) as run:
        next(run.epoch())  # as the warm-up does, this uploads the shapes of Muon's stacks
        with Watch() as watch:
            telling_steps(run)  # anything that needs a value raises on `meta`
    names = {name for name, _ in watch.inputs()}
    assert {"convolution_backward", "_foreach_lerp_", "index"} <= names
    assert ("native_batch_norm" in names) != fused
    assert "lift_fresh" not in names  # that is an upload from the host
    for name, tensors in watch.inputs():
        assert all(t.is_meta for t in tensors), name
        floats = [t.dtype for t in tensors if t.is_floating_point()]
        if "batch_norm" in name:
            assert {t.dtype for t in tensors if t.ndim == 1} == {torch.float32}
        elif name.startswith(("convolution", "bmm", "baddbmm")):
            assert set(floats) == {torch.float16}, name
        elif "softmax" in name:
            assert set(floats) == {torch.float32}
        elif name not in ("copy_", "div", "sub_"):  # in Muon, these cast as they write
            assert len(set(floats)) <= 1, name


def test_meta_does_catch_a_wait(monkeypatch):
    monkeypatch.setattr(SCRIPT, "crop", lambda images, _: images * images.max().item())
    with (
        pytest.raises(RuntimeError, match="meta"),
        cost.meta_run(sc.settings(), cost.Meter()) as run,
    ):
        next(run.epoch())


def maps_of(run):
    with Watch() as watch:
        telling_steps(run)
    heavy = ("convolution", "native_batch_norm", "max_pool", "gelu", "silu")
    calls = [(name, ts) for name, ts in watch.inputs() if name.startswith(heavy)]
    stem = run.net.stem.filters.shape[1:]  # its filters are made anew in each step, and are tiny
    return [(name, t) for name, ts in calls for t in ts if t.ndim == 4 and t.shape[1:] != stem]


@every_recipe
def test_every_map_stays_channels_last(tiny, recipe):
    maps = maps_of(started(tiny, recipe, torch.bfloat16, full_epochs=1))
    assert [name for name, t in maps if not cost.channels_last(t)] == []
    assert len(maps) > 100


def test_with_channels_last_off_no_convolution_or_batchnorm_gets_it(tiny, recipe):
    maps = maps_of(started(tiny, recipe, channels_last=False, full_epochs=1))
    maps = [t for name, t in maps if name in ("convolution", "native_batch_norm")]
    assert len(maps) > 30 and all(t.is_contiguous() for t in maps)


def test_the_recorded_flops_are_those_of_the_whole_run(tiny, recipe):
    run = started(tiny, recipe, full_epochs=1)
    with FlopCounterMode(display=False) as counter:
        finish(run)
    assert run.count_flops() == counter.get_total_flops()


def test_the_backward_pass_shortens_once_the_stems_bias_rests(tiny):
    run, flops = started(tiny, "fast", stem_bias_steps=1, start_scale=1.0), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            next(run.epoch())
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == 32 * 2 * (31 * 31 * 24 * 8 * 9)  # the first input gradient


def test_muon_takes_at_most_18_products_a_step(tiny):
    run = started(tiny, "fast")
    with Watch() as watch:
        next(run.epoch())
    assert 0 < sum(name.endswith("bmm") for name, _ in watch.inputs()) <= 18


def test_the_resize_is_one_that_cuda_does_in_parallel():
    """UpSampleBilinear2d.cu asks for channels-last and at least 16 channels."""
    images = torch.randn(6, 3, 32, 20).contiguous(memory_format=torch.channels_last)
    with Watch() as watch:
        small = resize(images, (24, 15))
    ((given,),) = [tensors for name, tensors in watch.inputs() if "bilinear" in name]
    assert given.shape[1] >= 16 and given.stride(1) == 1
    plain = torch.nn.functional.interpolate(images, (24, 15), mode="bilinear")
    torch.testing.assert_close(small, plain)


def test_no_operation_first_runs_on_the_training_clock(tiny, recipe, monkeypatch, capture):
    kinds, real = {}, Clocks.on

    @contextlib.contextmanager
    def on(clocks, name):
        with real(clocks, name), Watch() as watch:
            yield
        for func, args, options, _ in watch.calls:
            tensors = [] if func.is_view else cost.tensors(args, options)  # a view has no kernel
            shapes = [t.shape for t in tensors if "convolution" in str(func)]  # cuDNN tries each
            kinds.setdefault(name, set()).add((func, frozenset(t.dtype for t in tensors), *shapes))

    monkeypatch.setattr(Clocks, "on", on)
    train(
        tiny,
        recipe,
        graphs=False,
        fused=False,
        batch_size=16,
        subset=0.5,
        epochs=6,
        full_epochs=1,
        pnorm=True,
    )
    assert kinds["train"] - kinds["setup"] == set()
    assert len(kinds["train"]) > 70


@every_recipe
def test_live_tensors_fit_two_gib_with_the_kernels_or_without(recipe):
    ways = [sc.settings(recipe, graphs=False, fused=on) for on in (True, False)]
    fused, plain = (cost.count(h)["peak"] for h in ways)
    assert 60_000 * 3072 < fused < plain <= 2 * 2**30


@pytest.mark.slow
def test_fp16_learns_as_fp32_does(demo, recipe):
    # At the recipe's own rates so small a batch is unstable, and rounding decides the accuracy.
    rates = {key: sc.settings(recipe)[key] / 4 for key in ("lr", "bias_lr")}
    small = {"subset": 0.4, "batch_size": 64, "epochs": 5, "full_epochs": 1} | rates
    with TensorCores() as cores:
        half = train(demo, recipe, precision="fp16", **small)[1]
    assert half["accuracy"] > train(demo, recipe, **small)[1]["accuracy"] - 0.05 > 0.5
    assert max(cores.largest.values()) < 65504 / 4


@pytest.mark.slow
def test_fp16_gradients_at_full_size_neither_overflow_nor_vanish(demo, recipe):
    """One step of the real width and batch. docs/results.md has a whole run."""
    h, grads = sc.settings(recipe), []
    for dtype in (torch.float16, torch.float32):
        torch.manual_seed(0)
        run = new_run(script_of(), demo, h, dtype)
        run.start(0)
        with Winograd(), TensorCores():  # the first only makes the second's fp32 products sooner
            next(run.epoch())
        grads.append([p.grad for p in run.net.parameters() if p.grad is not None])
    for half, full in zip(*grads, strict=True):
        assert (half - full).norm() < 0.15 * full.norm()


@pytest.fixture
def compiler(monkeypatch):
    """Dynamo and AOTAutograd for real, with graph breaks forbidden and compilations counted."""
    torch._dynamo.reset()
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **o: real(f, backend=counter, fullgraph=True, **o)
    )
    return counter


@pytest.mark.slow
def test_a_battery_compiles_each_shape_once_and_in_the_warm_up(tiny, recipe, compiler):
    counts = []
    for seed in range(2):
        watch = {"callback": lambda run: counts.append((compiler.frame_count, len(phases_of(run))))}
        record = train(tiny, recipe, compile=True, seed=seed, full_epochs=1, eval_every=1, **watch)[
            1
        ]
        assert record["compiled"] and not record["notes"]
    ((built, phases),) = set(counts)
    assert built == compiler.frame_count == phases


@pytest.mark.slow
def test_inductor_trains_as_eager_does(tiny, recipe):
    torch._dynamo.reset()
    one_shape = {"epochs": 0.75, "start_scale": 1.0, "residual": recipe == "speedy"}
    eager, fused = (train(tiny, recipe, compile=c, **one_shape)[1] for c in (False, True))
    assert fused["compiled"], fused["notes"]
    torch.testing.assert_close(fused["logits"], eager["logits"], atol=2e-3, rtol=2e-3)


def test_a_failed_compile_is_one_line_and_the_plain_run(tiny, monkeypatch, capsys):
    plain = train(tiny)[1]
    monkeypatch.setattr(torch, "compile", lambda *_, **__: mock.Mock(side_effect=OSError("no g++")))
    record = train(tiny, compile=True)[1]
    assert not record["compiled"] and record["logits"].equal(plain["logits"])
    assert capsys.readouterr().err.splitlines() == record["notes"] and "g++" in record["notes"][0]
