import importlib.metadata
import os
import re
import tomllib

from tests.helpers import FLAGS, ROOT, python


def test_the_wheel_gives_one_module_and_one_command(tmp_path, tiny_file):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    assert built.returncode == 0, built.stderr
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, check=True)
    assert [path.name for path in site.glob("*.py")] == ["speedy_cifar.py"]
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert not any(file.parts[0] in ("lab", "tests") for file in installed.files)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    done = python(site / "bin/speedy-cifar", "--data", tiny_file, *FLAGS, **outside)
    assert done.returncode == 0 and "with TTA" in done.stdout, done.stderr


def test_the_three_lists_of_requirements_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", (ROOT / "main.py").read_text())[1]
    script = tomllib.loads(block.replace("\n# ", "\n"))
    assert script == {key: project[key] for key in ("requires-python", "dependencies")}
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]
