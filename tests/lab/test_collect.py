import contextlib
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import speedy_cifar as sc
from lab import collect, prune, report
from speedy_cifar.command import Parser, exit_status
from speedy_cifar.lab import store
from speedy_cifar.lab.scores import image_scores
from tests.datasets import arrays, write_folders
from tests.helpers import one_line


def test_the_scores_of_runs_whose_truth_is_known():
    """Image 0 is easy, 1 is right only when seen, 2 is always wrong, and 3 is always seen."""
    right, wrong = np.log([0.9, 0.06, 0.04]), np.log([0.2, 0.1, 0.7])
    runs = [
        {"seen": np.array([True, True, True, True]), "train_logits": [right, right, wrong, right]},
        {
            "seen": np.array([False, False, False, True]),
            "train_logits": [right, wrong, wrong, wrong],
        },
    ]
    runs = [run | {"train_logits": np.stack(run["train_logits"])} for run in runs]
    scores = image_scores(runs, np.zeros(4, int))
    np.testing.assert_allclose(scores["difficulty"], [0.1, 0.8, 0.8, 0.45])
    np.testing.assert_allclose(scores["suspicion"], np.log([0.06 / 0.9, 3.5, 3.5, 0.37 / 0.55]))
    np.testing.assert_allclose(scores["memorisation"], [0, 1, 0, np.nan])
    assert scores["rival"].tolist() == [1, 2, 2, 2]


@pytest.mark.slow
def test_it_finds_corrupted_labels_and_the_report_shows_them(tmp_path):
    names = ["<script>", *"bcdefghij"]
    rng, y = np.random.default_rng(0), np.arange(900) % 10
    colours = rng.integers(0, 200, (10, 3, 1, 1))  # a class is its colour
    x = (colours[y] + rng.integers(0, 50, (900, 3, 10, 10))).astype(np.uint8)
    np.savez(tmp_path / "set.npz", x=x, y=y, classes=names)
    where = ["--data", str(tmp_path / "set.npz"), "--out", str(tmp_path), "--device", "cpu"]
    small = "--runs 3 --corrupt 0.1 --set width=8 batch_size=32 epochs=4 tta=1".split()
    collect.collect([*where, *small])
    (folder,) = (path for path in tmp_path.glob("collect-*") if path.is_dir())
    given, scores = np.load(folder / "set.npz"), np.load(folder / "scores-0-2.npz")
    assert (given["test_labels"] == y[given["test_ids"]]).all()
    wrong = given["train_labels"] != y[scores["ids"]]
    assert wrong.sum() == 81 and scores["difficulty"][wrong].mean() > scores["difficulty"].mean()
    answer = json.loads(folder.with_suffix(".json").read_text())
    assert answer["found"]["suspicion"] > 0.7  # chance finds 0.1
    for image in answer["hardest"] + answer["mislabelled"]:
        np.testing.assert_array_equal(image["pixels"], x[image["id"]].transpose(1, 2, 0))
    report.report([str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert all(question in page for question in report.GALLERIES.values())
    assert "<script" not in page and "Left out" not in page


@pytest.fixture
def words(tiny_file, tmp_path):
    where = ["--data", tiny_file, "--out", str(tmp_path), "--device", "cpu", "--runs", "2"]
    return [*where, *"--set width=4 batch_size=16 epochs=1 validation=0.25".split()]


def test_it_resumes_and_keeps_what_each_run_saw(words, tmp_path, trained):
    collect.collect(words)
    collect.collect([*words, "--runs", "3"])
    assert [record["seed"] for record in trained] == [0, 1, 2]
    (answer,) = tmp_path.glob("collect-*.json")
    given = np.load(answer.with_suffix("") / "set.npz")
    assert sorted([*given["train_ids"], *given["test_ids"]]) == list(range(128))
    runs = [np.load(path) for path in sorted(tmp_path.glob("*/run-*.npz"))]
    for run, record in zip(runs, trained, strict=True):
        assert run["seen"].sum() == record["train_examples"] == len(run["train_logits"]) // 2
        assert (run["test_logits"].argmax(1) == given["test_labels"]).mean() == record["accuracy"]
    assert (runs[0]["seen"] != runs[1]["seen"]).any()


def test_a_run_that_another_worker_holds_is_left_to_it(words, tmp_path, trained, monkeypatch):
    parser = Parser()
    collect.add_options(parser)
    ours, other = (collect.Collection(parser.parse_args(words)) for _ in range(2))

    def meanwhile(seconds):
        if seconds:  # ours has done all that it could, and waits
            other._make(0)
            held.close()

    monkeypatch.setattr(store.time, "sleep", meanwhile)
    with contextlib.ExitStack() as held:
        held.enter_context(other.store.lock(f"job {other.name} 0"))
        ours.fill()
    assert [record["seed"] for record in trained] == [1, 0]


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_same_images_in_another_order_do_not_reuse_stored_logits(
    words, tiny_file, tmp_path, split
):
    arrays = dict(np.load(tiny_file))
    turned = {key: array[::-1] for key, array in arrays.items() if split in key}
    np.savez(tmp_path / "turned.npz", **arrays | turned)
    parser = Parser()
    collect.add_options(parser)
    folders = [
        collect.Collection(parser.parse_args([*words, "validation=0", "--data", str(path)])).folder
        for path in (tiny_file, tiny_file, tmp_path / "turned.npz")
    ]
    assert folders[0] == folders[1] != folders[2]


def test_a_damaged_run_is_named(words, tmp_path, capsys):
    collect.collect([*words, "--share", "1"])
    (path,) = tmp_path.glob("*/run-1.npz")
    path.write_bytes(path.read_bytes()[:100])
    assert exit_status(lambda: collect.collect([*words, "--share", "1"])) == 2
    one_line(capsys, path)


@pytest.mark.parametrize("drop", ["easiest", "hardest"])
def test_pruning_keeps_the_right_end_and_as_many_at_random(words, tmp_path, monkeypatch, drop):
    kept, real = [], collect.Collection.train

    def spy(self, rows, seed):
        kept.append(rows)
        return real(self, rows, seed)

    collect.collect(words)
    monkeypatch.setattr(collect.Collection, "train", spy)
    for _ in range(2):
        prune.prune([*words, "--drop", drop, "--pruned-runs", "2"])
    at_random, chosen, other_random, same = kept
    assert len(at_random) == len(chosen) and set(chosen) == set(same)
    assert set(at_random) != set(other_random)
    difficulty = np.load(next(tmp_path.glob("*/scores-*.npz")))["difficulty"]
    gap = difficulty[chosen].mean() - difficulty.mean()
    assert (gap > 0) == (drop == "easiest")
    report.report([str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert "By difficulty against at random" in page and "Left out" not in page


@pytest.mark.parametrize("split", ["", "train"])
def test_the_suspects_are_named_by_their_files(tmp_path, split):
    x, y = arrays(40, (12, 12, 3), 2)
    write_folders(tmp_path / "set" / split, x, y, names := ["=1+1", 'é, "b"'])
    if split:
        write_folders(tmp_path / "set/test", x[:4], y[:4], names)
    data = sc.load_data(tmp_path / "set")
    for paths, images in ((data.train_paths, data[0]), (data.test_paths, data[2])):
        assert torch.stack([sc.read_picture(path, (3, 12, 12)) for path in paths]).equal(images)
    where = ["--data", str(tmp_path / "set"), "--out", str(tmp_path), "--runs", "2"]
    collect.collect([*where, "--set", "width=4", "batch_size=8", "epochs=1", "validation=0.2"])
    (table,) = tmp_path.glob("collect-*/suspects-0-1.csv")
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    suspicion = np.load(table.with_name("scores-0-1.npz"))["suspicion"]
    paths = np.load(table.with_name("set.npz"))["train_paths"]
    assert [row["path"] for row in rows] == [
        paths[i] for i in np.argsort(-suspicion, kind="stable") if suspicion[i] > 0
    ]
    assert rows and table.read_bytes().startswith(b"\xef\xbb\xbf")
    shown = {"=1+1": "'=1+1", names[1]: names[1]}
    for row in rows:
        assert row["label"] == shown[Path(row["path"]).parent.name] != row["rival"]


def test_a_names_control_characters_are_not_printed(words, tiny_file, tmp_path, capsys):
    collect.collect([*words, "--data", str(shutil.copy(tiny_file, tmp_path / "a\x1b[2J\nb.npz"))])
    said = "".join(capsys.readouterr())
    assert r"a\x1b[2J\nb.npz" in said and "\x1b" not in said
