"""Result lines: what they hold, and which of them count as the same run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from torch import nn

import speedy_cifar as sc
from lab import report
from speedy_cifar.command import main
from speedy_cifar.runs.records import append_result, read_results
from tests.datasets import arrays
from tests.helpers import FLAGS, command_on, damaged, train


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


def test_an_interval_stays_within_0_and_100():
    assert "0.00% to 100.00%" in sc.summary([0.3, 0.9])


def test_a_record_with_numpy_values_is_stored(tiny, tmp_path):
    net, record = train(tiny)
    mine = {"score": np.float32(0.5), "by class": {np.int64(1): np.arange(2)}, "at": Path("a")}
    sc.save_checkpoint(tmp_path / "net.pt", net, record | {"mine": mine})
    expected = {"score": 0.5, "by class": {1: [0, 1]}, "at": "a"}
    assert sc.load_checkpoint(tmp_path / "net.pt")[1]["mine"] == expected
    append_result(tmp_path / "results.jsonl", record | {"accuracy": np.float32(0.5)})
    assert read_results(tmp_path / "results.jsonl")[0]["accuracy"] == 0.5
    with pytest.raises(sc.BadInput, match="would not load"):
        sc.save_checkpoint(tmp_path / "net.pt", net, record | {"mine": nn.ReLU()})
    sc.load_checkpoint(tmp_path / "net.pt")


def test_resuming_counts_only_runs_of_the_same_code(tiny_file, tmp_path, hacked, capsys):
    words = tiny_file, "--runs", 2, "--out", tmp_path, "--resume"
    assert command_on(*words, script=hacked) == 0
    before = (tmp_path / "results.jsonl").read_bytes()
    capsys.readouterr()
    assert command_on(*words) == 0
    said = capsys.readouterr()
    assert "0 of 2 runs" in said.out and "other code" in said.err
    hacked.write_text(hacked.read_text() + "# A comment changes no run.\n")
    assert command_on(*words, script=hacked) == 0 and "2 of 2 runs" in capsys.readouterr().out
    after = (tmp_path / "results.jsonl").read_bytes()
    assert after.startswith(before) and len(after.splitlines()) == 4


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
    assert page.count("<td>2</td>") == 1 and "2 left out" in page and "different code" in page


def test_the_same_bytes_in_another_shape_or_with_other_classes_are_other_data(tmp_path):
    x, y = arrays(40, (12, 12, 3), 2)
    for extra in ({}, {}, {"x": x.reshape(40, 9, 16, 3)}, {"classes": ["cat", "dog"]}):
        np.savez(tmp_path / "set.npz", **{"x": x, "y": y} | extra)
        assert command_on(tmp_path / "set.npz", "--out", tmp_path, "--resume") == 0
    assert len(read_results(tmp_path / "results.jsonl")) == 3


def test_no_damaged_result_line_gives_a_traceback(tiny_file, tmp_path, capsys):
    assert command_on(tiny_file, "--out", tmp_path) == 0
    results = tmp_path / "results.jsonl"
    (record,) = read_results(results)
    results.write_text("".join(json.dumps(line) + "\n" for line in [*damaged(record), [], 3]))
    assert command_on(tiny_file, "--out", tmp_path, "--resume", "--runs", 2) == 0
    whole = read_results(results, runs_only=True)
    report.runs_section(whole[::7])
    report.pooled(whole)
    said = capsys.readouterr().err
    assert "it lacks 'seed'" in said and "its 'accuracy' is of the wrong type" in said
