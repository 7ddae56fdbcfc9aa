"""lab/gpu.py, on a CPU."""

import os
import time

import pytest
import torch

import speedy_cifar as sc
from lab import gpu
from speedy_cifar.command import exit_status
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.records import read_results
from tests.helpers import one_line, python

SMALL = "--device cpu --recipes speedy --runs 2 --set width=8 batch_size=32 epochs=1".split()


@pytest.mark.slow
def test_it_runs_with_none_of_the_labs_libraries(tiny_file, tmp_path):
    for name in ("optuna", "hypothesis", "scipy", "matplotlib", "sqlalchemy"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    bare = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    where = "--data", tiny_file, "--out", tmp_path, "--only", "tests", "eager", "profile"
    done = python("lab/gpu.py", *SMALL, *where, env=os.environ | bare)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = read_results(tmp_path / "figures.jsonl")
    said = [(line["part"], line.get("outcome") or line["seed"]) for line in lines]
    eager = [("speedy eager", what) for what in (0, 1, "done")]
    assert said == [("tests", "done"), *eager, ("profile", "done")]
    assert not lines[1]["hyp"]["graphs"] and f"{lines[2]['accuracy']:.2%}" in done.stdout
    assert lines[1]["prompt_seconds"] > lines[1]["setup_seconds"] + lines[1]["train_seconds"]
    assert "test_no_step_waits" in done.stdout
    assert "convolution" in (tmp_path / "profile-speedy.txt").read_text()


def crashes(job):
    job.save({"seconds": 1.5, "accuracy": 0.5})
    os._exit(3)


def hangs(job):
    time.sleep(600)


def works(job):
    job.save({"seconds": 2.5, "accuracy": 0.25})


@pytest.mark.slow
def test_it_goes_on_past_a_crash_and_a_hang(tiny_file, tmp_path, monkeypatch, capsys):
    parts = [gpu._Part(f.__name__, n, f) for f, n in ((crashes, 1e6), (hangs, 1), (works, 300))]
    monkeypatch.setattr(gpu, "_parts", lambda *_: parts)
    words = [*SMALL, "--data", tiny_file, "--out", str(tmp_path)]
    assert exit_status(lambda: gpu.gpu(words)) == 1
    said = capsys.readouterr()
    rows = [" ".join(line.split()) for line in said.out.splitlines()[-4:-1]]
    assert rows == ["crashes failed 1.500 50.00%", "hangs out of time", "works done 2.500 25.00%"]
    assert "crashes, hangs did not finish" in said.err


def test_every_recipe_is_run_in_every_way():
    ways = ("first", "eager", "graphed", "unfused", "compiled")
    names = [part.name for part in gpu._parts(list(RECIPES), 3)]
    assert {f"{recipe} {way}" for recipe in RECIPES for way in ways} < set(names)
    assert (names[len(RECIPES)], names[-1]) == ("tests", "profile")
    assert gpu._parse([]).seconds < 580


@pytest.mark.slow
def test_one_run_of_each_recipe_comes_first_and_the_parent_opens_no_device(
    tiny_file, tmp_path, monkeypatch, patch, capsys
):
    def attempt(part, job, seconds):
        allowed[part.name] = seconds
        if "first" in part.name:
            part.work(job)
        return "done"

    def train(data, recipe, seed, **_):
        return None, {"recipe": recipe, "seconds": 1, "accuracy": 0.5}

    allowed = {}
    monkeypatch.setattr(gpu, "_attempt", attempt)
    patch("train", train)
    for name in ("choose_device", "load_data", "prepare"):  # each can make a CUDA context
        patch(name, lambda *_: pytest.fail("the parent did that"))
    gpu.gpu(["--device", "cpu", "--data", tiny_file, "--out", str(tmp_path)])
    assert list(allowed)[:3] == ["fast first", "speedy first", "95 first"]
    assert allowed["fast first"] > 120 and allowed["95 first"] > allowed["speedy first"] > 60
    runs = [line for line in read_results(tmp_path / "figures.jsonl") if "recipe" in line]
    assert [run["recipe"] for run in runs] == ["fast", "speedy", "95"]
    said = " ".join(capsys.readouterr().out.split())
    assert f"95 first done 1.000 50.00% {runs[2]['prompt_seconds']:.1f} s" in said


def test_with_no_data_and_no_network_it_times_noise(patch, capsys):
    def offline(_):
        raise sc.BadInput("cannot download CIFAR-10")

    patch("load_data", offline)
    data = gpu._load(None)
    assert data.train_images.shape == (50_000, 3, 32, 32) and "not CIFAR-10" in data.name
    assert "accuracies mean nothing" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_gpu_it_says_so_at_once(capsys):
    device = f"cuda:{torch.cuda.device_count()}"
    assert exit_status(lambda: gpu.gpu(["--device", device])) == 2
    one_line(capsys, device)
