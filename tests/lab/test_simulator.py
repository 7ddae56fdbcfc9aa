"""The simulated GPU itself, and the tests of tests/cuda on it."""

import os
import re

import pytest
import torch

from lab.simulator import build, prices
from tests.helpers import ROOT, python

pytestmark = pytest.mark.usefixtures("simulator")

MODES = {  # of each file of tests that the simulator can run
    file.name: mode
    for file in sorted((ROOT / "tests/cuda").glob("test_*.py"))
    for mode in re.findall(r'mark\.cuda\("(\w+)"\)', file.read_text())
}


def simulated(mode, *words, **options):
    done = python("lab/simulate.py", mode, *words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the real GPU")
@pytest.mark.parametrize("file", MODES)
def test_cuda(file, request):
    chosen = "-m", request.config.getoption("markexpr")
    said = simulated(MODES[file], "-m", "pytest", "-q", "--tb=short", f"tests/cuda/{file}", *chosen)
    assert " passed" in said and "it needs a GPU" not in said


TIMED = """import time, torch
a = torch.empty(4096, 4096, dtype=torch.float16, device="cuda")
def seconds(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    print(time.perf_counter() - started)
def small():
    for _ in range(100):
        a[0, :1].neg_()
seconds(lambda: a @ a)
seconds(small)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    small()
seconds(graph.replay)
try:
    torch.empty(2**30, device="cuda")
except torch.OutOfMemoryError:
    print(0)
"""


@pytest.mark.slow
def test_the_clock_on_sums_done_by_hand():
    said = simulated("clock", "-c", TIMED, env=os.environ | {"SIM_GIB": "2"})
    product, launched, replayed, _ = map(float, said.split())
    flops, operands = 2 * 4096**3, 3 * 2 * 4096**2
    assert product == pytest.approx(flops / 312e12 + operands / 1e12 + 14e-6)
    assert launched == pytest.approx(100 * prices.LAUNCH, rel=0.01)  # the host sets the pace
    assert replayed == pytest.approx(2 * prices.LAUNCH + 100 * prices.KERNEL, rel=0.01)


def test_what_it_lacks_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert build.obstacle() == "the simulated GPU needs g++"
    done = python("lab/simulate.py", "clock", "main.py")
    assert (done.returncode, done.stderr) == (2, "error: the simulated GPU needs g++\n")
