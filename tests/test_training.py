import json

import pytest
import torch
from torch import nn

import speedy_cifar as sc
from speedy_cifar.runs.device import PRECISIONS, warn_of_idle_gpu
from speedy_cifar.speed.tuned import Tuned
from tests.helpers import SCRIPT, every_recipe, finish, same_weights, started, train

SPEED_ALONE = "channels_last graphs fused winograd packing".split()
FAST_ONLY = {
    "sample_share": 1.0, "full_epochs": 0, "hard_examples": False, "grow_until": 0.2,
    "stem_bias_steps": 0, "muon_lr": 0.1, "muon_momentum": 0.3, "muon_rescale": False,
}  # fmt: skip
CHANGES = FAST_ONLY | {
    "epochs": 2.5, "batch_size": 16, "validation": 0.3, "subset": 0.5, "translate": 0, "cutmix": 0,
    "cutmix_epochs": 1.0, "brightness": 0.1, "contrast": 0.1, "start_scale": 0.75, "width": 12,
    "widen_second": 1.5, "widen_third": 1.5, "activation": "silu", "whiten_eps": 0.1,
    "whiten_images": 10, "label_smoothing": 0.0, "warmup": 0.0, "decay_until": 0.5,
    "final_lr_ratio": 0.5, "ema_epochs": 0.0, "ema_every": 2, "ema_warmup": 0.0, "tta": 1,
}  # fmt: skip


BASE = {"epochs": 3, "full_epochs": 1, "ema_every": 5}  # so that every setting comes into play


@pytest.fixture(scope="module")
def usual(tiny):
    return {r: train(tiny, r, **BASE)[1]["logits"] for r in ("speedy", "fast")}


@pytest.mark.parametrize("key", [key for key in sc.settings() if key not in SPEED_ALONE])
def test_every_setting_changes_the_result(tiny, usual, key):
    recipe, default = "fast" if key in FAST_ONLY else "speedy", sc.settings()[key]
    value = (
        CHANGES[key] if key in CHANGES else not default if type(default) is bool else default / 2
    )
    logits = train(tiny, recipe, **BASE | {key: value})[1]["logits"]
    assert logits.shape != usual[recipe].shape or (logits - usual[recipe]).abs().max() > 1e-4


def test_the_same_seed_repeats_exactly_and_another_does_not(tiny, usual, recipe):
    same, other = (train(tiny, recipe, seed=s, **BASE)[1]["logits"] for s in (0, 1))
    assert same.equal(usual[recipe]) and not other.equal(same)


def test_warming_up_leaves_no_trace(tiny, recipe, request):
    cold = finish(started(tiny, recipe))
    request.getfixturevalue("capture")
    warm = finish(started(tiny, recipe, graphs=False, fused=False))
    assert isinstance(warm, Tuned) and not isinstance(cold, Tuned)
    same_weights(warm.net, cold.net)


@pytest.mark.slow
@every_recipe
def test_the_demo_is_learnt_with_no_settings(demo, recipe):
    assert sc.train(demo, recipe, verbose=False, eval_every=0)[1]["accuracy"] > 0.8


def test_colour_alone_does_not_separate_the_demo(demo):
    def colours(images):
        x = images.float() / 255
        return torch.cat([x.mean((2, 3)), x.std((2, 3)), torch.ones(len(x), 1)], 1)

    hot = nn.functional.one_hot(demo.train_labels).float()
    fit = torch.linalg.lstsq(colours(demo.train_images), hot).solution
    assert ((colours(demo.test_images) @ fit).argmax(1) == demo.test_labels).float().mean() < 0.15


@pytest.mark.slow
@pytest.mark.cifar
def test_one_narrow_epoch_of_cifar_learns(cifar):
    record = train(cifar, width=16, batch_size=100, epochs=1, precision="auto")[1]
    assert record["accuracy"] > 0.725


def test_the_record(tiny):
    record = train(tiny, epochs=2.5, eval_every=2)[1]
    logits = record.pop("logits")
    assert json.loads(json.dumps(record)) == record
    assert record["accuracy"] == int((logits.argmax(1) == tiny.test_labels).sum()) / 40
    facts = [record[key] for key in ("format", "steps", "train_examples", "test_examples")]
    assert facts == [1, 10, 128, 40] and record["classes"] == tiny.classes
    assert [row["epoch"] for row in record["history"]] == [1, 2, 2.5]
    assert [row["test_loss"] is None for row in record["history"]] == [True, False, True]
    assert all(record[f"{clock}_seconds"] > 0 for clock in ("train", "eval", "setup"))


def test_what_is_on_each_clock(tiny, monkeypatch, patch):
    time = [0.0]
    patch("now", lambda _: time[0])
    costs = {"make_net": 1000, "start": 100, "set_learning_rates": 1, "predict": 10_000}
    for name, cost in costs.items():
        real = getattr(SCRIPT.Run, name)

        def costly(*args, real=real, cost=cost, **options):
            time[0] += cost
            return real(*args, **options)

        monkeypatch.setattr(SCRIPT.Run, name, costly)
    record = train(tiny, eval_every=1, tta=1)[1]
    clocks = [record[f"{clock}_seconds"] for clock in ("setup", "train", "eval")]
    assert clocks == [1000, 108, 10_000]


def test_a_set_smaller_than_a_batch_in_any_shape(recipe):
    images, labels = torch.rand(13, 1, 9, 14), torch.arange(13) % 3
    record = train(
        (images[1:], labels[1:], images[:1], labels[:1]), recipe, batch_size=1024, epochs=6
    )[1]
    assert record["steps"] == 6 and record["logits"].shape == (1, 3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ones_own_model_optimizer_and_callback(tiny, precision):
    seen = []

    def make_model(channels, classes):
        return nn.Sequential(nn.Dropout(0.1), nn.Flatten(), nn.Linear(channels * 1024, classes))

    def note(run):
        (optimizer,) = run.optimizers
        seen.append((run.step, int(optimizer.state[run.net[2].weight]["step"])))

    own = {
        "make_model": make_model,
        "make_optimizer": lambda net: torch.optim.Adam(net.parameters()),
    }
    record = train(tiny, callback=note, precision=precision, epochs=8, **own)[1]
    assert seen == [(step, step) for step in range(1, 33)]
    assert record["history"][-1]["train_loss"] < record["history"][0]["train_loss"]


def test_validation_and_subset_are_stratified_and_apart(demo):
    data = sc.select(demo, sc.settings(validation=0.1, subset=0.5))[0]
    assert data.train_labels.bincount().tolist() == [225] * 10
    assert data.test_labels.bincount().tolist() == [50] * 10
    kept, held = ({image.numpy().tobytes() for image in part} for part in data[:4:2])
    assert not kept & held


@pytest.mark.parametrize(
    "capability, precision", [((6, 1), "fp32"), ((7, 0), "fp16"), ((8, 0), "fp16")]
)
def test_each_gpu_gets_a_precision_that_it_is_fast_at(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert SCRIPT.best_dtype(torch.device("cuda")) == PRECISIONS[precision]
    assert SCRIPT.best_dtype(torch.device("mps")) == torch.float32


@pytest.mark.parametrize(
    "cards, visible, cuda, words",
    [
        ("GPU 0: NVIDIA A100", None, "13.0", "driver for CUDA 13.0"),
        ("Failed to initialize NVML: Driver/library version mismatch", None, "13.0", "driver"),
        ("GPU 0: NVIDIA A100", None, None, "has no CUDA"),
        ("GPU 0: NVIDIA A100", "", "13.0", None),
        ("No devices found.", None, "13.0", None),
    ],
)
def test_an_unusable_card_is_told_once(
    tiny, tmp_path, monkeypatch, capsys, cards, visible, cuda, words
):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    warn_of_idle_gpu.cache_clear()
    train(tiny, epochs=0.25, device="cpu")
    assert not capsys.readouterr().err
    for _ in range(2):
        train(tiny, epochs=0.25, device="auto")
    lines = capsys.readouterr().err.splitlines()
    assert [words in line for line in lines] == ([True] if words else [])
