import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
import venv
import zipfile

import pytest

from tests.helpers import FLAGS, ROOT, python, source_of, written


@pytest.fixture
def clone(tmp_path):
    """A git repository of the project's present files."""
    clone = tmp_path / "clone"
    for package in ("speedy_cifar", "speedy_kernels"):
        shutil.copytree(ROOT / package, clone / package, ignore=lambda *_: ["__pycache__"])
    for name in ("main.py", "fast.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    git = "git init -q && git add . && git -c user.name=test -c user.email= commit -qm copy"
    subprocess.run(git, shell=True, cwd=clone, check=True)
    return clone


@pytest.fixture
def elsewhere(tmp_path, tiny_file):
    """Runs a program of a new environment, in a folder that has somebody else's main.py.

    The environment borrows our libraries, but not our own install of the package.
    """
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "main.py").write_text("raise SystemExit('this is the wrong main.py')")
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def run(program, *words):
        command = [tmp_path / "env/bin" / program, *map(str, words)]
        return subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
        )

    return run


def install(elsewhere, *what):
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    done = elsewhere("python", "-m", "pip", "install", *offline, *what)
    assert done.returncode == 0, done.stderr


def edit(clone):
    written(clone / "fast.py", more="print('the edit counts')", recipe="fast")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clone", "wheel", "git URL", "editable"])
def test_the_main_job_runs_however_it_was_installed(clone, elsewhere, like_cifar, source):
    job = "--data", like_cifar, *FLAGS, "--recipe", "fast"
    if source == "wheel":
        python("-m", "hatchling", "build", "-t", "wheel", cwd=clone, check=True)
        (wheel,) = clone.glob("dist/*.whl")
        tops = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()}
        assert tops == {"speedy_cifar", "speedy_kernels"}
        install(elsewhere, wheel)
    elif source != "clone":
        install(elsewhere, *["-e", clone] if source == "editable" else [f"git+{clone.as_uri()}"])
    edit(clone)
    program = ("python", clone / "main.py") if source == "clone" else ("speedy-cifar",)
    done = elsewhere(*program, *job)
    assert done.returncode == 0 and "with TTA" in done.stdout, done.stderr
    assert ("the edit counts" in done.stdout) == (source in ("clone", "editable"))


@pytest.mark.slow
def test_after_an_edit_of_its_clone_an_installed_copy_is_refused(clone, elsewhere, tiny_file):
    install(elsewhere, clone)
    code = f"import speedy_cifar as sc; sc.train({tiny_file!r}, width=4, epochs=1)"
    assert elsewhere("python", "-c", code).returncode == 0
    edit(clone)
    done = elsewhere("speedy-cifar", "--data", tiny_file, *FLAGS)
    assert done.returncode == 2 and "pip install -e ." in done.stderr and not done.stdout


@pytest.mark.slow
def test_speedy_kernels_needs_neither_the_workbench_nor_triton():
    code = "import sys; sys.modules.update(speedy_cifar=None, triton=None); import speedy_kernels"
    python("-c", code, check=True)


def test_the_lists_of_requirements_agree(recipe):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", source_of(recipe))[1]
    script = tomllib.loads(block.replace("\n# ", "\n"))
    assert script == {key: project[key] for key in ("requires-python", "dependencies")}
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]
