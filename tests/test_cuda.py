"""All that needs an NVIDIA GPU. It imports only torch, torchvision and pytest."""

import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.recipes.images import resize
from tests.helpers import SCRIPT, SMALL, every_recipe, finish, started, train
from tests.kernel_checks import Checks, check_block

pytestmark = pytest.mark.cuda
GPU = {"device": "cuda", "precision": "fp16"}


@pytest.mark.slow  # a build for every precision and form
class TestKernels(Checks):
    device = "cuda"


@pytest.mark.parametrize("pool", [True, False])
def test_a_large_block_has_the_values_of_fp64_and_repeats(pool):
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(check_block("cuda", torch.float16, torch.randn(64, 96, 31, 31), pool))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_at_full_size_every_stage_passes_its_check(demo, recipe):
    full = {key: sc.settings(recipe)[key] for key in SMALL}
    tuning = started(demo.to("cuda:0"), recipe, torch.float16, **full).tuning
    assert tuning.graphed and not tuning.notes
    assert [family["used"] for family in tuning.kernels.values()] == [True] * (
        2 + (recipe == "fast")
    )


def test_the_resize():
    images = torch.randn(64, 3, 32, 32)
    small = resize(images.cuda(), (24, 24)).cpu()
    torch.testing.assert_close(small, resize(images, (24, 24)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"graphs": False}, {}, {"fused": False}], ids=str)
def test_every_fast_path_runs_and_learns(demo, recipe, options):
    for seed in range(2):
        record = sc.train(demo, recipe, seed=seed, device="cuda", **options)[1]
        assert record["accuracy"] > 0.8 and not record["notes"]
        assert bool(record["kernels"]) == record["hyp"]["fused"]
        assert record["graphed"] == record["hyp"]["graphs"]


@pytest.mark.parametrize("graphs", [False, True])
def test_no_step_waits(tiny, recipe, graphs):
    data = tiny.to(torch.device("cuda:0"))
    run = started(data, recipe, torch.float16, graphs=graphs, full_epochs=1)
    assert run.tuning.graphed == graphs
    torch.cuda.set_sync_debug_mode("error")
    try:
        finish(run)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.net.head.weight.isfinite().all()


def test_a_callback_reads_each_replays_batch_without_waiting(tiny, recipe):
    def keep(run):
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps.append((run.batch, run.loss))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    steps = []
    record = train(tiny, recipe, callback=keep, cutmix=0, label_smoothing=0.0, **GPU)[1]
    assert record["graphed"] and len(steps) == 8
    for (ids, logits, losses), loss in steps:
        labels = tiny.train_labels.cuda()[ids]
        expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        torch.testing.assert_close([losses, loss], [expected, expected.mean()])


def test_a_compiled_step_is_graphed_and_learns(demo):
    """One shape, to be quick. lab/gpu.py compiles whole recipes."""
    one_shape = {"start_scale": 1.0, "sample_share": 1.0, "stem_bias_steps": 0}
    record = sc.train(demo, "fast", device="cuda", compile=True, **one_shape)[1]
    assert record["compiled"] and record["graphed"] and not record["notes"]
    assert record["accuracy"] > 0.8 and not record["kernels"]


def test_the_script_takes_the_tuned_path(demo):
    run = SCRIPT.speedrun(demo.to("cuda:0"), width=16, batch_size=128, epochs=4)
    assert run.dtype == torch.float16 and run.tuning.graphed and run.accuracy() > 0.8


def test_the_script_alone_learns_in_fp16(demo, monkeypatch):
    monkeypatch.setattr(SCRIPT, "workbench", None)
    run = SCRIPT.speedrun(demo.to("cuda:0"), width=16, batch_size=128, epochs=4)
    assert run.dtype == torch.float16 and type(run) is SCRIPT.Run and run.accuracy() > 0.8


@pytest.mark.cifar
@pytest.mark.parametrize("compile", [False, True])
@every_recipe
def test_a_full_run(cifar, recipe, compile):
    record = sc.train(cifar, recipe, device="cuda", compile=compile)[1]
    assert record["accuracy"] > (0.946 if recipe == "95" else 0.936)
    assert record["peak_memory_bytes"] <= 2 * 2**30
    assert record["compiled"] == compile and record["graphed"] and not record["notes"]


def test_a_failed_capture_falls_back(demo, monkeypatch):
    """Last, since if this fails the process may be unfit for any other test."""
    stream = torch.cuda.current_stream()

    def waits(x, filters, bias=None):
        x.sum().item()  # a capture forbids this
        return False

    with monkeypatch.context() as patch:
        patch.setattr("speedy_cifar.speed.stem.stem_suits", waits)
        record = sc.train(demo, device="cuda")[1]
    assert record["accuracy"] > 0.8 and "without graphs" in record["notes"][0]
    assert torch.cuda.current_stream() == stream
    assert sc.train(demo, device="cuda")[1]["graphed"]
