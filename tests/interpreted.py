"""The fused kernels in Triton's interpreter. tests/test_kernels.py runs this, with it on."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from triton.runtime import interpreter

from lab.fp16 import TensorCores
from speedy_cifar.speed import launch
from tests import pretend
from tests.helpers import train
from tests.kernel_checks import Checks


@pytest.fixture(autouse=True)
def new_memory_is_nan():
    """So that a gap in an output shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def no_idle_work(monkeypatch):
    """Half of the interpreter's time goes on two things that change no result."""
    builder, Function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    # It works out whether each integer overflows, and outside its debug mode ignores the answer.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    def call(helper, *args, **kwargs):
        """A launch patches the language for its kernel, and each call of a helper would again."""
        if helper.fn.__module__.startswith("speedy_cifar"):
            return helper.rewrite()(*args, **kwargs)
        return real(helper, *args, **kwargs)

    real = Function.__call__
    monkeypatch.setattr(Function, "__call__", call)


class TestValues(Checks):
    device = "cpu"


@pytest.fixture
def launches(patch, capture):
    """The kernels that are launched. A pretend graph replays them too."""

    def launched(kernel, *arguments):
        names.append(kernel.__name__)
        with _disable_current_modes():  # the interpreter's own copies are no part of the step
            real(kernel, *arguments)

    def recorded(*arguments):
        launched(*arguments)
        if isinstance(graph := _get_current_dispatch_mode(), pretend.Graph):
            graph.calls.append((launched, arguments, {}, None))

    names, real = [], launch.launch_kernel
    patch("launch_kernel", recorded)
    patch("_TILE", (512, 32))  # the interpreter's time goes by programs
    patch("_STEM_TILE", (1024, 32))
    patch("_MUON_BLOCK", 256)
    return names


@pytest.fixture
def few(tiny):
    x, y, x_test, y_test = tiny[:4]
    return x[:16, :, :18, :19], y[:16], x_test[:4, :, :18, :19], y_test[:4]


NARROW = {"width": 16, "widen_second": 0.5, "widen_third": 0.5, "batch_size": 8}
NARROW |= {"start_scale": 1.0, "loss_scale": 8, "ema_from": 0.5, "ema_every": 1}
EVERY_SHAPE = {"speedy": {}, "fast": {"full_epochs": 1, "stem_bias_steps": 1}}


def test_a_whole_run_is_the_plain_one(few, recipe, launches):
    small = NARROW | EVERY_SHAPE[recipe]
    plain = train(few, recipe, fused=False, graphs=False, **small)
    assert not launches
    net, record = train(few, recipe, graphs=recipe == "fast", **small)
    used = [name for name, entry in record["kernels"].items() if entry["used"]]
    assert used == ["groups", "stem", "muon"][: 1 if recipe == "speedy" else 3]
    assert not record["notes"] and record["graphed"] == (recipe == "fast")
    assert len(set(launches)) == (5 if recipe == "speedy" else 8)
    assert record["flops"] == plain[1]["flops"]
    torch.testing.assert_close(net.state_dict(), plain[0].state_dict(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(record["logits"], plain[1]["logits"], atol=1e-3, rtol=1e-3)


def record_of(few, precision):
    one_step = NARROW | {"epochs": 0.5, "stem_bias_steps": 0, "graphs": False, "tta": 1}
    with TensorCores():
        return train(few, "fast", precision=precision, **one_step)[1]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_check_passes_in_half_precision(few, launches, precision):
    assert record_of(few, precision)["notes"] == []


@pytest.mark.parametrize(
    "faulty, family",
    [("_stem_kernel", "stem"), ("spread_gradient", "groups"), ("_apply_update", "muon")],
)
def test_a_kernel_that_is_a_program_short_is_caught_and_costs_no_other(
    few, launches, patch, faulty, family
):
    def a_program_short(kernel, grid, *arguments, real=launch.launch_kernel):
        real(kernel, (grid[0] - (kernel.__name__ == faulty), *grid[1:]), *arguments)

    patch("launch_kernel", a_program_short)
    record = record_of(few, "fp16")
    (note,) = record["notes"]
    assert "differs from plain PyTorch" in note
    assert [name for name, entry in record["kernels"].items() if not entry["used"]] == [family]
