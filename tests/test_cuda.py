"""All that needs an NVIDIA GPU. It imports only torch, torchvision and pytest."""

import pytest
import torch

import main
from tests.helpers import every_recipe, finish, started, train
from tests.kernel_checks import Checks, check_block
from tests.test_pool import check_against_pytorch

pytestmark = pytest.mark.cuda
GPU = {"device": "cuda", "precision": "fp16"}


def test_the_pool_kernel():
    check_against_pytorch(main.mask_pool, "cuda")
    assert main.check_pool_kernel(main.choose_device("cuda")[0], torch.float16) is None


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


def test_at_full_size_every_family_is_equal_and_faster(demo, recipe):
    h = main.settings(recipe, epochs=4)
    run = main.Run(main.SpeedyResNet(h), demo.to(torch.device("cuda:0")), h, torch.float16)
    run.fuse()
    assert len(run.kernels) == (4 if h["muon"] else 3)
    assert all(trial["used"] for trial in run.kernels.values()), (run.kernels, run.notes)


def faults(record):
    """On a small net a family may be no faster, which is no fault."""
    return [note for note in record["notes"] if "no faster" not in note]


def test_the_resize():
    images = torch.randn(64, 3, 32, 32)
    small = main._deep_resize(images.cuda(), (24, 24)).cpu()
    torch.testing.assert_close(small, main.resize(images, (24, 24)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"graphs": False}, {}, {"fused": False}, {"trim_on_gpu": True}], ids=str
)
def test_every_fast_path_runs_and_learns(demo, recipe, options):
    for seed in range(2):
        record = main.train(demo, recipe, seed=seed, device="cuda", **options)[1]
        assert record["accuracy"] > 0.8 and not faults(record)
        assert bool(record["kernels"]) == record["hyp"]["fused"]
        assert record["graphed"] == record["hyp"]["graphs"]


def test_only_the_cpu_trims_by_default(tiny):
    assert train(tiny, **GPU)[1]["flops"] == train(tiny, trim=False)[1]["flops"]


@pytest.mark.parametrize("graphs", [False, True])
def test_no_step_waits(tiny, recipe, graphs):
    data = tiny.to(torch.device("cuda:0"))
    run = started(data, recipe, torch.float16, graphs=graphs, full_epochs=1)
    assert bool(run.graphs) == graphs
    torch.cuda.set_sync_debug_mode("error")
    try:
        finish(run)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.totals.isfinite().all()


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
    record = main.train(demo, "fast", device="cuda", compile=True, **one_shape)[1]
    assert record["compiled"] and record["graphed"] and not record["notes"]
    assert record["accuracy"] > 0.8 and not record["kernels"]


@pytest.mark.cifar
@pytest.mark.parametrize("compile", [False, True])
@every_recipe
def test_a_full_run(cifar, recipe, compile):
    record = main.train(cifar, recipe, device="cuda", compile=compile)[1]
    assert record["accuracy"] > (0.946 if recipe == "95" else 0.936)
    assert record["peak_memory_bytes"] <= 2 * 2**30
    assert record["compiled"] == compile and record["graphed"] and not record["notes"]


def test_a_failed_capture_falls_back(demo, monkeypatch):
    """Last, since if this fails the process may be unfit for any other test."""
    real, stream = main.loss_of, torch.cuda.current_stream()

    def waits(*args):
        loss, *rest = real(*args)
        loss.item()  # a capture forbids this
        return loss, *rest

    with monkeypatch.context() as patch:
        patch.setattr(main, "loss_of", waits)
        record = main.train(demo, device="cuda")[1]
    assert record["accuracy"] > 0.8 and "CUDA graphs are off" in faults(record)[0]
    assert torch.cuda.current_stream() == stream
    assert main.train(demo, device="cuda")[1]["graphed"]
