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
from speedy_cifar.scripts import script_of
from speedy_cifar.speed import block, launch
from speedy_cifar.speed.fusion import fused
from speedy_cifar.speed.launch import tl
from tests.helpers import FAST, SMALL, python, train, written

ALL = {"groups", "stem", "muon"}


@pytest.mark.slow
@pytest.mark.parametrize("part", ["TestValues", "not TestValues"])
def test_in_tritons_interpreter(part):
    pytest.importorskip("triton")
    on = os.environ | {"TRITON_INTERPRET": "1"}
    done = python("-m", "pytest", "-q", "--tb=short", "tests/interpreted.py", "-k", part, env=on)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def built(recipe, architecture=80, **changes):
    return builds.build(builds.launches_of(recipe, **changes), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_they_build_for_a100_and_h100_and_move_maps_16_bytes_at_a_time(recipe, architecture):
    pytest.importorskip("triton")
    kernels = built(recipe, architecture).values()
    assert len(kernels) <= 11 and len({kernel.name for kernel in kernels}) >= 5
    for kernel in kernels:
        assert kernel.asm["cubin"] and "atom." not in kernel.asm["ptx"]
        moves = Counter(re.findall(r"(ld|st)\.global(\S*)", kernel.asm["ptx"]))
        way = "st" if kernel.name == "_stem_kernel" else "ld"  # the stem's large map is its output
        assert moves[way, ".v4.b32"] or kernel.name == "finish_statistics"
        narrow = [move for move in moves if re.search("8$|16$", move[1])]
        # A pixel of the stem's input has six bytes, so its patches are gathered.
        assert narrow == [("ld", ".b16")] * (kernel.name == "_stem_kernel")


@pytest.mark.slow
@pytest.mark.parametrize("card", ["gfx90a", "gfx942", "gfx1100"])
def test_they_build_for_amds_cards(card):
    pytest.importorskip("triton")
    assert all(kernel.asm["hsaco"] for kernel in built("fast", card).values())


@pytest.mark.slow
def test_they_build_for_a_block_without_an_activation():
    pytest.importorskip("triton")
    deep = built("96")
    assert deep.keys() > built("fast").keys() and all(k.asm["cubin"] for k in deep.values())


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


def test_they_spare_the_passes_over_the_maps_that_the_plain_layers_make():
    """Of pool, BatchNorm and SiLU, forward, on a map that the pool quarters."""
    with torch.device("meta"):
        x, norm = torch.empty(100, 16, 8, 8, dtype=torch.float16), nn.BatchNorm2d(16)
    x, moved = x.to(memory_format=torch.channels_last), []
    with cost.meta_run(script_of(), sc.settings(width=8, epochs=0.1), meter := cost.Meter()):
        for function in (block.block, block.plain_block):
            meter.totals.clear()
            function(norm, x, None, True, "silu")
            moved.append(meter.totals["bytes"] / x.nbytes)
    # Both read the map. Ours then move a quarter three times, and a mask of one byte a window.
    # PyTorch's move a quarter five times, and indices of eight bytes a window.
    ours, theirs = moved
    assert theirs == pytest.approx(1 + 5 / 4 + 1, abs=0.01)
    assert 0 < ours - (1 + 3 / 4 + 1 / 8) < 0.1  # the rest is each program's partial sums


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


@pytest.mark.parametrize("way", [{"fused": False}, {"channels_last": False}])
def test_they_step_aside_if_asked(quick, card, way):
    record = quick(**way)
    assert not (card or record["kernels"] or record["notes"])


def test_compiling_replaces_only_the_nets_kernels(quick, card, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    record = quick(compile=True)
    assert used(record) == card.keys() == {"muon"} and not record["notes"]


def test_kernels_that_cannot_launch_are_one_line(quick, capture, patch, capsys):
    patch("launch_kernel", mock.Mock(side_effect=OSError("no gcc")))
    record = quick()
    (note,) = record["notes"]
    assert not used(record) and note.endswith("kernel and Muon's kernels: no gcc.")
    assert capsys.readouterr().err.splitlines() == record["notes"]
    assert record["logits"].equal(quick(fused=False)["logits"])


def test_a_kernel_that_does_not_build_costs_no_other_and_gives_tritons_cause(quick, card, patch):
    def build_a_faulty_kernel(*_):
        def kernel(x):
            tl.arange(0, 3)

        with builds._card(80):
            launch.jitted(kernel).warmup(torch.empty(3), grid=(1,))

    pytest.importorskip("triton")
    patch("launch_kernel", build_a_faulty_kernel)  # the others' stand-ins launch nothing
    record = quick()
    assert used(record) == {"groups", "muon"}
    assert record["notes"] == [
        "This run goes without the stem's kernel: arange's range must be a power of 2."
    ]


@pytest.mark.slow
def test_at_full_width_rounding_alone_does_not_fail_the_check(demo, recipe, card, monkeypatch):
    """The kernels compute in fp32 and round once, where the plain layers round at every turn."""

    def rounding_once(x, shortcut, *rest, plain=block._Block.apply):
        return plain(x.float(), None if shortcut is None else shortcut.float(), *rest).to(x.dtype)

    monkeypatch.setattr(block._Block, "apply", rounding_once)
    few = Data(*(tensor[:64] for tensor in demo[:4]), demo.classes)
    full = {key: sc.settings(recipe)[key] for key in SMALL} | {"epochs": 1}
    with TensorCores():
        record = train(few, recipe, precision="fp16", graphs=False, start_scale=1, tta=1, **full)[1]
    assert record["kernels"]["groups"]["used"] and not record["notes"]


CHANGES = {
    "activation": (lambda group: setattr(group, "activation", nn.ReLU()), 2),
    "norm": (lambda group: setattr(group, "norm2", nn.GroupNorm(2, 8)), 1),
    "cumulative average": (lambda group: setattr(group.norm1, "momentum", None), 1),
    "frozen statistics": (lambda group: group.norm1.eval(), 1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.stock
def test_they_leave_out_a_layer_that_they_do_not_compute(card, change):
    net, x = FAST.SpeedyResNet(sc.settings("fast", **SMALL)), torch.randn(4, 3, 32, 32)
    norms = sum(isinstance(layer, nn.BatchNorm2d) for layer in net.modules())
    CHANGES[change][0](net.groups[0])
    torch.testing.assert_close(fused(net, ["groups"])(x), net(x))
    assert card["groups"] == norms - CHANGES[change][1]


@pytest.mark.stock
@pytest.mark.parametrize("residual", [False, True])
def test_they_take_a_sum_that_comes_before_the_activation(card, residual):
    net = FAST.SpeedyResNet(sc.settings("96", **SMALL, residual=residual))
    x = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(fused(net, ["groups"])(x), net(x))
    assert card["groups"] == 9


def test_a_sum_of_two_normalised_branches_keeps_both(card):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.BatchNorm2d(8), nn.BatchNorm2d(8)

        def forward(self, x):
            return self.left(x) + self.right(x * x)

    net, x = Branches(), torch.randn(4, 8, 6, 6).to(memory_format=torch.channels_last)
    torch.testing.assert_close(fused(net, ["groups"])(x), net(x))
    assert card["groups"] == 1


def test_an_edited_pool_is_left_as_it_is(quick, card, tmp_path):
    script = written(tmp_path / "mine.py", ("F.max_pool2d(", "F.avg_pool2d("), recipe="fast")
    record, plain = (quick(script=script, fused=on) for on in (True, False))
    assert used(record) == ALL and not record["notes"]
    torch.testing.assert_close(record["logits"], plain["logits"], atol=1e-4, rtol=1e-3)


def test_kernels_that_match_no_layer_are_not_recorded_as_used(quick, card):
    record = quick(activation="relu", residual=False)
    assert used(record) == {"stem", "muon"} and not card["groups"]
    assert record["notes"][0].startswith("The kernels match 0 of the ")


def test_a_width_that_is_no_multiple_of_eight_is_left_out_with_a_note(quick, card):
    note, of_muon = quick(width=6, widen_second=4, widen_third=4)["notes"]
    assert "Muon's kernels" in of_muon and "multiple of 8" in of_muon
    matched, layers = map(int, re.findall(r"\d+", note))
    assert 3 * matched == 2 * layers
