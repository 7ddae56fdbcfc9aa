"""lab/estimate.py and lab/builds.py, which run a script on the simulated A100."""

import re

import pytest
from speedy_cifar.lab.simulator import build

from lab import builds, estimate
from lab.standings import FIGURES
from speedy_cifar import settings
from speedy_cifar.command import exit_status
from speedy_cifar.lab import figures, simulated
from speedy_cifar.scripts import script_for
from tests.helpers import one_line, written

pytestmark = pytest.mark.usefixtures("simulator")


@pytest.mark.slow
def test_it_takes_an_edited_copy_and_lists_its_work(tmp_path, capsys):
    more = "plain = shrink\nshrink = lambda *given: plain(*given).erf()"
    script = written(tmp_path / "mine.py", more=more, recipe="fast")
    estimate.estimate(["--set", str(script), "epochs=1", "subset=0.2", "--alone", "--top", "99"])
    said = capsys.readouterr().out
    assert "not measurements" in said and re.search(r"fast \(mine.py\): 0\.\d\d s with TTA", said)
    assert re.search(r"(?m)^erf +\S+ +6$", said) and "6 steps" in said  # the warm-up is left out
    assert "max_pool2d" in said and "pool_and_measure" not in said


@pytest.mark.slow
@pytest.mark.stock
def test_the_readmes_estimate_is_todays_and_the_run_fits(recipe):
    (row,) = (row for row in figures.read(FIGURES)["ours"] if row["command"] == recipe)
    found = simulated.estimate(script_for(recipe)[1], settings(recipe))
    assert found["seconds"] == pytest.approx(row["simulated"], abs=0.02)
    assert found["graphed"] and found["kernels"]["groups"]["used"] and not found["notes"]
    assert 2**30 < found["peak_memory_bytes"] < 3.5 * 2**30


def test_where_the_simulator_cannot_run_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(build, "obstacle", lambda: "the simulated GPU needs Linux")
    assert exit_status(lambda: estimate.estimate([])) == 2
    one_line(capsys, "needs Linux")


@pytest.mark.slow
def test_the_builds_are_counted(capsys):
    builds.builds(["--recipes", "fast"])
    recipe, count, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert recipe == "fast" and 6 <= int(count) <= 12
