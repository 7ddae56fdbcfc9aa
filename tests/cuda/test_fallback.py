"""A stage that fails, or gives another result, is one line and costs no other stage."""

import pytest
import torch

from speedy_kernels import graphs, launch, stem
from speedy_kernels.launch import tl
from tests.cuda.nets import Tiny, compare, images

pytestmark = [pytest.mark.cuda("values"), pytest.mark.usefixtures("exact")]


@pytest.mark.parametrize("kernel, left", [("_stem_kernel", "groups"), ("spread_gradient", "stem")])
def test_a_wrong_kernel_is_caught(relaunch, capsys, kernel, left):
    def wrong(real, function, grid, *arguments):
        real(function, grid, *arguments)
        if function.__name__ == kernel:
            arguments[3][-1, -1, -1] = 0.5  # one position of its output

    relaunch(wrong)
    report = compare(Tiny(), steps=1)
    (note,) = capsys.readouterr().err.splitlines()
    assert "differs from plain PyTorch" in note and report.notes == [note]
    assert report.stages.keys() == {left, "graphs"}


def test_kernels_that_cannot_launch_leave_the_graphs(relaunch):
    def no_compiler(*_):
        raise OSError("no gcc")

    relaunch(no_compiler)
    report = compare(Tiny())
    assert report.stages.keys() == {"graphs"}
    assert [note.rpartition(": ")[2] for note in report.notes] == ["no gcc."] * 2


def test_a_kernel_that_does_not_build_gives_tritons_cause(monkeypatch):
    def kernel(x):
        tl.arange(0, 3)

    monkeypatch.setattr(stem, "launch_kernel", lambda _, *a: launch.launch_kernel(kernel, *a[:2]))
    (note,) = compare(Tiny(width=6), steps=1).notes[:1]
    assert note == "The net goes without the stem's kernel: arange's range must be a power of 2."


@pytest.mark.parametrize("fault", ["idle", "stale"])
def test_a_wrong_replay_is_not_trusted(monkeypatch, fault):
    def without_the_batch(targets, sources, real=graphs._Copies):
        kept = [None if t is None or t.shape == (3, 3, 6, 6) else t for t in targets]
        return real(kept, sources)

    if fault == "idle":
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    else:
        monkeypatch.setattr(graphs, "_Copies", without_the_batch)
    report = compare(Tiny(), fused=False)
    assert not report.stages and "a replay differs" in report.notes[0]


def test_a_failed_compilation_is_the_plain_pass(monkeypatch):
    def no_compiler(*_):
        raise OSError("no g++")

    monkeypatch.setattr("torch._inductor.compile", no_compiler)
    report = compare(Tiny(), compile=True)
    assert report.stages.keys() == {"graphs"} and "no g++" in report.notes[0]


def test_a_failed_capture_leaves_the_process_fit_for_the_next():
    """It comes last, since if it fails the process may be unfit for any other test."""

    class Waiting(Tiny):
        def between(self, x):
            return x * torch.linalg.eigvalsh(x[0, 0] @ x[0, 0].T)[-1]  # a capture forbids its wait

    stream = torch.cuda.current_stream()
    report = compare(Waiting().requires_grad_(False).eval(), lambda f, *_: f(images()), fused=False)
    assert not report.stages and "without CUDA graphs" in report.notes[0]
    assert torch.cuda.current_stream() == stream and torch.randn(3, device="cuda").any()
    assert compare(Tiny(), fused=False).used("graphs")
