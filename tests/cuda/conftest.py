import pytest
import torch

from speedy_kernels import block, graphs, launch, stem


@pytest.fixture(autouse=True)
def no_earlier_programs(forget_programs):
    pass


@pytest.fixture
def captures(monkeypatch):
    """It gets an entry for each capture of a CUDA graph."""
    real, seen = graphs._capture, []
    monkeypatch.setattr(graphs, "_capture", lambda *given: seen.append(1) or real(*given))
    return seen


@pytest.fixture
def relaunch(monkeypatch):
    """Puts a function in the place of each kernel's launch. It is given the real launch first."""

    def relaunch(function):
        for module in (block, stem):
            monkeypatch.setattr(
                module, "launch_kernel", lambda *given: function(launch.launch_kernel, *given)
            )

    return relaunch


@pytest.fixture
def exact():
    """So that fp32 is fp32, and a maximum has the same winner on every path."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
