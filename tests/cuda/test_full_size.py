"""Runs at CIFAR-10's size: they capture once, never wait, and fit. No value matters here."""

import gc
import itertools

import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.runs.device import peak_memory
from speedy_kernels import accelerate, graphs
from tests.cuda.nets import Tiny, images, on_gpu
from tests.helpers import Watch, module_of, train

pytestmark = pytest.mark.cuda("clock")

GPU = {"device": "cuda", "precision": "fp16", "verbose": False, "eval_every": 0}


def full_set(script, count=50_000):
    x, x_test = (torch.randn(n, 3, 32, 32, device="cuda") for n in (count, count // 5))
    y, y_test = (torch.arange(n).cuda() % 10 for n in (count, count // 5))
    return script.Data(x, y, x_test, y_test, 10)


@pytest.fixture(scope="module")
def noise():
    pixels, labels = torch.randint(256, (9000, 3, 32, 32), dtype=torch.uint8), torch.arange(9000)
    return sc.load_data((pixels[:8000], labels[:8000] % 10, pixels[8000:], labels[8000:] % 10))


@pytest.mark.slow
@pytest.mark.stock
def test_a_series_sets_up_once_off_the_clock_and_fits(recipe, captures, monkeypatch, capsys):
    def set_up():
        return len(captures), torch._dynamo.utils.counters["frames"]["total"]

    def warm_up(*given):
        real(*given)
        counts.append(set_up())
        torch.cuda.reset_peak_memory_stats()

    script, counts = module_of(recipe), []
    data, real = full_set(script), script.warm_up
    monkeypatch.setattr(script, "warm_up", warm_up)
    script.speedrun(data, eval_every=6)
    assert peak_memory(data.train_images.device) < 3.5 * 2**30
    script.warm_up(data, script.hyp)  # of a second run
    assert captures and counts[0] == counts[1]
    said = capsys.readouterr()
    assert "with speedy_kernels" in said.out and not said.err


@pytest.mark.parametrize("how", ["as typed", "alone"])
def test_no_step_waits_for_the_gpu(recipe, how, monkeypatch):
    script = module_of(recipe)
    if how == "alone":
        monkeypatch.setattr(script, "accelerate", None)
    h = script.hyp | {"epochs": 3.0, "cutmix": 3}
    data = full_set(script, 4 * h["batch_size"])
    script.warm_up(data, h)
    steps = script.train_steps(script.make_net(data, h), data, h)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(steps)) == 12
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_package_adds_no_wait_and_a_callback_reads_its_batch_without_one(noise, recipe):
    def keep(run):  # the script itself waits at the end of each epoch
        torch.cuda.set_sync_debug_mode("error")
        kept.append((run.batch, run.loss))
        torch.cuda.set_sync_debug_mode("error" if run.step % run.per_epoch else "default")

    kept, batch_size = [], sc.settings(recipe)["batch_size"]
    try:
        record = sc.train(noise, recipe, callback=keep, batch_size=batch_size, epochs=3, **GPU)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(kept) == record["steps"] and record["graphed"]
    assert record["kernels"] == {"groups": {"used": True}, "stem": {"used": True}}


@pytest.mark.parametrize(
    "switches, graphed, fused",
    [
        ({"graphs": False}, False, True),
        ({"fused": False}, True, False),
        ({"channels_last": False}, True, False),
        pytest.param({"compile": True}, True, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_switch_turns_off_its_own_path(tiny, switches, graphed, fused):
    record = train(tiny, **GPU | switches, start_scale=1, tta=1)[1]
    assert record["graphed"] == graphed and bool(record["kernels"]) == fused
    assert record["kernels"].get("groups", {"used": False})["used"] == fused
    assert record["compiled"] == ("compile" in switches) and not record["notes"]


@pytest.mark.parametrize("epochs", [12.0, 0.6])
def test_a_lone_copy_says_what_to_install_and_meets_no_shape_on_the_clock(
    recipe, epochs, monkeypatch, capsys
):
    def shapes(calls):
        for function, args, *_ in calls:
            if "convolution" in str(function):  # cuDNN searches anew for each
                yield function, args[0].shape, args[1].shape, str(args[-1])

    script, marks = module_of(recipe), []
    monkeypatch.setattr(script, "accelerate", None)
    monkeypatch.setattr(script, "now", lambda _: marks.append(len(watch.calls)) or 0)
    with Watch() as watch:
        script.speedrun(full_set(script, 100), width=8, batch_size=12, epochs=epochs, eval_every=0)
    assert set(shapes(watch.calls[marks[0] :])) <= set(shapes(watch.calls[: marks[0]]))
    assert "as plain PyTorch" in (out := capsys.readouterr().out) and out.count("pip install") == 1


@pytest.mark.slow
def test_twenty_widths_all_get_the_kernels_and_only_the_last_few_keep_their_graphs():
    def graphs_alive():
        return sum(type(thing) is graphs.Graph for thing in gc.get_objects())

    gc.collect()
    before, reserved = graphs_alive(), []
    for width in range(168, 8, -8):  # the widest come first, so that a leak alone would add memory
        forward = accelerate(on_gpu(Tiny(width)))
        forward(images(512)).sum().backward()
        assert forward.report.stages.keys() == {"graphs", "groups", "stem"}
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert graphs_alive() - before == graphs.MOST_POOLS
    assert reserved[-1] <= reserved[graphs.MOST_POOLS]


def test_a_pool_drops_its_oldest_graph_and_captures_it_again(captures, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    forward, counts = accelerate(on_gpu(Tiny()), fused=False), [0]
    for batch_size in (2, 3, 2, 4, 2, 3):
        forward(images(batch_size)).sum().backward()
        counts.append(len(captures))
    assert [b - a for a, b in itertools.pairwise(counts)] == [2, 2, 0, 2, 0, 2]


def test_a_run_on_the_cpu_puts_nothing_on_the_gpu(like_cifar):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    sc.train(like_cifar, device="cpu", width=8, epochs=0.5, verbose=False)
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == before
