"""The fused kernels without a GPU: their values, builds and cost, and when they may run."""

import os
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import speedy_cifar as sc
from lab import builds
from lab.fp16 import TensorCores
from lab.shared import cost
from speedy_cifar.data.sets import Data
from speedy_cifar.speed import block
from speedy_cifar.speed.twin import fused
from tests.helpers import SMALL, python, started, train, written

ALL = {"groups", "stem", "muon"}


@pytest.mark.slow
@pytest.mark.parametrize("part", ["TestValues", "not TestValues"])
def test_in_tritons_interpreter(part):
    pytest.importorskip("triton")
    on = os.environ | {"TRITON_INTERPRET": "1"}
    done = python("-m", "pytest", "-q", "--tb=short", "tests/interpreted.py", "-k", part, env=on)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def built(recipe, architecture=80, **changes):
    return builds.build(builds.launches_of(sc.settings(recipe, **changes)), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_they_build_for_a100_and_h100_and_move_maps_16_bytes_at_a_time(recipe, architecture):
    pytest.importorskip("triton")
    kernels = built(recipe, architecture).values()
    assert len(kernels) <= 11 and len({kernel.name for kernel in kernels}) >= 6
    for kernel in kernels:
        assert kernel.asm["cubin"] and "atom." not in kernel.asm["ptx"]
        moves = Counter(re.findall(r"(ld|st)\.global(\S*)", kernel.asm["ptx"]))
        way = "st" if kernel.name == "_stem_kernel" else "ld"  # the stem's large map is its output
        assert moves[way, ".v4.b32"] or kernel.name == "finish_statistics"
        narrow = [move for move in moves if re.search("8$|16$", move[1])]
        # A pixel of the stem's input has six bytes, so its patches are gathered.
        assert narrow == [("ld", ".b16")] * (kernel.name == "_stem_kernel")


@pytest.mark.slow
def test_another_width_or_size_needs_no_new_build():
    pytest.importorskip("triton")
    assert built("fast", start_scale=0.5, width=40, batch_size=17).keys() == built("fast").keys()
    assert built("95").keys() == built("fast").keys()


@pytest.mark.slow
def test_nothing_of_triton_runs_at_import():
    pytest.importorskip("triton")
    code = """import torch.utils.flop_counter, triton, triton.language
triton.jit = triton.language.constexpr = None
import speedy_cifar"""
    python("-c", code, check=True)


def test_they_save_time_by_the_estimate(recipe):
    fused, unfused = (cost.count(sc.settings(recipe, fused=on)) for on in (True, False))
    assert fused["estimate"] < 0.97 * unfused["estimate"] and fused["flops"] == unfused["flops"]


def test_a_kernels_bytes_are_counted_by_hand():
    x, meter = torch.empty(10, 8, 8, 16, dtype=torch.float16, device="meta"), cost.Meter()
    with cost.meta_run(sc.settings(width=8), meter):
        meter.totals.clear()
        block._activated(x, None, tuple(torch.empty(4, 16, device="meta")), 0.1, True, True)
    assert meter.totals["bytes"] == x.nbytes * 5 // 4 + 4 * 16 * 4


# From here on plain PyTorch stands in for the kernels.


@pytest.fixture
def quick(tiny):
    def quick(**options):
        one_shape = {"epochs": 1, "start_scale": 1.0, "stem_bias_steps": 0, "batch_size": 8}
        data = tiny._replace(train_images=tiny[0][:32], train_labels=tiny[1][:32])
        return train(data, "fast", **one_shape | {"graphs": False} | options)[1]

    return quick


def used(record):
    return {name for name, family in record["kernels"].items() if family["used"]}


def test_the_record_says_what_ran(quick, card):
    record = quick()
    assert used(record) == card.keys() == ALL and not record["notes"]


@pytest.mark.parametrize("way", [{"fused": False}, {"compile": True}, {"channels_last": False}])
def test_they_step_aside_if_asked(quick, card, monkeypatch, way):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    record = quick(**way)
    assert not (card or record["kernels"] or record["notes"])


def test_kernels_that_cannot_launch_are_one_line(quick, card, patch, capsys):
    patch("launch_kernel", mock.Mock(side_effect=OSError("no gcc")))
    record = quick()
    assert not used(record) and record["notes"] == ["This run goes without kernels: no gcc."]
    assert capsys.readouterr().err.splitlines() == record["notes"]
    assert record["logits"].equal(quick(fused=False)["logits"])


@pytest.mark.slow
def test_at_full_width_rounding_alone_does_not_fail_the_check(demo, recipe, card, monkeypatch):
    """The kernels compute in fp32 and round once, where the plain layers round at every turn."""

    def rounding_once(x, shortcut, *rest, plain=block._Block.apply):
        return plain(x.float(), None if shortcut is None else shortcut.float(), *rest).to(x.dtype)

    monkeypatch.setattr(block._Block, "apply", rounding_once)
    few = Data(*(tensor[:64] for tensor in demo[:4]), demo.classes)
    full = {key: sc.settings(recipe)[key] for key in SMALL} | {"epochs": 1, "stem_bias_steps": 0}
    with TensorCores():
        run = started(few, recipe, torch.float16, graphs=False, start_scale=1, tta=1, **full)
    assert run.tuning.kernels["groups"]["used"] and not run.tuning.notes


CHANGES = {
    "activation": (lambda group: setattr(group, "activation", nn.ReLU()), 2),
    "norm": (lambda group: setattr(group, "norm2", nn.GroupNorm(2, 8)), 1),
    "cumulative average": (lambda group: setattr(group.norm1, "momentum", None), 1),
    "frozen statistics": (lambda group: group.norm1.eval(), 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_leave_out_a_layer_that_they_do_not_compute(card, change):
    net, x = sc.SpeedyResNet(sc.settings("fast", **SMALL)), torch.randn(4, 3, 32, 32)
    norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in net.modules())
    CHANGES[change][0](net.groups[0])
    torch.testing.assert_close(fused(net)(x), net(x))
    assert card["groups"] == norms - CHANGES[change][1]


def test_an_edited_pool_is_left_as_it_is(quick, card, tmp_path):
    script = written(tmp_path / "mine.py", ("F.max_pool2d(", "F.avg_pool2d("))
    record, plain = (quick(script=script, fused=on) for on in (True, False))
    assert used(record) == ALL and not record["notes"]
    torch.testing.assert_close(record["logits"], plain["logits"], atol=1e-4, rtol=1e-3)


def test_a_width_that_is_no_multiple_of_eight_is_left_out_with_a_note(quick, card):
    (note,) = quick(width=6, widen_second=4, widen_third=4)["notes"]
    matched, layers = map(int, re.findall(r"\d+", note))
    assert 3 * matched == 2 * layers
