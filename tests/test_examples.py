import re
import shlex
import sys

import pytest

import main
from tests.helpers import ROOT

OPENING, *SECTIONS = (ROOT / "docs/examples.md").read_text().split("\n## ")
(RESNET,) = [section for section in SECTIONS if section.startswith("A stock ResNet")]


@pytest.fixture(autouse=True)
def as_if_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "speedy_cifar", main)
    monkeypatch.chdir(tmp_path)


def run(*sections):
    names = {}
    for kind, code in re.findall(r"(?s)```(\w+)\n(.*?)```", OPENING + "".join(sections)):
        if kind == "python":
            exec(code, names)
        else:
            assert not any(main.main(shlex.split(line)[1:]) for line in code.splitlines())


@pytest.mark.slow
def test_the_resnet_learns(capsys):
    run(RESNET)
    assert int(re.search(r"ResNet-18 (\d+)%", capsys.readouterr().out)[1]) > 70


def test_every_other_example_runs(capsys):
    run(*(section for section in SECTIONS if section != RESNET))
    said = capsys.readouterr().out
    trained, loaded = re.findall(r"Accuracy (\S+)", said)[-2:]
    assert trained == loaded
    for words in ("AdamW 3 runs", "[1000, 10]", "0.png\tcoarse rows", "This is coarse columns"):
        assert words in said
    assert int(re.search(r"worst tenth: (\d+)%", said)[1]) > 40  # chance finds 10
    assert "SAM " in said and "At random 2 runs" in said
