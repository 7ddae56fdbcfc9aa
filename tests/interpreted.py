"""The fused kernels in Triton's interpreter. tests/test_kernels.py runs this, with it on."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from triton.runtime import interpreter

import main
from lab.fp16 import TensorCores
from tests.helpers import every_recipe, train
from tests.kernel_checks import Checks
from tests.test_graphs import PretendGraph, capture  # noqa: F401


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
        """A launch patches the language for main.py, and each call of a helper would again."""
        if helper.fn.__module__ == main.__name__:
            return helper.rewrite()(*args, **kwargs)
        return real(helper, *args, **kwargs)

    real = Function.__call__
    monkeypatch.setattr(Function, "__call__", call)


class TestValues(Checks):
    device = "cpu"


@pytest.fixture
def launches(monkeypatch, pretend_card):
    """The kernels that are launched. A pretend graph replays them too."""

    def launch(kernel, *arguments):
        names.append(kernel.__name__)
        with _disable_current_modes():  # the interpreter's own copies are no part of the step
            real(kernel, *arguments)

    def recorded(*arguments):
        launch(*arguments)
        if isinstance(graph := _get_current_dispatch_mode(), PretendGraph):
            graph.calls.append((launch, arguments, {}, None))

    names, real = [], main.launch_kernel
    monkeypatch.setattr(main, "launch_kernel", recorded)
    monkeypatch.setattr(main, "_TILE", (512, 32))  # the interpreter's time goes by programs
    monkeypatch.setattr(main, "_STEM_TILE", (1024, 32))
    monkeypatch.setattr(main, "_MUON_BLOCK", 256)
    return names


@pytest.fixture
def few(tiny):
    x, y, x_test, y_test = tiny[:4]
    return x[:16, :, :18, :19], y[:16], x_test[:4, :, :18, :19], y_test[:4]


NARROW = {"width": 16, "widen_second": 0.5, "widen_third": 0.5, "batch_size": 8, "full_epochs": 1}
NARROW |= {
    "stem_bias_steps": 1,
    "start_scale": 1.0,
    "loss_scale": 8,
    "ema_epochs": 1,
    "ema_every": 1,
}


@every_recipe
def test_a_whole_run_is_the_plain_one(few, recipe, launches, request):
    plain = train(few, recipe, fused=False, **NARROW)
    assert not launches
    if recipe == "fast":
        request.getfixturevalue("capture")
    net, record = train(few, recipe, **NARROW)
    used = [name for name, entry in record["kernels"].items() if entry["used"]]
    assert used == ["groups", "stem", "muon"][: 2 if recipe == "speedy" else 3]
    assert not record["notes"] and record["graphed"] == (recipe == "fast")
    assert len(set(launches)) == (6 if recipe == "speedy" else 8)
    assert record["flops"] == plain[1]["flops"]
    torch.testing.assert_close(net.state_dict(), plain[0].state_dict(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(record["logits"], plain[1]["logits"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_trials_pass_in_half_precision_and_catch_a_fault(few, launches, precision, monkeypatch):
    def verdicts():
        main._TIMES.clear()
        h = main.settings("fast", **NARROW | {"epochs": 1, "stem_bias_steps": 0})
        run = main.Run(
            main.SpeedyResNet(h),
            main.make_data(*few, classes="0123456789"),
            h,
            main.PRECISIONS[precision],
        )
        with TensorCores():
            run.fuse()
        return {name for name, entry in run.kernels.items() if entry["used"]}, run.notes

    assert verdicts() == ({"groups", "stem", "casts", "muon"}, [])
    real = main.launch_kernel

    def a_program_short(kernel, grid, *arguments):
        real(kernel, (grid[0] - 1, *grid[1:]), *arguments)

    monkeypatch.setattr(main, "launch_kernel", a_program_short)
    used, notes = verdicts()
    assert used == {"casts"} and ["values differ" in note for note in notes] == [True] * 3
