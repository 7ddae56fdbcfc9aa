import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import pytest
from speedy_cifar.lab.simulator import build

from speedy_cifar.lab import COMMANDS
from speedy_cifar.presets import SCRIPTS
from tests.helpers import FLAGS, ROOT, python, source_of, written


@pytest.fixture
def clone(tmp_path):
    """A git repository of the project's present files."""
    clone = tmp_path / "clone"
    for package in ("speedy_cifar", "speedy_kernels", "lab"):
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
    if source in ("wheel", "git URL"):
        words = "compare --b lr=0.1 --runs 2 --set width=4 epochs=1 --data".split()
        assert "seed for seed" in elsewhere("speedy-cifar", "sweep", *words, like_cifar).stdout
        assert "report.html" in elsewhere("speedy-cifar", "report", "runs/study").stdout
    if source == "wheel":
        quick = "--data", like_cifar, "--set", "recipe=fast", "width=8", "epochs=1"
        done = elsewhere("speedy-cifar", "gpu", "--device", "cpu", "--runs", 1, *quick)
        assert done.returncode == 0 and "== profile" in done.stdout, done.stdout + done.stderr
        assert "== tests" not in done.stdout
        if not build.obstacle():
            assert "s with TTA" in elsewhere("speedy-cifar", "estimate", *quick[2:]).stdout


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


def names_in(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def imported(*files):
    """The distributions that these import, by a statement or by `import_module`."""
    text = "\n".join(file.read_text() for file in files)
    found = re.findall(r'(?m)^ *(?:from (\w+)\S* import |import (\w+))|import_module\("(\w+)', text)
    names = {"".join(groups) for groups in found} - sys.stdlib_module_names
    names -= {"speedy_cifar", "speedy_kernels", "lab"}
    return {name.lower().replace("_", "-").replace("pil", "pillow") for name in names}


def test_every_library_that_we_import_is_declared_and_every_command_is_in_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed, extras = (
        settings["project"]["dependencies"],
        settings["project"]["optional-dependencies"],
    )
    declared = names_in([*needed, *extras["formats"], *extras["lab"], *extras["peers"]])
    files = [file for top in ("speedy_*", "lab") for file in ROOT.glob(f"{top}/**/*.py")]
    assert imported(*files) - declared == {"triton"}  # torch brings the one that suits it
    included = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert {f"lab/{name}.py" for name in COMMANDS} <= included.keys()


def test_the_lists_of_requirements_agree(recipe):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", source_of(recipe))[1]
    script = tomllib.loads(block.replace("\n# ", "\n"))
    assert script["requires-python"] == project["requires-python"]
    assert imported(ROOT / SCRIPTS[recipe]) <= names_in(script["dependencies"])
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]
