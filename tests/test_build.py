"""speedy/ and its builder. Whether main.py is up to date is for `make lint` to say."""

import ast
import shutil
from collections import Counter

import pytest
import torch

from speedy import build
from speedy.training import train as from_modules
from tests.helpers import ROOT, edited, imported, train

FILES = [build.OPENING, *(file for part in build.PARTS for file in part)]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for file in [*FILES, "pyproject.toml"]:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / file)
    monkeypatch.setattr(build, "ROOT", tmp_path)
    return tmp_path


def edit(path, old, new):
    path.write_text(edited(path.read_text(), (old, new)))


def test_every_module_is_joined_and_fits_a_few_screens():
    there = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("speedy/**/*.py")}
    assert there - set(FILES) == {"speedy/build.py"}
    assert max(len((ROOT / file).read_text().splitlines()) for file in there) <= 350


def test_no_module_takes_a_name_that_another_has():
    """Apart they would not mind, but main.py has one namespace."""
    names = Counter()
    for file in FILES:
        nodes = ast.parse((ROOT / file).read_text()).body
        targets = [t for n in nodes for t in getattr(n, "targets", [getattr(n, "target", None)])]
        stored = [x for t in targets if t for x in ast.walk(t) if isinstance(x, ast.Name)]
        variables = {x.id for x in stored if isinstance(x.ctx, ast.Store)}
        names.update(variables | {node.name for node in nodes if hasattr(node, "name")})
    assert len(names) > 200 and [name for name, count in names.items() if count > 1] == []


def test_the_modules_train_as_the_file_built_from_them_does(tiny, tmp_path):
    text = build.joined()
    built = imported(tmp_path / "built.py", text)
    apart, joined = (train(tiny, "fast", script)[1] for script in (from_modules, built))
    torch.testing.assert_close(apart["logits"], joined["logits"], atol=0, rtol=0)
    lines = {line.strip() for file in FILES for line in (ROOT / file).read_text().splitlines()}
    assert all(line in text for line in lines if line.startswith("#"))


def test_an_edit_of_either_side_is_noticed_and_none_is_lost(clone, capsys):
    build.build([])
    build.build(["--check"])
    edit(clone / "speedy/recipe/settings.py", '"epochs": 12.6', '"epochs": 1.5')
    edit(clone / "main.py", '"width": 64', '"width": 7')
    with pytest.raises(SystemExit, match="1"):
        build.build(["--check"])
    assert "make main.py" in capsys.readouterr().err
    build.build([])
    assert '"epochs": 1.5' in (clone / "main.py").read_text()
    assert '"width": 7' in (clone / "main.py.bak").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "from speedy.speed.basics import say",
        "from speedy.recipe import settings",
        "from speedy.recipe.settings import hyp as usual",
        "import speedy.recipe.settings",
        "from .settings import hyp",
    ],
)
def test_an_import_that_joining_would_break_is_one_line(clone, capsys, line):
    edit(clone / "speedy/recipe/data.py", "import torch\n", f"import torch\n{line}\n")
    with pytest.raises(SystemExit, match="2"):
        build.build([])
    (said,) = capsys.readouterr().err.splitlines()
    assert "speedy/recipe/data.py" in said and not (clone / "main.py").exists()
