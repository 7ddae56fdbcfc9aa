"""A step's types, layouts and FLOPs, in half precision and under Inductor, on a CPU."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import speedy_cifar as sc
from lab.fp16 import TensorCores
from tests.helpers import SCRIPT, Watch, alone, channels_last, every_recipe, train, written

pytestmark = pytest.mark.stock


def every_shape(recipe):
    return {"full_epochs": 1, "stem_bias_steps": 2} if recipe in ("fast", "95") else {}


@every_recipe
def test_products_are_in_half_precision_and_statistics_in_fp32(tiny, recipe):
    script, data, h = alone(tiny, recipe, precision="bf16", epochs=0.5)
    steps = script.train_steps(script.make_net(data, h), data, h)
    with Watch() as watch:
        list(steps)
    assert {"convolution_backward", "native_batch_norm"} <= {name for name, _ in watch.inputs()}
    for name, tensors in watch.inputs():
        if "batch_norm" in name:
            assert {t.dtype for t in tensors if t.ndim == 1} == {torch.float32}
        elif name.startswith(("convolution", "bmm", "baddbmm")):
            assert {t.dtype for t in tensors} == {torch.bfloat16}, name
        elif "softmax" in name or "foreach" in name:
            assert {t.dtype for t in tensors} <= {torch.float32}, name


def maps_of(tiny, recipe, **changes):
    """Each heavy operation's maps in a whole run, but for the images and the stem's filters."""
    with Watch() as watch:
        train(tiny, recipe, tta=1, **every_shape(recipe), **changes)
    heavy = ("convolution", "native_batch_norm", "max_pool", "gelu", "silu")
    calls = [(name, ts) for name, ts in watch.inputs() if name.startswith(heavy)]
    return [(name, t) for name, ts in calls for t in ts if t.ndim == 4 and t.shape[1] > 3]


@every_recipe
def test_every_map_stays_channels_last(tiny, recipe):
    maps = maps_of(tiny, recipe, precision="bf16")
    # The global maximum's gradient is channels-first, on feature maps of at most 3x3.
    assert [name for name, t in maps if not channels_last(t) and t.shape[2] > 3] == []
    assert all(channels_last(t) for name, t in maps if name.startswith("convolution"))
    assert len(maps) > 100


def test_with_channels_last_off_no_convolution_or_batchnorm_gets_it(tiny, recipe):
    maps = maps_of(tiny, recipe, channels_last=False)
    maps = [t for name, t in maps if name in ("convolution", "native_batch_norm")]
    assert len(maps) > 30 and all(t.is_contiguous() for t in maps)


def test_the_recorded_flops_are_those_of_the_whole_run(tiny, recipe):
    script, data, h = alone(tiny, recipe, **every_shape(recipe))
    net = script.make_net(data, h)
    with FlopCounterMode(display=False) as counter:
        list(script.train_steps(net, data, h))
    assert train(tiny, recipe, **every_shape(recipe))[1]["flops"] == counter.get_total_flops()


def test_the_backward_pass_shortens_once_the_stems_bias_rests(tiny):
    script, data, h = alone(tiny, "fast", stem_bias_steps=1, start_scale=1.0)
    steps, flops = script.train_steps(script.make_net(data, h), data, h), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            next(steps)
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == 32 * 2 * (31 * 31 * 24 * 8 * 9)  # the first input gradient


def test_muon_takes_the_layers_of_one_shape_together(tiny):
    script, data, h = alone(tiny, "fast")
    steps = script.train_steps(script.make_net(data, h), data, h)
    with Watch() as watch:
        next(steps)
    stacks = [len(tensors[0]) for name, tensors in watch.inputs() if name == "bmm"]
    assert sorted(stacks) == [1] * 9 + [3] * 3


def test_the_resize_is_one_that_cuda_does_in_parallel():
    """UpSampleBilinear2d.cu asks for channels-last and at least 16 channels."""
    images = torch.randn(6, 3, 32, 20)
    with Watch() as watch:
        small = SCRIPT.shrink(images, 0, SCRIPT.hyp | {"start_scale": 0.75})
    ((given,),) = [tensors for name, tensors in watch.inputs() if "bilinear" in name]
    assert given.shape[1] >= 16 and given.stride(1) == 1
    plain = torch.nn.functional.interpolate(images, (24, 15), mode="bilinear")
    torch.testing.assert_close(small, plain)


@pytest.mark.slow
def test_fp16_learns_as_fp32_does(demo, recipe):
    small = {"subset": 0.4, "batch_size": 64, "epochs": 5}
    with TensorCores() as cores:
        half = train(demo, recipe, precision="fp16", **small)[1]
    assert half["accuracy"] > train(demo, recipe, **small)[1]["accuracy"] - 0.05 > 0.5
    assert max(cores.largest.values()) < 65504 / 4


@pytest.mark.slow
def test_fp16_gradients_at_full_size_neither_overflow_nor_vanish(demo, recipe):
    """One step of the real width and batch."""
    full, grads = {key: sc.settings(recipe)[key] for key in ("width", "batch_size")}, []
    for precision in ("fp16", "fp32"):
        torch.manual_seed(0)
        script, data, h = alone(demo, recipe, precision=precision, **full)
        with TensorCores():
            next(script.train_steps(net := script.make_net(data, h), data, h))
        grads.append([p.grad for p in net.parameters() if p.grad is not None])
    for half, exact in zip(*grads, strict=True):
        assert (half - exact).norm() < 0.15 * exact.norm()


@pytest.mark.slow
def test_inductor_trains_as_eager_does(tiny, recipe, forget_programs):
    one_shape = {"epochs": 0.75, "start_scale": 1.0, "residual": recipe == "speedy"}
    eager, fused = (train(tiny, recipe, compile=c, **one_shape)[1] for c in (False, True))
    assert fused["compiled"], fused["notes"]
    torch.testing.assert_close(fused["logits"], eager["logits"], atol=2e-3, rtol=2e-3)


def test_a_failed_compile_is_one_line_and_the_plain_run(tiny, monkeypatch, capsys, forget_programs):
    def no_compiler(*_):
        raise OSError("no g++")

    monkeypatch.setattr("torch._inductor.compile", no_compiler)
    plain, record = (train(tiny, compile=on, start_scale=1)[1] for on in (False, True))
    assert not record["compiled"] and record["logits"].equal(plain["logits"])
    assert capsys.readouterr().err.splitlines() == record["notes"] and "g++" in record["notes"][0]


@pytest.mark.parametrize("edit", ["accelerate = None", "accelerated = lambda net, h: net"])
def test_a_script_that_does_without_accelerate_is_not_compiled(tiny, tmp_path, edit):
    record = train(tiny, script=written(tmp_path / "mine.py", more=edit), compile=True)[1]
    assert not record["compiled"] and "without compiling" in record["notes"][0]
