"""What can be proved about the GPU's path without one. docs/gpu.md lists the claims."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import speedy_cifar as sc
from lab.fp16 import TensorCores
from lab.shared import cost
from speedy_cifar.runs import loop
from speedy_cifar.scripts import script_for
from speedy_cifar.speed.cpu import Winograd
from tests.helpers import SCRIPT, Watch, alone, every_recipe, steps_of, train

pytestmark = pytest.mark.stock


def meta_run(recipe="speedy", **changes):
    return cost.meta_run(script_for(recipe)[1], sc.settings(recipe, **changes), cost.Meter())


def every_shape(recipe):
    return {"full_epochs": 1, "stem_bias_steps": 2} if recipe in ("fast", "95") else {}


@pytest.mark.parametrize("fused", [False, True])
@every_recipe
def test_no_step_waits_for_the_gpu_or_mixes_devices_or_types(recipe, fused):
    p_norm = {"pnorm": True} if recipe == "hlb" else {}
    with meta_run(recipe, fused=fused, graphs=False, **p_norm) as run, Watch() as watch:
        # Whatever needs a value raises on `meta`. A set of two batches has every kind of epoch.
        few = run.data._replace(train_images=run.data.train_images[: 2 * run.h["batch_size"]])
        list(run.script.batches(few, run.h))
        for step in [*(steps[0] for steps in run.phases.values()), run.steps - 1]:  # and a blend
            run.take(step)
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
        elif name not in ("copy_", "sub_"):  # Muon's update is cast as it is subtracted
            assert len(set(floats)) <= 1, name


def test_meta_does_catch_a_wait(monkeypatch):
    monkeypatch.setattr(SCRIPT, "crop", lambda images, _: images * images.max().item())
    with pytest.raises(RuntimeError, match="meta"), meta_run():
        pass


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
    assert [name for name, t in maps if not cost.channels_last(t)] == []
    assert len(maps) > 100


def test_with_channels_last_off_no_convolution_or_batchnorm_gets_it(tiny, recipe):
    maps = maps_of(tiny, recipe, channels_last=False)
    maps = [t for name, t in maps if name in ("convolution", "native_batch_norm")]
    assert len(maps) > 30 and all(t.is_contiguous() for t in maps)


def test_the_recorded_flops_are_those_of_the_whole_run(tiny, recipe):
    script, data, h = alone(tiny, recipe, **every_shape(recipe))
    net = script.make_net(data, h)
    with FlopCounterMode(display=False) as counter:
        list(steps_of(script, data, h, net))
    assert train(tiny, recipe, **every_shape(recipe))[1]["flops"] == counter.get_total_flops()


def test_the_backward_pass_shortens_once_the_stems_bias_rests(tiny):
    script, data, h = alone(tiny, "fast", stem_bias_steps=1, start_scale=1.0)
    steps, flops = steps_of(script, data, h, script.make_net(data, h)), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            next(steps)
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == 32 * 2 * (31 * 31 * 24 * 8 * 9)  # the first input gradient


def test_on_the_tuned_path_muon_takes_at_most_18_products_a_step():
    with meta_run("fast", graphs=False) as run, Watch() as watch:
        run.take(100)
    assert 0 < sum(name.endswith("bmm") for name, _ in watch.inputs()) <= 18


def test_on_the_tuned_path_the_whitening_and_the_projection_are_one_convolution():
    def convolutions(fused):
        with meta_run(graphs=False, fused=fused) as run, Watch() as watch:
            run.take(0)
        return [t[1].shape[2] for name, t in watch.inputs() if name == "convolution"]

    assert convolutions(False) == [2, 1, *[3] * 6] and 1 not in convolutions(True)


def test_the_resize_is_one_that_cuda_does_in_parallel():
    """UpSampleBilinear2d.cu asks for channels-last and at least 16 channels."""
    images = torch.randn(6, 3, 32, 20)
    with Watch() as watch:
        small = SCRIPT.shrink(images, 0, SCRIPT.hyp | {"start_scale": 0.75})
    ((given,),) = [tensors for name, tensors in watch.inputs() if "bilinear" in name]
    assert given.shape[1] >= 16 and given.stride(1) == 1
    plain = torch.nn.functional.interpolate(images, (24, 15), mode="bilinear")
    torch.testing.assert_close(small, plain)


def test_no_operation_of_a_step_first_runs_on_the_training_clock(tiny, recipe, capture, patch):
    def kinds(calls):
        for func, args, options, _ in calls:
            tensors = [] if func.is_view else cost.tensors(args, options)  # a view has no kernel
            shapes = [t.shape for t in tensors if "convolution" in str(func)]  # cuDNN tries each
            yield func, frozenset(t.dtype for t in tensors), *shapes

    marks = []
    patch("now", lambda _: marks.append(len(watch.calls)) or 0)  # its last call ends the set-up
    long = {"batch_size": 4, "epochs": 6, "subset": 0.5, "graphs": False, "fused": False}
    with Watch() as watch:
        ends = []
        train(tiny, recipe, callback=lambda run: ends.append(len(watch.calls)), **long)
    set_up, training = watch.calls[: marks[-1]], watch.calls[marks[-1] : ends[-1]]
    new = set(kinds(training)) - set(kinds(set_up))
    assert new == set() and len(set(kinds(training))) > 70 and len(ends) == 90


@every_recipe
def test_live_tensors_fit_three_gib_with_the_kernels_or_without(recipe):
    ways = [sc.settings(recipe, graphs=False, fused=on) for on in (True, False)]
    fused, plain = (cost.count(script_for(recipe)[1], h)["peak"] for h in ways)
    assert 60_000 * 3072 * 4 < fused <= plain <= 3 * 2**30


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
        with Winograd(), TensorCores():  # the first only makes the second's fp32 products sooner
            next(steps_of(script, data, h, net := script.make_net(data, h)))
        grads.append([p.grad for p in net.parameters() if p.grad is not None])
    for half, exact in zip(*grads, strict=True):
        assert (half - exact).norm() < 0.15 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_a_series_compiles_each_shape_once_and_every_step_runs_that(
    tiny, recipe, request, monkeypatch, graphs
):
    def backend(graph, inputs):
        built.append(graph)
        return lambda *given: ran.append(graph) or graph(*given)

    def note(run):
        counts.append(len(built))
        shapes.add((*run._pieces._images.shape, *learning(run)))

    def learning(run):
        return [weight.requires_grad for weight in run.net.parameters()]

    torch._dynamo.reset()
    built, ran, counts, shapes, real = [], [], [], set(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **o: real(f, backend=backend, fullgraph=True, **o)
    )
    capture = graphs and request.getfixturevalue("capture")
    how = every_shape(recipe) | {"fused": False, "precision": "bf16", "eval_every": 1}
    for seed in range(2):
        record = train(tiny, recipe, compile=True, seed=seed, callback=note, **how)[1]
        assert record["compiled"] and record["graphed"] == graphs and not record["notes"]
    assert set(counts) == {len(shapes)} and set(ran) == set(built)
    assert capture.call_count == 4 * len(shapes) if graphs else len(ran) >= 16


def test_a_run_whose_steps_never_ran_its_compiled_code_does_not_claim_it(tiny, monkeypatch, patch):
    monkeypatch.setattr(torch, "compile", lambda net, **_: net)
    assert train(tiny, compile=True)[1]["compiled"]
    patch(
        "rehearse",
        lambda *given, real=loop.rehearse: [real(*given)[0]._replace(shape=(2, 3, 9, 9))],
    )
    record = train(tiny, compile=True)[1]
    assert not record["compiled"] and "unlike any in the warm-up" in record["notes"][0]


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
