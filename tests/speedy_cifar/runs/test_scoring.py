"""--load and --predict: the figures of a saved net, on sets that train nothing."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.runs.evaluation import ImageScores
from speedy_cifar.runs.scoring import _calibration_error
from tests.datasets import arrays, write_cifar, write_folders
from tests.helpers import one_line, train

X, Y = arrays(30)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("net") / "net.pt"
    sc.save_checkpoint(path, *train(arrays(60, seed=1), tta_share=1.0))  # as `predict` has it
    return path


def logits_of(saved, x):
    return sc.predict(*sc.load_checkpoint(saved), torch.tensor(x).permute(0, 3, 1, 2))


def calibration_error(logits, labels):
    return _calibration_error(ImageScores.of(logits.split(2), labels))


def scores(saved, data, out):
    assert main(["--load", str(saved), "--data", str(data), "--out", str(out)]) == 0
    return [json.loads(line) for line in (out / "scores.jsonl").read_text().splitlines()]


def test_calibration_error_by_hand():
    # Four answers at 90%, of which two are right; and one at 60%, which is.
    logits = torch.tensor([[math.log(9), 0]] * 4 + [[0, math.log(1.5)]])
    error = calibration_error(logits, torch.tensor([0, 0, 1, 1, 1]))
    assert error == pytest.approx(0.8 * 0.4 + 0.2 * 0.4)
    assert calibration_error(logits[:1].repeat(10, 1), (torch.arange(10) > 8).long()) < 1e-6


def npz(root):
    np.savez(root / "a.npz", x_test=X, y_test=Y)


def folders(root):
    write_folders(root / "test", X, Y)
    write_folders(root / "val", X[:5], Y[:5])


def table(root):
    write_folders(root, X, Y * 0, ["test"])
    (root / "test.csv").write_text("\n".join(f"{i}.png,{y}" for i, y in enumerate(Y)))


def cifar_batch(root):
    folder = write_cifar(root / "c", np.tile(X, (6, 1, 1, 1)), np.tile(Y, 6))
    for batch in folder.glob("data_batch*"):
        batch.unlink()
    (folder / "batches.meta.txt").write_text("\n".join("0123456789"))


@pytest.mark.parametrize("write", [npz, folders, table, cifar_batch])
def test_a_set_with_only_a_test_split(saved, tmp_path, capsys, write):
    (root := tmp_path / "set").mkdir()
    write(root)
    (line,) = scores(saved, root, tmp_path)
    logits, labels = logits_of(saved, X), torch.tensor(Y)
    right = (logits.argmax(1) == labels).double()
    assert (line["format"], line["examples"], line["accuracy"]) == (1, 30, right.mean())
    assert line["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    error = calibration_error(logits, labels)
    assert line["calibration_error"] == pytest.approx(error, abs=1e-4)
    assert line["class_accuracies"] == [right[labels == c].mean() for c in range(10)]
    said = capsys.readouterr()
    assert f"calibration error {line['calibration_error']:.2%}" in said.out
    assert said.out.count(" of 3 ") == 10 and "probabilities too low" in said.err
    if write is not table:
        assert main(["--data", str(root)]) == 2  # it cannot train


def test_a_set_of_one_class(saved, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X[:3], y=[7] * 3)
    assert scores(saved, path, tmp_path)[0]["class_examples"] == [0] * 7 + [3, 0, 0]


@pytest.mark.parametrize("packed", [False, True])
def test_a_row_for_each_corruption(saved, tmp_path, capsys, packed):
    (root := tmp_path / "CIFAR-10-C").mkdir()
    sets = {"contrast": X // 2, "zoom_blur": 255 - X}
    for name, array in (sets | {"labels": np.uint8(Y)}).items():
        np.save(root / name, array)
    data = shutil.make_archive(root, "tar", tmp_path, root.name) if packed else root
    lines = scores(saved, data, tmp_path)
    for line, (name, x) in zip(lines, sets.items(), strict=True):
        loss = F.cross_entropy(logits_of(saved, x), torch.tensor(Y)).item()
        assert (line["corruption"], line["loss"]) == (name, pytest.approx(loss, rel=1e-4))
    rows = [row.split() for row in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["corruption", *sets, "mean"]
    assert rows[-1][-2] == f"{(lines[0]['loss'] + lines[1]['loss']) / 2:.4f}"


def test_predict_takes_folders_and_prints_names_as_text(saved, tmp_path, capsys):
    net, record = sc.load_checkpoint(saved)
    names = [f"\x1b[31m{n}" for n in range(10)]
    sc.save_checkpoint(path := tmp_path / "net.pt", net, record | {"classes": names})
    root = write_folders(tmp_path / "new", X[:3], [0, 0, 1], ["a\tb\n", "c"])
    (root / "notes.txt").write_text("no picture")
    assert main(["--load", str(path), "--predict", str(root), f"{root}/c/2.png"]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    files = ["a\\tb\\n/0.png", "a\\tb\\n/1.png", "c/2.png", "c/2.png"]
    assert [row[0] for row in rows] == [f"{root}/{file}" for file in files]
    answers = logits_of(saved, X[[0, 1, 2, 2]]).argmax(1)
    assert [row[1] for row in rows] == [f"\\x1b[31m{n}" for n in answers]
    (tmp_path / "empty").mkdir()
    assert main(["--load", str(path), "--predict", f"{tmp_path}/empty"]) == 2
    one_line(capsys, "no images")
