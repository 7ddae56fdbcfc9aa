"""What can be proved about the GPU's path without one. docs/gpu.md lists the claims."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import main
from lab import cost
from lab.fp16 import TensorCores
from lab.winograd import Winograd
from tests.helpers import Watch, every_recipe, finish, started, train


def telling_steps(run):
    """The first step of every phase, a blend, and the last, which has CutMix and hard examples."""
    for step in [*cost.first_steps(run).values(), run.schedule.steps - 1]:
        run.step = step
        next(run.epoch())


@pytest.mark.parametrize("fused", [False, True])
@every_recipe
def test_no_step_waits_for_the_gpu_or_mixes_devices_or_types(recipe, fused):
    run = cost.meta_run(main.settings(recipe, pnorm=True, fused=fused))
    run.fuse()
    with cost.as_on_cuda(cost.Meter()):
        next(run.epoch())  # as the warm-up does, this uploads the shapes of Muon's stacks
    with cost.as_on_cuda(cost.Meter()), Watch() as watch:
        telling_steps(run)  # anything that needs a value raises on `meta`
    names = {name for name, _ in watch.inputs()}
    assert {"convolution_backward", "_foreach_lerp_", "index"} <= names
    assert ("native_batch_norm" in names) != fused
    assert not {"max_pool2d_with_indices", "lift_fresh"} & names  # the second is a host upload
    for name, tensors in watch.inputs():
        assert all(t.is_meta for t in tensors), name
        floats = [t.dtype for t in tensors if t.is_floating_point()]
        if "batch_norm" in name:
            assert {t.dtype for t in tensors if t.ndim == 1} == {torch.float32}
        elif name.startswith(("convolution", "bmm", "baddbmm")):
            assert set(floats) == {torch.float16}, name
        elif "softmax" in name:
            assert set(floats) == {torch.float32}
        elif not (fused and name == "_foreach_copy_"):  # that one is the weights' cast
            assert len(set(floats)) <= 1, name


def test_meta_does_catch_a_wait(monkeypatch):
    monkeypatch.setattr(main, "resize", lambda images, _: images * images.max().item())
    with pytest.raises(RuntimeError, match="meta"):
        next(cost.meta_run(main.settings()).epoch())


def maps_of(run):
    with Watch() as watch:
        telling_steps(run)
    heavy = ("convolution", "native_batch_norm", "max_pool", "gelu", "silu")
    calls = [(name, ts) for name, ts in watch.inputs() if name.startswith(heavy)]
    return [(name, t) for name, tensors in calls for t in tensors if t.ndim == 4]


@every_recipe
def test_every_map_stays_channels_last(tiny, recipe):
    maps = maps_of(started(tiny, recipe, torch.bfloat16, full_epochs=1))
    assert len(maps) > 100 and all(cost.channels_last(t) for _, t in maps)


def test_with_channels_last_off_no_convolution_or_batchnorm_gets_it(tiny, recipe):
    maps = maps_of(started(tiny, recipe, channels_last=False, full_epochs=1))
    maps = [t for name, t in maps if name in ("convolution", "native_batch_norm")]
    assert len(maps) > 30 and all(t.is_contiguous() for t in maps)


def test_flops_an_image():
    def gflop(**switches):
        run = cost.meta_run(main.settings(**switches))
        with FlopCounterMode(display=False) as counter:
            next(run.epoch())
        return counter.get_total_flops() / 1024 / 1e9

    assert gflop(trim=False, fold=False) == pytest.approx(1.005, abs=0.001)
    assert gflop() < gflop(fold=False) < 0.90


def test_the_recorded_flops_are_those_of_the_whole_run(tiny, recipe):
    run = started(tiny, recipe, full_epochs=1)
    with FlopCounterMode(display=False) as counter:
        finish(run)
    assert run.flops == counter.get_total_flops()


def test_the_backward_pass_shortens_once_the_stems_bias_rests():
    run, flops = cost.meta_run(main.settings("fast")), []
    for step in (6, 7):
        run.step = step
        with FlopCounterMode(display=False) as counter:
            next(run.epoch())
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == 1536 * 2 * (22 * 22 * 24 * 64 * 9)  # the first input gradient


def test_fast_keeps_to_its_budget():
    assert cost.count(main.settings("fast"))["flops"] <= 0.16e15
    untrimmed = cost.count(main.settings("fast", trim=False))["flops"]
    assert untrimmed == pytest.approx(0.176e15, abs=0.0005e15)


def test_95_keeps_to_its_budget():
    assert cost.count(main.settings("95", trim=False))["flops"] <= 0.70e15


def test_muon_takes_at_most_18_products_a_step():
    run = cost.meta_run(main.settings("fast"))
    with Watch() as watch:
        next(run.epoch())
    assert 0 < sum(name.endswith("bmm") for name, _ in watch.inputs()) <= 18


def test_the_resize_is_one_that_cuda_does_in_parallel(tiny):
    """UpSampleBilinear2d.cu asks for channels-last and at least 16 channels."""
    run = started(tiny, "fast")
    images = torch.randn(6, 3, 32, 20).contiguous(memory_format=torch.channels_last)
    with Watch() as watch:
        small = run._resize(images, (24, 15))
    ((given,),) = [tensors for name, tensors in watch.inputs() if "bilinear" in name]
    assert given.shape[1] >= 16 and given.stride(1) == 1 and cost.channels_last(small)
    plain = torch.nn.functional.interpolate(images, (24, 15), mode="bilinear")
    torch.testing.assert_close(small, plain)


@pytest.mark.parametrize(
    "device, asked, trims", [("cpu", False, True), ("cuda", False, False), ("cuda", True, True)]
)
def test_a_gpu_trims_only_if_asked(tiny, monkeypatch, device, asked, trims):
    run = started(tiny, trim_on_gpu=asked)
    run.device = torch.device(device)
    monkeypatch.setattr(main, "_check_swaps", lambda *_: None)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: None)
    assert run._choose_tricks() == {"fold", "mask_pool"} | ({"trim"} if trims else set())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@every_recipe
def test_no_operation_first_runs_on_the_training_clock(tiny, recipe, precision, monkeypatch):
    kinds, real = {}, main.Clocks.on

    @contextlib.contextmanager
    def on(clocks, name):
        with real(clocks, name), Watch() as watch:
            yield
        for func, args, options, _ in watch.calls:
            tensors = [] if func.is_view else cost.tensors(args, options)  # a view has no kernel
            shapes = [t.shape for t in tensors if "convolution" in str(func)]  # cuDNN tries each
            kinds.setdefault(name, set()).add((func, frozenset(t.dtype for t in tensors), *shapes))

    monkeypatch.setattr(main.Clocks, "on", on)
    train(tiny, recipe, precision=precision, epochs=6, full_epochs=1, pnorm=True)
    assert kinds["train"] - kinds["setup"] == set()
    assert len(kinds["train"]) > 70


@every_recipe
@pytest.mark.slow
def test_live_tensors_fit_two_gib_with_the_kernel_or_without(recipe):
    ways = {}, {"fused": False}, {"fused": False, "mask_pool": False}
    fused, tuned, plain = (cost.count(main.settings(recipe, **way))["peak"] for way in ways)
    assert 60_000 * 3072 < tuned < plain <= 2 * 2**30 and fused < plain


@pytest.mark.slow
@every_recipe
def test_fp16_learns_as_fp32_does(demo, recipe):
    small = {"subset": 0.4, "batch_size": 64, "epochs": 3, "full_epochs": 1}
    with TensorCores() as cores:
        half = train(demo, recipe, precision="fp16", **small)[1]
    assert half["accuracy"] > train(demo, recipe, **small)[1]["accuracy"] - 0.05 > 0.5
    assert max(cores.largest.values()) < 65504 / 4


@pytest.mark.slow
@every_recipe
def test_fp16_gradients_at_full_size_neither_overflow_nor_vanish(demo, recipe):
    """One step of the real width and batch. docs/results.md has a whole run."""
    h, grads = main.settings(recipe), []
    for dtype in (torch.float16, torch.float32):
        torch.manual_seed(0)
        run = main.Run(main.SpeedyResNet(h), demo, h, dtype)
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
@every_recipe
def test_a_battery_compiles_each_shape_once_and_in_the_warm_up(tiny, recipe, compiler):
    counts = []
    for seed in range(2):
        watch = {"callback": lambda run: counts.append((compiler.frame_count, len(run.phases)))}
        record = train(tiny, recipe, compile=True, seed=seed, full_epochs=1, eval_every=1, **watch)[
            1
        ]
        assert record["compiled"] and not record["notes"]
    ((built, phases),) = set(counts)
    assert built == compiler.frame_count == phases + record["hyp"]["muon"]  # Muon is one more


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
