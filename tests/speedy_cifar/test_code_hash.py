"""A stored run stands in only for a run of the same code."""

import importlib
import os
import shutil
import sys

import pytest

from lab import sweep
from speedy_cifar import scripts
from speedy_cifar.command import main
from speedy_cifar.runs.records import read_results
from speedy_cifar.scripts import script_of
from tests.helpers import FLAGS, ROOT, SCRIPT, python, written

USES = {  # how a script may reach `aug.py`, or `pack/aug.py`
    "import": "import aug\nchange = aug.change",
    "from": "from aug import change",
    "in a function": "def change(x):\n    import aug\n    return aug.change(x)",
    "through another": "from middle import change",
    "a package's": "from pack import change",
    "by name": "import importlib\nchange = importlib.import_module('au' + 'g').change",
}


def project(folder, use, body="x"):
    (folder / "pack").mkdir(parents=True, exist_ok=True)
    (folder / "pack/__init__.py").write_text("from .aug import change")
    (folder / "middle.py").write_text("from aug import change")
    for name in ("aug.py", "pack/aug.py"):
        (folder / name).write_text(f"def change(x): return {body}\n")
    more = f"{USES[use]}\nplain = crop\ncrop = lambda *given: change(plain(*given))"
    return written(folder / "mine.py", more=more)


@pytest.mark.parametrize("use", USES)
def test_an_edit_of_an_imported_module_runs_the_seed_again(tiny_file, tmp_path, use):
    words = ["--data", tiny_file, *FLAGS, "--epochs", "0.5", "--out", str(tmp_path), "--resume"]
    for body in ("x", "x", "x  # a comment", "x.flip(2)"):
        assert main(words, project(tmp_path, use, body)) == 0
    first, second = read_results(tmp_path / "results.jsonl")
    assert first["test_loss"] != second["test_loss"]


def test_each_arm_of_a_sweep_finds_the_module_beside_it(tiny_file, tmp_path, trained):
    a, b = (project(tmp_path / n, "in a function", x) for n, x in (("a", "x"), ("b", "x.flip(2)")))
    small = "--device cpu --runs 2 --set width=4 epochs=0.5".split()
    where = "--data", tiny_file, "--out", str(tmp_path)
    sweep.sweep(["compare", "--a", str(a), "--b", str(b), *where, *small])
    assert len({record["test_loss"] for record in trained}) == 4
    assert str(tmp_path / "a") not in sys.path


def test_a_module_that_was_imported_before_its_edit_is_not_taken_for_known_code(
    tmp_path, monkeypatch
):
    project(tmp_path, "import")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scripts, "_BY_PATH", {})
    monkeypatch.delitem(sys.modules, "aug", raising=False)
    importlib.import_module("aug")
    assert script_of(project(tmp_path, "import", "-x")).source_hash.startswith("unknown")
    del sys.modules["aug"]


def test_a_modules_or_a_notebooks_globals_are_never_taken_for_known_code():
    assert script_of(SCRIPT).source_hash != script_of(vars(SCRIPT)).source_hash


SAVED_AS_IT_STARTS = """if os.environ.get("SAVE"):
    Path(os.environ["SAVE"]).write_text(Path("later").read_text())"""


@pytest.mark.slow
@pytest.mark.parametrize("name, runs", [("mine.py", 1), ("aug.py", 2)])
def test_a_file_that_is_saved_just_after_the_start_gets_its_own_run(
    tiny_file, tmp_path, name, runs
):
    """The package reads both again. The module is then saved once more, so it is not known."""
    script = project(tmp_path, "import")
    text = script.read_text().replace(
        "\n\ndef main() ->", f"\n{SAVED_AS_IT_STARTS}\n\ndef main() ->"
    )
    script.write_text(text)
    later = (
        (tmp_path / name)
        .read_text()
        .replace("return x", "return -x")
        .replace("change(p", "-change(p")
    )
    (tmp_path / "later").write_text(later)
    words = script, "--data", tiny_file, *FLAGS, "--out", ".", "--resume"
    for saving in (name, "", ""):
        python(*words, cwd=tmp_path, env=os.environ | {"SAVE": saving}, check=True)
    python(*words, "--out", "afresh", cwd=tmp_path, check=True)
    *old, new = (run["test_loss"] for run in read_results(tmp_path / "results.jsonl"))
    assert old == [new] * (runs - 1)
    assert new == read_results(tmp_path / "afresh/results.jsonl")[0]["test_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["speedy_cifar/runs/train.py", "speedy_kernels/block.py"])
def test_an_edit_of_the_packages_training_code_is_other_code(tmp_path, edited):
    for package in ("speedy_cifar", "speedy_kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "main.py", tmp_path)
    code = "from speedy_cifar.scripts import script_of; print(script_of().source_hash)"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == script_of().source_hash
    with (tmp_path / edited).open("a") as file:
        file.write("EDITED = True\n")
    assert python("-c", code, cwd=tmp_path, check=True).stdout.strip() != script_of().source_hash
