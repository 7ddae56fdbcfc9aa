"""A stored run stands in only while the files that it read, and torch, are as they were."""

import json
import shutil
import subprocess

import pytest

import speedy_cifar as sc
from lab import collect, report, sweep
from speedy_cifar.command import main
from speedy_cifar.lab import collection
from speedy_cifar.runs.records import read_results
from speedy_cifar.scripts import script_for
from tests.helpers import FLAGS, python, train, written

HERE = "import importlib, json, runpy\nHERE = Path(__file__).parent\n"
READS = {  # how a script may get a number from `gain.py` or `gain.json`: before main, and in a run
    "a module, by name": ("", "importlib.import_module('ga' + 'in').GAIN"),
    "a module, by path": ("", "runpy.run_path(str(HERE / 'gain.py'))['GAIN']"),
    "a file, in a run": ("", "json.loads((HERE / 'gain.json').read_text())"),
    "a file, at the start": ("GAIN = np.loadtxt(HERE / 'gain.json').item()", "GAIN"),
    "a file, through a module": ("import middle", "middle.GAIN"),
}


def project(folder, read, gain):
    folder.mkdir(exist_ok=True)
    (folder / "gain.py").write_text(f"GAIN = {gain}\n")
    (folder / "gain.json").write_text(gain)
    (folder / "middle.py").write_text("GAIN = float(open(__file__[:-9] + 'gain.json').read())")
    start, number = READS[read]
    more = f"{HERE}{start}\nplain = crop\ncrop = lambda *given: plain(*given) * {number}"
    return written(folder / "mine.py", more=more)


def resume(data, out):
    return ["--data", data, *FLAGS, "--epochs", "0.5", "--out", str(out), "--resume"]


@pytest.mark.parametrize("read", READS)
def test_every_seed_is_run_again_after_a_change_and_only_then(tiny_file, tmp_path, read):
    counts = []
    for gain in ("1", "1", "0.25", "1"):
        assert (
            main([*resume(tiny_file, tmp_path), "--runs", "2"], project(tmp_path, read, gain)) == 0
        )
        counts.append(len(runs := read_results(tmp_path / "results.jsonl")))
    assert counts == [2, 2, 4, 4] and len({run["weights_hash"] for run in runs}) == 4
    report.report([str(tmp_path)])
    assert (tmp_path / "report/runs.csv").read_text().count(",2.0,") == 2


@pytest.mark.slow
def test_what_a_module_read_before_the_package_was_called_counts(tiny_file, tmp_path):
    for gain in ("1", "0.25", "0.25"):
        script = project(tmp_path, "a file, through a module", gain)
        python(script, *resume(tiny_file, tmp_path), check=True)
    assert len(read_results(tmp_path / "results.jsonl")) == 2


def test_a_copied_project_checks_its_own_files(tiny_file, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    assert main(resume(tiny_file, a), project(a, "a file, in a run", "1")) == 0
    shutil.copytree(a, b)
    for gain, count in (("1", 1), ("0.25", 2)):
        assert main(resume(tiny_file, b), project(b, "a file, in a run", gain)) == 0
        assert len(read_results(b / "results.jsonl")) == count


def test_the_libraries_files_and_what_a_run_writes_are_not_listed(tiny, tmp_path):
    log = "HERE / 'log.txt'"
    more = f"{HERE}plain = make_criterion\ndef make_criterion(h):\n    ({log}).write_text('a')"
    more += f"\n    ({log}).read_text()\n    return plain(h)"
    assert train(tiny, script=written(tmp_path / "mine.py", more=more), width=32)[1]["files"] == {}


@pytest.mark.parametrize("question", ["compare --b lr=0.1", "search --space lr=0.1:1 --trials 2"])
def test_a_sweep_is_made_again_and_keeps_its_old_runs(tiny_file, tmp_path, trained, question):
    counts, answers = [], []
    for gain in ("1", "1", "0.25"):
        script = project(tmp_path, "a module, by name", gain)
        small = f"--device cpu --runs 2 --set {script} width=4 epochs=0.5".split()
        sweep.sweep([*question.split(), "--data", tiny_file, "--out", str(tmp_path), *small])
        counts.append(len(trained))
        newest = max(tmp_path.glob("*-*.json"), key=lambda path: path.stat().st_mtime_ns)
        answers.append(set(json.loads(newest.read_text())["run_keys"]))
    assert counts[0] == counts[1] == counts[2] / 2
    assert answers[0] == answers[1] and answers[0].isdisjoint(answers[2])
    assert {run["run"] for run in read_results(tmp_path / "results.jsonl")} == set.union(*answers)


def test_a_collection_is_made_again(tiny_file, tmp_path, monkeypatch):
    for gain, count in (("1", 1), ("1", 1), ("0.25", 2)):
        found = script_for(None, project(tmp_path, "a file, in a run", gain))
        monkeypatch.setattr(collection, "script_for", lambda _, found=found: found)
        monkeypatch.setattr(collection, "train", lambda *a, s=found[1], **k: train_with(s, *a, **k))
        small = "--device cpu --runs 2 --set width=4 epochs=0.5".split()
        collect.collect(["--data", tiny_file, "--out", str(tmp_path), *small])
        assert len([*tmp_path.glob("collect-*/")]) == count


def train_with(script, *arguments, **options):
    return sc.train(*arguments, script=script, **options)


def test_a_compilers_temporary_file_is_not_listed_and_a_callbacks_only_for_its_run(tiny, tmp_path):
    def callback(run):
        subprocess.run(["touch", made := tmp_path / "kernel.o"], check=True)
        made.read_bytes(), kept.read_bytes()
        made.unlink()

    (kept := tmp_path / "kept").write_text("a")
    assert list(train(tiny, callback=callback)[1]["files"]) == [str(kept)]
    assert train(tiny)[1]["files"] == {}


def test_a_docstring_changes_no_run(tiny, tmp_path):
    edits = (
        ('"""Train a small', '"""Mine. Train a small'),
        ('"""Give each image', '"""Give an image'),
    )
    copy = written(tmp_path / "mine.py", *edits)
    assert script_for(None, copy)[1].source_hash == script_for(None)[1].source_hash


def test_a_run_of_another_torch_is_made_again(tiny_file, tmp_path, capsys):
    assert main(resume(tiny_file, tmp_path)) == 0
    (run,) = read_results(path := tmp_path / "results.jsonl")
    path.write_text(json.dumps(run | {"versions": {"torch": "2.0.0"}}) + "\n")
    assert main(resume(tiny_file, tmp_path)) == 0
    assert len(read_results(path)) == 2 and "another torch" in capsys.readouterr().err
