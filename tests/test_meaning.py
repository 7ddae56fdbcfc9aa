"""Results that mean what they say: which runs count as one, and what a saved net expects."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from lab import report
from speedy_cifar.command import main
from speedy_cifar.runs.evaluation import failure
from speedy_cifar.runs.records import append_result, read_results
from tests.datasets import arrays
from tests.helpers import FLAGS, ROOT, train


def test_a_stopped_run_is_neither_resumed_nor_pooled(tiny_file, tmp_path, capsys):
    _, stopped = train(tiny_file, callback=lambda run: run.stop())
    append_result(results := tmp_path / "results.jsonl", stopped)
    assert main(["--data", tiny_file, *FLAGS, "--out", str(tmp_path), "--resume"]) == 0
    assert "0 of 1 runs" in capsys.readouterr().out
    early, whole = report.pooled(read_results(results))
    assert "stopped after 1 steps" in early and "stopped" not in whole


def scaled(gain):
    return lambda logits, targets: gain * F.cross_entropy(logits, targets, reduction="none")


def test_runs_with_a_piece_of_ones_own_are_never_pooled(tiny):
    runs = [(0, 1.0), (1, 1.0), (0, 2.0)]
    records = [train(tiny, seed=seed, loss=scaled(gain), epochs=0.3)[1] for seed, gain in runs]
    assert [*map(len, report.pooled(records).values())] == [1, 1, 1]


@pytest.mark.parametrize("dtype, low, step", [("uint16", 1000, 8), ("float32", -3, 0.02)])
def test_export_takes_deep_pixels_as_the_set_has_them(dtype, low, step):
    x, y = arrays(40, (12, 12, 3), 2)
    deep = (low + step * x.astype(float)).astype(dtype)
    net, record = train((deep, y))
    as_bytes, raw = (torch.tensor(array).permute(0, 3, 1, 2) for array in (x, deep))
    expected = sc.predict(net, record, as_bytes, tta=1)
    for levels, images in ((None, raw), ((), as_bytes / 255)):
        logits = sc.export(net, record, levels)(images)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_the_manuals_onnx_is_one_file_for_any_batch(tiny, tmp_path, monkeypatch):
    from onnx.reference import ReferenceEvaluator

    net, record = train(tiny, width=4)
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[-1]
    exec(code, {"torch": torch, "export": sc.export, "net": net, "record": record})
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
    model = ReferenceEvaluator("net.onnx")
    for images in (tiny.test_images[:1], tiny.test_images[:3]):
        (logits,) = model.run(None, {"images": (images / 255).contiguous().numpy()})
        np.testing.assert_allclose(logits, sc.predict(net, record, images, tta=1), atol=1e-4)


def test_fine_tuning_keeps_the_size_and_every_run_starts_alike(tmp_path):
    # Only a net that has learnt is saved over another, so the classes are easy: dark and light.
    noise, y = arrays(256, classes=2)
    x = (noise // 8 + 200 * y[:, None, None, None]).astype(np.uint8)
    data = str(tmp_path / "easy.npz")
    np.savez(data, x_train=x[64:], y_train=y[64:], x_test=x[:64], y_test=y[:64])

    def run(*words):
        assert main(["--data", data, *FLAGS, *map(str, words)]) == 0
        assert not list(tmp_path.glob("unproven-*"))

    run("--image-size", 20, "--save", start := tmp_path / "b-seed0.pt")
    expected, record = train(data, start_from=start, seed=1)
    assert record["image_shape"] == [3, 20, 20]
    run("--start-from", start, "--save", tmp_path / "b.pt", "--runs", 2)
    net, _ = sc.load_checkpoint(tmp_path / "b-seed1.pt")
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), atol=0, rtol=0)
    run("--start-from", start, "--save", start, "--image-size", 24)
    assert sc.load_checkpoint(start)[1]["image_shape"] == [3, 24, 24]


def on_a_plateau(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    return [optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"indices": [0, 1] * 64}, "pass booleans"),
        ({"indices": torch.ones(128, dtype=torch.uint8)}, "pass booleans"),
        ({"rate": 0.5}, "lambda done: 0.5"),
        ({"callback": []}, "callback must be a function"),
        ({"make_optimizer": on_a_plateau}, "in a callback"),
        ({"seed": 10**20}, "64 bits"),
    ],
)
def test_a_mistaken_piece_is_refused_with_the_way_out(tiny, options, words):
    with pytest.raises(sc.BadInput, match=words):
        train(tiny, **options)


@pytest.mark.parametrize(
    "count, accuracy, words",
    [(18, 10 / 18, "too small to tell"), (18, 1 / 3, "too small"), (900, 0.34, "learnt nothing")],
)
def test_a_small_test_set_cannot_show_that_nothing_was_learnt(count, accuracy, words):
    record = {"accuracy": accuracy, "test_loss": 1, "split": "test", "own": ["make_optimizer"]}
    record["hyp"] = {}
    record |= {"steps": 100, "classes": list("abc")}
    assert words in failure(torch.arange(count) % 3, record)[1]


def test_an_interval_stays_within_0_and_100():
    assert "0.00% to 100.00%" in sc.summary([0.3, 0.9])


@pytest.mark.filterwarnings("ignore")
def test_stock_tools_take_the_trained_net(tiny, recipe, tmp_path):
    import onnx
    from onnx.reference import ReferenceEvaluator
    from torch.nn.utils import parameters_to_vector, prune

    net, record = train(tiny, recipe, width=4)
    expected = sc.predict(net, record, tiny.test_images[:2], tta=1)
    images = tiny.test_images[:2].contiguous() / 255
    torch.onnx.export(sc.export(net, record), (images,), path := f"{tmp_path}/a.onnx", dynamo=False)
    onnx.checker.check_model(path, full_check=True)
    model = ReferenceEvaluator(path)
    (logits,) = model.run(None, {model.input_names[0]: images.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert len(parameters_to_vector(net.parameters())) == sum(p.numel() for p in net.parameters())
    pruned = prune.l1_unstructured(net.groups[1].conv1, "weight", 0.5).weight
    assert (pruned == 0).sum() >= pruned.numel() // 2
