"""lab/gpu.py, on a CPU and on the simulated GPU."""

import os
import re
from pathlib import Path

import pytest
import torch

import speedy_cifar as sc
from lab import gpu
from speedy_cifar.command import exit_status
from speedy_cifar.runs.records import read_results
from tests.helpers import SCRIPT, one_line, python, written

SMALL = "--recipes speedy --runs 2 --set width=8 batch_size=32 epochs=1".split()


@pytest.mark.slow
def test_it_runs_on_the_simulator_with_none_of_the_labs_libraries(like_cifar, tmp_path, simulator):
    for name in ("optuna", "hypothesis", "scipy", "matplotlib", "sqlalchemy"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    bare = os.environ | {"PYTHONPATH": str(tmp_path)}
    script = written(tmp_path / "mine.py", more="print('the edit counts')")
    where = "--data", like_cifar, "--out", tmp_path, "--only", "typed", "profile", "runs"
    done = python("lab/simulate.py", "clock", "lab/gpu.py", *SMALL, script, *where, env=bare)
    assert done.returncode == 0 and "the edit counts" in done.stdout, done.stdout + done.stderr
    typed, _, _, *runs, _, estimate = read_results(tmp_path / "figures.jsonl")
    assert typed["seconds"] == estimate["simulated_seconds"] < typed["prompt_seconds"]
    assert [(run["seed"], run["graphed"]) for run in runs] == [(1, True), (2, True)]
    assert re.search(rf"speedy runs +done .* 2 runs\) +{typed['seconds']:.2f} ", done.stdout)
    assert (tmp_path / "speedy-tuned.json").exists()


@pytest.mark.slow
def test_it_goes_on_past_a_crash_and_a_hang(tiny_file, tmp_path, monkeypatch, capsys, patch):
    result = "print('Accuracy 50.00%, in 1.50 s with TTA and 1.25 s without')"
    codes = {"crashes": f"{result}; exit(3)", "hangs": "import time; time.sleep(600)"}
    parts = [gpu._Part(name, 2, ["-c", code], True) for name, code in codes.items()]
    parts += [gpu._Part("works", 60, ["-c", result], True)]
    monkeypatch.setattr(gpu, "_parts", lambda *_: parts)
    for name in ("choose_device", "load_data", "prepare"):  # each can make a CUDA context
        patch(name, lambda *_: pytest.fail("the parent did that"))
    words = [*SMALL, "--device", "cpu", "--data", tiny_file, "--out", str(tmp_path)]
    assert exit_status(lambda: gpu.gpu(words)) == 1
    said = capsys.readouterr()
    rows = [" ".join(line.split()[:4]) for line in said.out.splitlines()[-4:-1]]
    assert rows == ["crashes failed 1.500 50.00", "hangs out of time", "works done 1.500 50.00"]
    assert "crashes, hangs did not finish" in said.err


def test_the_scripts_as_typed_come_first_and_all_fits_ten_minutes():
    args = gpu._parse(["--data", "cifar"])
    parts = gpu._chosen_parts(args)
    first = ["speedy as typed", "fast as typed", "airbench94", "speedy alone", "fast alone"]
    assert [part.name for part in parts] == [*first, "tests", "profile", "speedy runs", "fast runs"]
    assert parts[0].words == [SCRIPT.__file__, "--data", "cifar", "--seed", 0]
    assert sum(part.seconds or 0 for part in parts) < args.seconds <= 590 - gpu._TO_SIMULATE


@pytest.mark.slow
def test_a_lone_copy_can_import_nothing_of_ours(like_cifar):
    words = "--data", like_cifar, "--width", 4, "--epochs", 1
    assert "as plain PyTorch" in python("-c", gpu._ALONE, "main.py", *words).stdout


def test_with_no_data_and_no_network_it_times_noise(patch, capsys, tmp_path):
    def offline(_):
        raise sc.BadInput("cannot download CIFAR-10")

    patch("load_data", offline)
    path, name = gpu._readable_data(None, tmp_path)
    assert [len(labels) for _, labels in SCRIPT.read_binary(Path(path))] == [50_000, 10_000]
    assert "not CIFAR-10" in name and "accuracies mean nothing" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_gpu_it_says_so_at_once(capsys, tmp_path):
    device = f"cuda:{torch.cuda.device_count()}"
    assert exit_status(lambda: gpu.gpu(["--device", device, "--out", str(tmp_path)])) == 2
    one_line(capsys, device)
