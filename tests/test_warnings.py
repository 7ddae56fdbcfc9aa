"""No wrong result in silence: failed runs, edited code, and data that only looks the same."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from lab import report
from speedy_cifar.command import main
from speedy_cifar.data.sets import Data
from speedy_cifar.runs.records import append_result, read_results
from tests.datasets import arrays
from tests.helpers import FLAGS, SCRIPT, one_line, train, written

MINE = """class Group(Group):
    def forward(self, x):
        return super().forward(x).relu()"""


def command(data, *more, script=None):
    return main(["--data", str(data), *FLAGS, *map(str, more)], script)


def test_a_run_that_blew_up_says_so_and_returns(tiny, capsys):
    def linear(channels, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, classes))

    record = train(tiny, make_model=linear, lr=512.0)[1]
    assert record["notes"] == capsys.readouterr().err.splitlines()
    assert "blew up" in record["notes"][0] and "Lower --lr" in record["notes"][0]


@pytest.mark.slow
def test_a_run_that_learnt_nothing_says_so_and_one_that_learnt_does_not(demo, capsys):
    def zero_head(channels, classes):  # a random head can beat chance before any training
        net = sc.SpeedyResNet(sc.settings(width=8), channels, classes)
        nn.init.zeros_(net.head.weight)
        return net

    short = {"subset": 0.2, "epochs": 1, "make_model": zero_head}
    (note,) = train(demo, rate=lambda done: 0, **short)[1]["notes"]
    assert "learnt nothing" in note and "--lr" in note and note in capsys.readouterr().err
    assert not train(demo, **short)[1]["notes"]


@pytest.fixture
def hacked(tmp_path):
    return written(tmp_path / "hacked.py", more=MINE)


def test_resuming_counts_only_runs_of_the_same_code(tiny_file, tmp_path, hacked, capsys):
    words = tiny_file, "--runs", 2, "--out", tmp_path, "--resume"
    assert command(*words, script=hacked) == 0
    before = (tmp_path / "results.jsonl").read_bytes()
    capsys.readouterr()
    assert command(*words) == 0
    said = capsys.readouterr()
    assert "0 of 2 runs" in said.out and "other code" in said.err
    hacked.write_text(hacked.read_text() + "# A comment changes no run.\n")
    assert command(*words, script=hacked) == 0 and "2 of 2 runs" in capsys.readouterr().out
    after = (tmp_path / "results.jsonl").read_bytes()
    assert after.startswith(before) and len(after.splitlines()) == 4


def test_an_edited_scripts_checkpoint_is_refused_by_the_stock_one(tiny, tmp_path, hacked, capsys):
    sc.save_checkpoint(path := tmp_path / "net.pt", *train(tiny, script=hacked))
    sc.load_checkpoint(path, script=hacked)
    assert not capsys.readouterr().err
    with pytest.raises(sc.BadInput, match="use the script that saved it"):
        sc.load_checkpoint(path, script=SCRIPT)
    sc.save_checkpoint(path, *train(tiny, script=written(hacked, more="hyp['lr'] /= 2")))
    sc.load_checkpoint(path, script=SCRIPT)  # that edit left the net as it was


def test_the_report_pools_only_like_with_like_and_each_seed_once(tiny, tmp_path):
    record = train(tiny)[1]
    others = [
        {"source_hash": "edited"},
        {"data_hash": "other"},
        {"image_shape": [3, 16, 64]},
        {"classes": record["classes"][::-1]},
        {"own": {"loss": "focal"}},
        {"hyp": record["hyp"] | {"epochs": 2.00001}},
    ]
    for changes in ({}, {}, {}, {"seed": 1}, *others):
        append_result(tmp_path / "results.jsonl", record | changes)
    groups = report.pooled(read_results(tmp_path / "results.jsonl"))
    assert [len(runs) for runs in groups.values()].count(1) == len(others) == len(groups) - 1
    report.report([str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert page.count("2 runs: mean") == 1 and "2 left out" in page and "different code" in page


def test_the_same_bytes_in_another_shape_or_with_other_classes_are_other_data(tmp_path):
    x, y = arrays(40, (12, 12, 3), 2)
    for extra in ({}, {}, {"x": x.reshape(40, 9, 16, 3)}, {"classes": ["cat", "dog"]}):
        np.savez(tmp_path / "set.npz", **{"x": x, "y": y} | extra)
        assert command(tmp_path / "set.npz", "--out", tmp_path, "--resume") == 0
    assert len(read_results(tmp_path / "results.jsonl")) == 3


def test_a_net_trained_with_validation_is_scored_on_both(tiny_file, tmp_path, capsys, recipe):
    path = tmp_path / "net.pt"
    assert command(tiny_file, "--recipe", recipe, "--validation", 0.5, "--save", path) == 0
    capsys.readouterr()
    assert main(["--load", str(path), "--data", tiny_file]) == 0
    validation, test = re.findall("Accuracy .*", capsys.readouterr().out)
    record = sc.load_checkpoint(path)[1]
    assert f"{record['accuracy']:.2%} on {record['test_examples']} validation" in validation
    assert "on 40 test images" in test


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--batch-size 1 --image-size 16", "--batch-size"),
        ("--batch-size 1 --image-size 20 --recipe fast", "--batch-size"),
        ("--epochs 1e8", "--epochs"),
        ("--width 640000", "--width"),
    ],
)
def test_a_run_that_cannot_be_made_is_one_line(tiny_file, capsys, words, cause):
    assert command(tiny_file, *words.split()) == 2
    assert one_line(capsys, cause).count("\n") == 1


def damaged(record):
    """The record without each field in turn, and with a wrong type in it."""
    for field in record:
        yield {key: value for key, value in record.items() if key != field}
        for wrong in (None, "x", 1.5, [[]], {"width": "x"}):
            yield record | {field: wrong}


def test_no_damaged_result_line_gives_a_traceback(tiny_file, tmp_path, capsys):
    assert command(tiny_file, "--out", tmp_path) == 0
    results = tmp_path / "results.jsonl"
    (record,) = read_results(results)
    results.write_text("".join(json.dumps(line) + "\n" for line in [*damaged(record), [], 3]))
    assert command(tiny_file, "--out", tmp_path, "--resume", "--runs", 2) == 0
    whole = read_results(results, runs_only=True)
    report.runs_section(whole[::7])
    report.pooled(whole)
    said = capsys.readouterr().err
    assert "it lacks 'seed'" in said and "its 'accuracy' is of the wrong type" in said


def test_no_damaged_checkpoint_gives_a_traceback(tiny, tmp_path, monkeypatch, patch):
    net, record = train(tiny, width=2, tta=1)
    whole = {"format": 1, "weights": net.state_dict(), "record": record}
    few = Data(*(tensor[:4] for tensor in tiny[:4]), tiny.classes, "few")
    patch("load_data", lambda *_: few)
    torch.save(whole, path := tmp_path / "net.pt")
    statuses = set()
    for saved in (*damaged(whole), *(whole | {"record": r} for r in damaged(record)), [1]):
        monkeypatch.setattr(torch, "load", lambda *_, saved=saved, **__: saved)
        statuses.add(main(["--load", str(path)]))
    assert statuses == {0, 2}
