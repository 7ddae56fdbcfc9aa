import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speedy_cifar.runs.records import read_results
from tests.helpers import ROOT


@pytest.mark.slow
def test_every_example_runs(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    for name in ("main.py", "fast.py"):
        shutil.copy(ROOT / name, tmp_path)
    names = {}
    page = (ROOT / "docs/examples.md").read_text()
    for kind, code in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        if kind == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-ec", code], check=True)
    said = capfd.readouterr().out
    trained = re.findall(r"Accuracy (\S+), in", said)[-1]  # the line after it is without TTA
    loaded = re.findall(r"Accuracy (\S+) on", said)[-1]
    assert trained == loaded
    for words in ("AdamW 3 runs", "[1000, 10]", "0.png\tcoarse rows", "This is coarse columns"):
        assert words in said
    assert int(re.search(r"worst tenth: (\d+)%", said)[1]) > 40  # chance finds 10
    assert int(re.search(r"ResNet-18 (\d+)%", said)[1]) > 70
    assert "For 95% of runs to reach 60.00%" in said
    assert names["panels"].flat[0].get_title().split("\nnot ")[0] in names["data"].classes
    assert "SAM " in said and "At random 2 runs" in said

    program = torch.export.load("net.pt2").module()
    for count in (1, 2, 7):
        images = torch.rand(count, 3, 20, 20)
        torch.testing.assert_close(program(images), names["plain"](images))

    (scores,) = read_results(tmp_path / "runs/scores/scores.jsonl")
    assert f"calibration error {scores['calibration_error']:.2%}" in said
    (suspects,) = tmp_path.glob("runs/labels/collect-*/suspects-0-3.csv")
    worst = next(csv.DictReader(suspects.read_text("utf-8-sig").splitlines()))
    assert (worst["path"], worst["rival"]) == ("patterns/coarse columns/10.png", "coarse rows")
    (kept,) = tmp_path.glob("runs/study/scripts/*.py")
    assert "F.relu(" in kept.read_text() and kept.read_text() != (ROOT / "fast.py").read_text()
    assert said.count("against defaults, seed for seed") == 2 and "AdamW against SGD" in said
    paper = tmp_path / "runs/paper/report"
    assert len([*paper.glob("search-*-how-does-accuracy-depend-on-lr.pdf")]) == 2
    assert len([*paper.glob("compare-*-how-fast-does-accuracy-rise.pdf")]) == 1
    (table,) = paper.glob("compare-*.tex")
    assert re.search(r"(?s)seconds.*\nSGD &.*\nAdamW &", table.read_text())
    assert names["runs"].groupby("arm").size()["script=relu.py muon_lr=0.1"] == 3
    losses = EventAccumulator("runs/board").Reload().Scalars("loss")
    assert [event.step for event in losses] == list(range(1, names["record"]["steps"] + 1))
