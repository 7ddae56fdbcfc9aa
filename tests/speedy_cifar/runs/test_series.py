"""A series of runs: its seconds, its checkpoints, and sharing it between processes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from speedy_cifar.command import main
from speedy_cifar.runs.records import read_results
from speedy_cifar.runs.summaries import driver
from tests.helpers import FLAGS, ROOT, one_line


@pytest.fixture
def words(tiny_file, tmp_path):
    return ["--data", tiny_file, *FLAGS, "--out", str(tmp_path)]


@pytest.mark.parametrize(
    "other, said",
    [
        ({"device": "Card 9"}, "ran on Card 9, not cpu"),
        ({"compile_seconds": 3.0}, "ran on cpu with --compile, not cpu"),
        ({}, None),
    ],
)
def test_only_seconds_that_were_measured_alike_are_shown(words, tmp_path, capsys, other, said):
    assert main(words) == 0
    (run,) = read_results(path := tmp_path / "results.jsonl")
    path.write_text(json.dumps(run | other | {"train_seconds": 2000.0}) + "\n")
    assert main([*words, "--runs", "2", "--resume"]) == 0
    last = capsys.readouterr().out.splitlines()[-3:-1]
    assert (float(last[1].split()[1]) > 1000) == (said is None)
    assert said is None or said in last[0]


def test_runs_with_other_fast_paths_have_a_mean_of_their_own(words, tmp_path, capsys):
    assert main(words) == 0
    (run,) = read_results(path := tmp_path / "results.jsonl")
    path.write_text(json.dumps(run | {"graphed": True, "train_seconds": 77.0}) + "\n")
    assert main([*words, "--runs", "2", "--resume"]) == 0
    stored, fresh = capsys.readouterr().out.splitlines()[-3:-1]
    assert stored.endswith("77.000 s of training, on cpu, graphed") and fresh.endswith("on cpu")


def test_saving_over_another_runs_net_is_said(words, tmp_path, capsys):
    saving = [*words, "--epochs", "12", "--save", str(tmp_path / "net.pt")]
    for seed, replaces in (("3", False), ("3", False), ("4", True)):
        assert main([*saving, "--seed", seed]) == 0
        assert ("net.pt, of seed 3" in capsys.readouterr().err) == replaces


@pytest.mark.parametrize("flag", ["--load", "--start-from"])
@pytest.mark.parametrize("made, given", [("fast", "speedy"), ("speedy", "fast"), ("speedy", "hlb")])
def test_a_recipe_that_contradicts_a_checkpoint_is_refused(
    words, tiny_file, tmp_path, capsys, flag, made, given
):
    assert main([*words, "--recipe", made, "--save", net := str(tmp_path / "net.pt")]) == 0
    assert main([flag, net, "--data", tiny_file, "--recipe", given]) == 2
    one_line(capsys, f"by the recipe {made}, and not by {given}")
    assert main([flag, net, "--data", tiny_file, "--recipe", made]) == 0


@pytest.mark.slow
def test_two_processes_that_resume_in_one_folder_share_the_seeds(words, tmp_path):
    command = [sys.executable, ROOT / "main.py", *words, "--epochs", "8", "--runs", "8", "--resume"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    said = [process.communicate()[0] for process in both]
    assert sorted(run["seed"] for run in read_results(tmp_path / "results.jsonl")) == [*range(8)]
    assert all("8 runs: mean" in output for output in said)
    assert any("s from the prompt to the first result" in output for output in said)


def test_a_series_on_cifar10_ends_with_all_that_a_claim_needs(words, tmp_path, capsys, patch):
    patch("target", lambda record: 0.05)
    assert main([*words, "--runs", "3"]) == 0
    runs = read_results(tmp_path / "results.jsonl")
    *_, test, seconds, setup = capsys.readouterr().out.splitlines()
    p = stats.ttest_1samp([run["accuracy"] for run in runs], 0.05, alternative="greater").pvalue
    assert test == f"One-sided t-test that the mean reaches 5%: p = {p:.2g}"
    training = np.array([run["train_seconds"] for run in runs])
    for clock in (training, training + [run["eval_seconds"] for run in runs]):
        assert f"{clock.mean():.3f} s (std {clock.std(ddof=1):.3f})" in seconds
    assert setup.startswith(f"cpu | torch {torch.__version__} | fp32")


def test_the_driver_is_asked_of_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert driver() == "unknown"
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65\necho 580.65\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert driver() == "580.65"
