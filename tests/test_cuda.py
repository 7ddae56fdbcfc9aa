"""All that needs an NVIDIA GPU. It imports only torch, torchvision and pytest."""

import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.scaling import for_script
from tests.helpers import SCRIPT, SMALL, every_recipe, module_of, train, written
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
    record = train(demo, recipe, **full | GPU)[1]
    assert record["graphed"] and not record["notes"]
    used = {name for name, family in record["kernels"].items() if family["used"]}
    # The stem's kernel has no backward pass, and the projection of `speedy` learns.
    assert used == {"speedy": {"groups"}, "fast": {"groups", "stem", "muon"}}[recipe]


def test_the_resize():
    images, h = torch.randn(64, 3, 32, 32), SCRIPT.hyp | {"start_scale": 0.75}
    small = SCRIPT.shrink(images.cuda(), 0, h).cpu()
    torch.testing.assert_close(small, SCRIPT.shrink(images, 0, h), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"graphs": False}, {}, {"fused": False}], ids=str)
def test_every_fast_path_runs_and_learns(demo, recipe, options):
    for seed in range(2):
        record = sc.train(demo, recipe, seed=seed, device="cuda", **options)[1]
        assert record["accuracy"] > 0.8 and not record["notes"]
        assert bool(record["kernels"]) == record["hyp"]["fused"]
        assert record["graphed"] == record["hyp"]["graphs"]


@pytest.mark.parametrize("graphs", [False, True])
def test_no_step_waits(tiny, recipe, graphs):
    def forbid_waiting(run):  # but for the script's own, at the end of each epoch
        torch.cuda.set_sync_debug_mode("error" if run.step % run.per_epoch else "default")

    try:
        record = train(tiny, recipe, callback=forbid_waiting, epochs=6, graphs=graphs, **GPU)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert record["graphed"] == graphs and record["steps"] == 24


def test_an_edit_of_muon_counts(tiny, tmp_path):
    still = ('alpha=group["lr"])', "alpha=0)")
    net, record = train(tiny, script=written(tmp_path / "mine.py", still, recipe="fast"), **GPU)
    assert not record["kernels"]["muon"]["used"] and "edited" in record["notes"][0]
    assert net.groups[0].conv2.weight.count_nonzero() == 8  # it is still the identity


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
    assert record["accuracy"] > 0.8 and list(record["kernels"]) == ["muon"]


def test_a_script_alone_learns_in_fp16(demo, recipe, capsys):
    script = module_of(recipe)
    data, _ = for_script(script, demo, "cuda")
    slower = {key: script.hyp[key] / 3 for key in ("lr", "bias_lr")}
    assert script.speedrun(data, width=16, batch_size=128, epochs=4, **slower).accuracy > 0.8
    assert "on cuda:0 in fp16" in capsys.readouterr().out


def test_a_net_from_the_card_is_saved_and_scores_the_same_on_a_cpu(demo, recipe, tmp_path):
    net, record = sc.train(demo, recipe, device="cuda")
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    logits = sc.predict(*sc.load_checkpoint(tmp_path / "net.pt"), demo.test_images, "cpu", "fp32")
    assert SCRIPT.accuracy(logits, demo.test_labels) == pytest.approx(record["accuracy"], abs=0.01)


@pytest.mark.cifar
@every_recipe
def test_a_full_run(cifar, recipe):
    record = sc.train(cifar, recipe, device="cuda")[1]
    assert record["accuracy"] > RECIPES[recipe].target - 0.005
    assert record["graphed"] and not record["notes"]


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
