"""What each release stored still opens, whole. Its runs are shown as runs of other code."""

import contextlib
import json
import os
import shutil
import sqlite3

import numpy as np
import pytest
import torch

import speedy_cifar as sc
from lab import collect, gpu, report, sweep
from speedy_cifar.command import Parser, main
from speedy_cifar.lab import figures
from speedy_cifar.lab.scores import image_scores
from speedy_cifar.lab.store import Store
from speedy_cifar.runs.checkpoints import UNCHECKED
from speedy_cifar.runs.evaluation import ImageScores
from speedy_cifar.runs.prediction import logits_of
from speedy_cifar.runs.records import read_results
from tests.helpers import ROOT, python, train
from tests.release import pin

RELEASES = "1e4843c", "bdd57f2", "c4ff676", "c72acd6", "7f58191"
WITH_PACKAGE = os.environ | {"PYTHONPATH": str(ROOT)}


def folder_of(release):
    return ROOT / "tests/release" / release


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


RECORDS = {
    (release, record["recipe"]): record
    for release in RELEASES
    for record in lines_of(folder_of(release) / "results.jsonl")
    if "arm" not in record  # those are a sweep's
}
every_stored_run = pytest.mark.parametrize("release, recipe", RECORDS)


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Work in a folder as the release left it."""
    shutil.copytree(folder_of(release), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    pin.write_set("set.npz")
    with contextlib.closing(sqlite3.connect("study.db")) as study:
        study.executescript((tmp_path / "study.sql").read_text())
    return tmp_path


def test_every_line_is_read_whole(release, capsys):
    for path in folder_of(release).glob("*.jsonl"):
        assert read_results(path) == lines_of(path) != []
    scored = [line for line in lines_of(path.with_name("results.jsonl")) if "diverged" not in line]
    assert read_results(path.with_name("results.jsonl"), runs_only=True) == scored
    assert not capsys.readouterr().err


@every_stored_run
@pytest.mark.stock
def test_a_checkpoint_scores_as_it_did(stored, capsys, release, recipe):
    net, record = sc.load_checkpoint(f"{recipe}.pt")
    assert record == RECORDS[release, recipe] and scores_as_it_did(f"{recipe}.pt")
    folded = (release, recipe) == ("7f58191", "speedy")  # its projection, into the whitening
    weights = torch.load(f"{recipe}.pt", weights_only=True)["weights"]
    assert len(net.state_dict()) == len(weights) - folded
    assert main(["--load", f"{recipe}.pt", "--data", "set.npz"]) == 0
    said = capsys.readouterr().out
    assert f"Accuracy {record['accuracy']:.2%}" in said
    assert ("could not be checked" in said) == (release in RELEASES[:3])


@every_stored_run
@pytest.mark.stock
def test_a_checkpoint_is_fine_tuned(stored, release, recipe):
    net, record = train("set.npz", start_from=f"{recipe}.pt", **pin.SMALL)
    assert record["recipe"] == recipe
    assert (UNCHECKED in record["notes"]) == (release in RELEASES[:3])
    assert net.whiten.weight.equal(sc.load_checkpoint(f"{recipe}.pt")[0].whiten.weight)


@pytest.mark.parametrize("recipe", ["speedy", "fast"])
@pytest.mark.parametrize("release", ["c72acd6"])
@pytest.mark.stock
def test_fine_tuning_converts_the_old_units(stored, release, recipe):
    old = RECORDS[release, recipe]["hyp"]
    h = train("set.npz", start_from=f"{recipe}.pt", **pin.SMALL)[1]["hyp"]
    scale = old["loss_scale"] or old["batch_size"]
    assert h["bias_lr"] == pytest.approx(old["bias_lr"] * scale)
    assert h["lr"] == pytest.approx(old["lr"] * scale / (32**2 if recipe == "fast" else 1))
    shrinking = old["weight_decay"] * old["batch_size"]  # of a step at the peak rate
    assert h["lr"] * h["weight_decay"] == pytest.approx(shrinking)
    assert h["ema_from"] == pytest.approx(max(0, 1 - old["ema_epochs"] / old["epochs"]))
    assert h.keys() == sc.settings(recipe).keys()


@pytest.mark.parametrize("release", RELEASES[:4])
@pytest.mark.parametrize("mix", json.loads((folder_of(RELEASES[0]) / "mixes.logits").read_text()))
@pytest.mark.stock
def test_a_checkpoint_of_any_mix_of_flags_gives_its_logits_and_is_fine_tuned(stored, mix):
    images = torch.tensor(np.load("set.npz")["x_test"][:3]).permute(0, 3, 1, 2)
    then = torch.tensor(json.loads((stored / "mixes.logits").read_text())[mix])
    now = sc.predict(*sc.load_checkpoint(f"mix-{mix}.pt"), images, "cpu")
    assert (now - then).norm() < 1e-4 * then.norm()
    usual = {"device": "cpu", "precision": "fp32", "verbose": False}
    assert sc.train("set.npz", start_from=f"mix-{mix}.pt", **usual)[1]["failed"] != "blew up"


def scores_as_it_did(checkpoint, script=None):
    net, record = sc.load_checkpoint(checkpoint, script=script)
    data = sc.load_data("set.npz")
    logits = logits_of(net, record, data.test_images, "cpu", "auto")
    loss = ImageScores.of(logits, data.test_labels).loss
    return loss == pytest.approx(record["test_loss"], rel=1e-4)


@pytest.mark.parametrize("release", ["7f58191"])
def test_an_edited_copy_of_the_old_script_loads_its_net_but_does_not_train(stored):
    script = shutil.copy("relu.txt", "relu.py")  # that release's main.py, with a ReLU in its stem
    assert scores_as_it_did("relu.pt", script)
    typed = python(script, "--load", "relu.pt", "--data", "set.npz", cwd=stored, env=WITH_PACKAGE)
    assert typed.returncode == 0 and "Accuracy" in typed.stdout
    with pytest.raises(sc.BadInput, match="make your edit again"):
        train("set.npz", script=script)
    typed = python(script, *pin.WHERE, cwd=stored, env=WITH_PACKAGE)
    assert typed.returncode == 2 and "make your edit again" in typed.stderr
    assert typed.stderr.count("\n") == 1


@pytest.mark.parametrize("release", ["7f58191"])
@pytest.mark.stock
def test_a_net_that_adds_its_shortcut_twice_still_loads(stored):
    assert scores_as_it_did("two-shortcuts.pt")  # fast.py --third-conv --residual


@pytest.mark.parametrize("release", RELEASES[2:])
@pytest.mark.stock
def test_new_scores_are_added_after_the_old_and_have_their_keys(stored):
    before = lines_of(stored / "scores.jsonl")
    assert main([*pin.WHERE, "--load", before[0]["checkpoint"]]) == 0
    *kept, new = lines_of(stored / "scores.jsonl")
    assert kept == before and before[0].keys() <= new.keys()
    assert new["loss"] == pytest.approx(before[0]["loss"], rel=1e-4)


def test_old_results_stay_and_are_not_resumed(stored, capsys):
    before = lines_of(stored / "results.jsonl")
    assert main([*pin.WHERE, *pin.FLAGS, "--resume"]) == 0
    said = capsys.readouterr()
    assert "0 of 1 runs" in said.out and "other code" in said.err
    *kept, new = lines_of(stored / "results.jsonl")
    assert kept == before and before[0].keys() - new.keys() <= {"read_as"}


def test_an_old_study_keeps_its_runs_and_answers_when_it_goes_on(stored, capsys):
    answers = {path: path.read_bytes() for path in stored.glob("*.json")}
    before = Store(stored).records()
    assert len(before) == (stored / "study.sql").read_text().count('INSERT INTO "speedy_runs"')
    for question in pin.QUESTIONS:
        sweep.sweep([*question.split(), *pin.WHERE, *pin.SET])
    assert "other code" in capsys.readouterr().out
    after = Store(stored).records()
    assert len(after) > len(before) and all(record in after for record in before)
    assert all(path.read_bytes() == content for path, content in answers.items())


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_collections_runs_still_give_its_scores(stored):
    (folder,) = (path for path in stored.glob("collect-*") if path.is_dir())
    parser = Parser()
    collect.add_options(parser)
    collection = collect.Collection(parser.parse_args(pin.COLLECTION))
    collection.folder = folder
    scores = image_scores(
        map(collection.read, range(2)), np.load(folder / "set.npz")["train_labels"]
    )
    then = np.load(folder / "scores-0-1.npz")
    for name, values in scores.items():
        np.testing.assert_allclose(values, then[name], atol=1e-5)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_the_figures_of_a_card_are_read(release):
    lines = read_results(folder_of(release) / "figures.jsonl")
    seconds = lines[0]["train_seconds"] + lines[0]["eval_seconds"]
    assert gpu._table(lines)[1][:3] == ["fast eager", "done", f"{seconds:.3f}"]


@pytest.mark.parametrize("release", RELEASES[3:])
def test_a_timing_beside_the_peers_is_read(release):
    (race,) = read_results(folder_of(release) / "peers.jsonl")
    assert figures._lap(race, "airbench94").endswith(")") and figures._race_name(race)


def test_the_report_shows_all_of_it(stored, release):
    report.report(["."])
    page = (stored / "report.html").read_text()
    titles = ("Runs", "Inside one run", "Compare", "Search", "Checkpoint")
    titles += () if release == RELEASES[0] else ("Ablate", "Exchange", "Single images", "Prune")
    assert all(f"<h2>{title}</h2>" in page for title in titles) and "Left out" not in page
