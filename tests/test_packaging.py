import importlib.metadata
import os
import re
import tomllib

import pytest

from tests.datasets import arrays, write_parquet
from tests.helpers import FLAGS, ROOT, python


@pytest.mark.slow
def test_the_wheel_gives_the_module_the_formats_and_the_command(tmp_path):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    assert built.returncode == 0, built.stderr
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, check=True)
    assert [path.name for path in site.glob("*.py")] == ["speedy_cifar.py"]
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert not any(file.parts[0] in ("lab", "tests") for file in installed.files)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert any(file.parts[0] == "speedy_formats" for file in installed.files)
    write_parquet(tmp_path / "set/train.parquet", *arrays(40, (9, 9)))
    done = python(site / "bin/speedy-cifar", "--data", "set", *FLAGS, **outside)
    assert done.returncode == 0 and "with TTA" in done.stdout, done.stderr


def test_the_three_lists_of_requirements_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", (ROOT / "main.py").read_text())[1]
    script = tomllib.loads(block.replace("\n# ", "\n"))
    assert script == {key: project[key] for key in ("requires-python", "dependencies")}
    assert (ROOT / "requirements.txt").read_text().split() == project["dependencies"]
