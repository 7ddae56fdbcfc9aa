import re
import shlex
import sys

import pytest

import main
from tests.helpers import ROOT


@pytest.mark.slow
def test_every_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "speedy_cifar", main)
    monkeypatch.chdir(tmp_path)
    names = {}
    for kind, code in re.findall(
        r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/examples.md").read_text()
    ):
        if kind == "python":
            exec(code, names)
        else:
            assert not any(main.main(shlex.split(line)[1:]) for line in code.splitlines())
    said = capsys.readouterr().out
    trained, loaded = re.findall(r"Accuracy (\S+)", said)[-2:]
    assert trained == loaded
    for words in ("AdamW 3 runs", "[1000, 10]", "0.png\tcoarse rows", "This is coarse columns"):
        assert words in said
    assert int(re.search(r"worst tenth: (\d+)%", said)[1]) > 40  # chance finds 10
    assert int(re.search(r"ResNet-18 (\d+)%", said)[1]) > 70
    assert "SAM " in said and "At random 2 runs" in said
