import contextlib
import copy
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from lab.fp16 import TensorCores
from tests.helpers import SCRIPT, alone, every_recipe, module_of, same_weights, stock, train

SPEED_ALONE = "channels_last graphs fused winograd packing".split()
CHANGES = {
    "epochs": 2.5, "batch_size": 16, "validation": 0.3, "subset": 0.5, "translate": 0, "cutmix": 5,
    "width": 12, "whiten_eps": 0.1, "whiten_images": 10, "ema_every": 2, "tta": 1,
    "activation": "relu", "full_epochs": 0, "stem_bias_steps": 0, "loss_scale": 1e-9,
    "muon_rescale_gap": 1, "muon_rescale_growth": 2,
}  # fmt: skip
BASE = {  # so that every setting comes into play
    "speedy": {"epochs": 3, "ema_every": 3, "ema_from": 0.4},
    "fast": {"epochs": 3, "ema_every": 5, "ema_from": 0.6, "full_epochs": 1},
}


@pytest.fixture(scope="module")
def usual(tiny):
    return {recipe: train(tiny, recipe, **BASE[recipe])[1]["logits"] for recipe in BASE}


@pytest.mark.stock
@pytest.mark.parametrize(
    "recipe, key", [(r, key) for r in BASE for key in sc.settings(r) if key not in SPEED_ALONE]
)
def test_every_setting_changes_the_result(tiny, usual, recipe, key):
    base, before = BASE[recipe], usual[recipe]
    needed = {"widen_stem": {"both_signs": False}, "loss_scale": {"precision": "fp16"}}.get(key)
    default = sc.settings(recipe, **base)[key]
    value = (
        CHANGES[key] if key in CHANGES else not default if type(default) is bool else default / 2
    )
    with TensorCores() if needed else contextlib.nullcontext():
        if needed:
            before = train(tiny, recipe, **(base := base | needed))[1]["logits"]
        logits = train(tiny, recipe, **base | {key: value})[1]["logits"]
    assert logits.shape != before.shape or (logits - before).abs().max() > 1e-4


def test_the_same_seed_repeats_exactly_and_another_does_not(tiny, usual, recipe):
    same, other = (train(tiny, recipe, seed=s, **BASE[recipe])[1]["logits"] for s in (0, 1))
    assert same.equal(usual[recipe]) and not other.equal(same)


@pytest.fixture
def warming(monkeypatch):
    """`compile=True` then gives a run on a CPU its warm-up, and does nothing else."""
    for recipe in BASE:
        monkeypatch.setattr(module_of(recipe), "accelerate", None)


def test_warming_up_leaves_no_trace(tiny, recipe, warming):
    def noisy(images, targets):
        calls.append(len(images))
        return images + random.random() + np.random.rand() + torch.rand(1), targets

    calls = []
    cold = train(tiny, recipe, augment=noisy)[0]
    warm = train(tiny, recipe, augment=noisy, compile=True)[0]
    assert len(calls) == 3 * 8
    same_weights(warm, cold)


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
    h, smaller = sc.settings(), (100 / 1024) ** 0.5  # as the package scales the rates with a batch
    rates = {key: h[key] * smaller for key in ("lr", "bias_lr")}
    record = train(cifar, width=16, batch_size=100, epochs=1, precision="auto", **rates)[1]
    assert record["accuracy"] > 0.725


def test_the_record(tiny):
    record = train(tiny, epochs=2.5, eval_every=2)[1]
    logits = record.pop("logits")
    assert json.loads(json.dumps(record)) == record
    assert record["accuracy"] == int((logits.argmax(1) == tiny.test_labels).sum()) / 40
    facts = [record[key] for key in ("format", "steps", "train_examples", "test_examples")]
    assert facts == [2, 10, 128, 40] and record["classes"] == tiny.classes
    assert [row["epoch"] for row in record["history"]] == [1, 2, 2.5]
    assert ["accuracy_no_tta" in row for row in record["history"]] == [False, True, False]
    assert all(record[f"{clock}_seconds"] > 0 for clock in ("train", "eval", "setup"))


def test_what_is_on_each_clock(tiny, recipe, monkeypatch, patch, warming):
    def costly(real, cost):
        def function(*arguments):
            time[0] += cost
            return real(*arguments)

        return function

    time, script = [0.0], module_of(recipe)
    patch("now", lambda _: time[0])
    monkeypatch.setattr(script, "time", SimpleNamespace(perf_counter=lambda: time[0]))
    for name, cost in {"whitening": 100, "shrink": 1, "predict": 10_000}.items():
        monkeypatch.setattr(script, name, costly(getattr(script, name), cost))
    record = train(tiny, recipe, eval_every=1, tta=1, compile=True)[1]
    clocks = [record[f"{clock}_seconds"] for clock in ("setup", "train", "eval")]
    assert clocks == [10_108, 108, 10_000]  # on so small a set, the warm-up is a whole run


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
    assert SCRIPT.precision(torch.device("cuda"), {"precision": "auto"}) == precision
    assert SCRIPT.precision(torch.device("mps"), {"precision": "auto"}) == "fp32"


def test_a_script_names_its_device_and_gives_its_result(tiny, recipe, capsys):
    script, data, h = alone(tiny, recipe, epochs=0.25)
    run = script.speedrun(data, 3, **h)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first == "Training on cpu in fp32, with speedy_kernels, with seed 3"
    training = run.history[-1]["train_seconds"]
    assert run.h == h and run.data is data and run.seconds == training + run.eval_seconds
    times = f"in {run.seconds:.2f} s with TTA and {training:.2f} s without"
    assert last == f"Accuracy {run.accuracy:.2%}, {times}"


def test_a_warm_up_never_trains_the_callers_own_model(tiny, warming):
    nets = [stock()(3, 10)]
    nets.append(copy.deepcopy(nets[0]))
    train(tiny, make_model=lambda *_: nets[0])
    train(tiny, make_model=lambda *_: nets[1], compile=True)
    same_weights(*nets)
