"""The fused kernels without a GPU: their values, builds and cost, and when they may run."""

import os
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import main
from lab import builds, cost
from lab.fp16 import TensorCores
from tests.helpers import SMALL, SOURCE, edited, imported, python, train
from tests.test_graphs import capture  # noqa: F401
from tests.test_hacks import stock
from tests.test_parts import EDITS

ALL = {"groups", "stem", "casts", "muon"}


@pytest.mark.slow
@pytest.mark.parametrize("part", ["TestValues", "not TestValues"])
def test_in_tritons_interpreter(part):
    pytest.importorskip("triton")
    on = os.environ | {"TRITON_INTERPRET": "1"}
    done = python("-m", "pytest", "-q", "--tb=short", "tests/interpreted.py", "-k", part, env=on)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def built(recipe, architecture=80, sizes=cost.CIFAR10, **changes):
    launches = builds._launches(main.settings(recipe, **changes), torch.float16, sizes)
    return builds._build(launches, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_they_build_for_a100_and_h100_and_move_maps_16_bytes_at_a_time(recipe, architecture):
    pytest.importorskip("triton")
    kernels = built(recipe, architecture).values()
    assert len(kernels) <= 11 and len({kernel.name for kernel in kernels}) >= 6
    for kernel in kernels:
        assert kernel.asm["cubin"] and "atom." not in kernel.asm["ptx"]
        moves = Counter(re.findall(r"(ld|st)\.global(\S*)", kernel.asm["ptx"]))
        assert moves["ld", ".v4.b32"] or kernel.name == "_finish_statistics"
        narrow = [move for move in moves if re.search("8$|16$", move[1])]
        # A pixel of the stem's input has six bytes, so its patches are gathered.
        assert narrow == [("ld", ".b16")] * (kernel.name == "_stem_kernel")


@pytest.mark.slow
def test_another_width_or_size_needs_no_new_build():
    pytest.importorskip("triton")
    other = cost.Sizes(5000, 33, (1, 17, 48), 7)
    assert built("fast", sizes=other, width=40, batch_size=17).keys() == built("fast").keys()
    assert built("95").keys() == built("fast").keys()


@pytest.mark.slow
def test_nothing_of_triton_runs_at_import():
    pytest.importorskip("triton")
    code = """import torch.utils.flop_counter, triton, triton.language
triton.jit = triton.language.constexpr = None
import main"""
    python("-c", code, check=True)


@pytest.mark.slow
def test_a_notebook_cell_knows_its_code_and_builds_its_kernels():
    pytest.importorskip("triton")
    code = """from IPython.core.interactiveshell import InteractiveShell
from lab import builds
shell = InteractiveShell.instance()
shell.run_cell(open("main.py").read().replace("main([])", "pass")).raise_error()
check = '''
assert {name: _hash_of_code(code) for name, code in _stock_code().items()} == _STOCK_CODE
floats, shapes = torch.empty(64), torch.empty(2, dtype=torch.int32)
with builds._card(80):
    kernel = _jitted(_apply_update)
    assert kernel.warmup((floats,) * 4, floats, 0.1, floats, shapes, 1, 512, grid=(1,)).asm["cubin"]
assert kernel.do_not_specialize == ["eights"]
'''
shell.push({"builds": builds})
shell.run_cell(check).raise_error()"""
    done = python("-c", code)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_on_meta_launches_none_unless_the_lab_asks():
    run = cost.meta_run(main.settings(width=8))
    run.warm_up()
    assert not run.kernels


def test_what_they_save_by_the_estimate():
    fast, speedy, unfused = (
        cost.count(cost.on_a_gpu(main.settings(recipe, fused=fused)))
        for recipe, fused in (("fast", True), ("speedy", True), ("speedy", False))
    )
    assert fast["estimate"] <= 1.80 and fast["operations"] <= 140 * fast["steps"]
    assert speedy["estimate"] <= 0.95 * unfused["estimate"]
    assert fast["flops"] == pytest.approx(0.176e15, abs=0.0005e15)


def test_a_kernels_bytes_are_counted_by_hand():
    x = torch.empty(10, 8, 8, 16, dtype=torch.float16, device="meta")
    weights = [torch.empty(8, 3, 3, 8, device="meta").permute(0, 3, 1, 2) for _ in range(3)]
    with cost.as_on_cuda(meter := cost.Meter()):
        main._activated(x, None, tuple(torch.empty(4, 16, device="meta")), 0.1, True, True)
        main._fused_muon_update(*([w] for w in weights), 0.1, 0.6, 0.0, torch.float16)
    assert meter.bytes["normalise_and_activate"] == x.nbytes * 5 // 4 + 4 * 16 * 4
    # The gradient is read, the velocity read and written, and the stack written; and two sizes.
    assert meter.bytes["gather_momentum"] == 4 * weights[0].nbytes + 8


def test_the_code_that_they_stand_in_for_is_as_they_know_it():
    found = {name: main._hash_of_code(code) for name, code in main._stock_code().items()}
    assert found == main._STOCK_CODE


# From here on plain PyTorch stands in for the kernels, and each trial's outcome is given.


def stand_in(script, monkeypatch, seconds=(1.0, 2.0)):
    """Returns how often each family's kernels would have been launched."""

    def counted(name, function):
        def call(*args):
            calls[name] += 1
            return function(*args)

        return call

    def stem(x, filters, bias, outputs):
        filters = torch.cat([filters, -filters])[:outputs]
        return nn.functional.gelu(nn.functional.conv2d(x, filters, bias.detach()))

    def muon(kernel, stack, lists, number, *decay):
        for k, tensor in enumerate(lists[0]):
            slot = stack[k, : len(tensor), : tensor[0].numel()].view(tensor.movedim(1, -1).shape)
            if decay:
                tensor.sub_(number * slot.movedim(-1, 1)).mul_(1 - number * decay[0])
            else:
                velocity = lists[1][k].mul_(number).add_(tensor)
                stack[k].zero_()
                slot.copy_(tensor.add(velocity, alpha=number).movedim(1, -1))

    calls = Counter()
    monkeypatch.setattr(script, "_KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(script, "_TIMES", {})
    monkeypatch.setattr(script, "_time_both_ways", mock.Mock(return_value=seconds))
    monkeypatch.setattr(script, "_fused_block", counted("groups", script._plain_block))
    monkeypatch.setattr(script, "_launch_stem", counted("stem", stem))
    monkeypatch.setattr(script, "_launch_on_stack", counted("muon", muon))
    monkeypatch.setattr(script, "_copies", counted("casts", script._copies))
    return calls


@pytest.fixture
def calls(monkeypatch):
    return stand_in(main, monkeypatch)


@pytest.fixture
def quick(tiny):
    def quick(script=main, **options):
        one_shape = {"epochs": 1, "start_scale": 1.0, "stem_bias_steps": 0, "batch_size": 8}
        data = tiny._replace(train_images=tiny[0][:32], train_labels=tiny[1][:32])
        return train(data, "fast", script, **one_shape | options)[1]

    return quick


def used(record):
    return {name for name, trial in record["kernels"].items() if trial["used"]}


def test_the_record_says_what_ran_and_a_battery_tries_once(quick, calls):
    record = quick(precision="bf16")
    assert record["kernels"] == dict.fromkeys(ALL, {"used": True, "seconds": 1, "plain_seconds": 2})
    assert calls.keys() == ALL and not record["notes"]
    quick(precision="bf16", seed=1, lr=0.1)
    assert main._time_both_ways.call_count == 4
    quick(width=16)
    assert main._time_both_ways.call_count == 8


@pytest.mark.parametrize("way", [{"fused": False}, {"compile": True}, {"channels_last": False}])
def test_they_step_aside_if_asked(quick, calls, monkeypatch, way):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    record = quick(**way)
    assert not (calls or record["kernels"] or record["notes"])


@pytest.mark.parametrize("fault, reason", [(None, "no faster"), (OSError("no gcc"), "no gcc")])
def test_a_slow_or_broken_family_is_one_line(quick, monkeypatch, capsys, fault, reason):
    calls = stand_in(main, monkeypatch, seconds=(2.0, 2.0))
    main._time_both_ways.side_effect = fault
    record = quick()
    assert not calls and not used(record) and [reason in n for n in record["notes"]] == [True] * 4
    assert capsys.readouterr().err.splitlines() == record["notes"]
    assert record["logits"].equal(quick(fused=False)["logits"])


@pytest.mark.slow
def test_at_full_width_rounding_alone_does_not_fail_a_trial(
    demo, recipe, pretend_card, monkeypatch
):
    """The kernels compute in fp32 and round once, where the plain layers round at every turn."""

    def rounding_once(group, norm, x, pool, shortcut):
        wide = None if shortcut is None else shortcut.float()
        return main._plain_block(group, norm, x.float(), pool, wide).to(x.dtype)

    h = main.settings(recipe, batch_size=256, epochs=1, start_scale=1.0, stem_bias_steps=0)
    run = main.Run(main.SpeedyResNet(h), demo, h, torch.float16)
    monkeypatch.setattr(main, "_fused_block", rounding_once)
    monkeypatch.setattr(main, "_FAMILIES", main._FAMILIES[:1])
    with TensorCores():
        run.fuse()
    assert run.kernels["groups"]["used"], run.notes


def test_the_timer_gives_one_replay_of_all_the_calls(capture, monkeypatch):  # noqa: F811
    ticks = torch.zeros(())
    monkeypatch.setattr(main, "now", lambda _: float(ticks))
    assert main._seconds_in_a_graph([lambda: [ticks.add_(1)]] * 3, torch.device("cpu")) == 3
    assert capture.call_count == 1


TOUCHED = {title: (edits, set()) for title, edits in EDITS.items()}
TOUCHED["A layer"] = EDITS["A layer"], {"groups", "casts"}
TOUCHED |= {
    "a comment": ([("self.pool = plain_pool\n", "self.pool = plain_pool  # mine\n\n")], set()),
    "what no trial shows": (
        [("x + y if self.residual else y", "x + y if self.residual or len(x) == 9 else y")],
        {"groups", "casts"},
    ),
    "BatchNorm": ([("channels, eps=1e-12", "channels, eps=1e-2")], {"groups"}),
    "Stem": ([("F.gelu(self._both_signs(x)", "F.relu(self._both_signs(x)")], {"stem"}),
    "Muon": ([("2 + step // 18", "3 + step // 18")], {"muon"}),
    "orthogonalise": ([("3.4576, -4.7391, 2.0843", "3.0, -3.2, 1.2")], set()),
}


@pytest.mark.slow
@pytest.mark.parametrize("title", TOUCHED)
def test_an_edit_turns_off_the_families_that_it_touches(quick, tmp_path, monkeypatch, title):
    edits, touched = TOUCHED[title]
    script = imported(tmp_path / "mine.py", edited(SOURCE, *edits))
    calls, record = stand_in(script, monkeypatch), quick(script)
    assert used(record) == ALL - touched and calls.keys() == ALL - touched - {"casts"}
    assert sorted(note.split()[2] for note in record["notes"] if "edited" in note) == sorted(
        touched
    )
    assert record["logits"].equal(quick(script, fused=False)["logits"])


def test_a_method_put_in_place_of_ours_is_an_edit_too(quick, calls, monkeypatch):
    def forward(self, x, real=main.Stem.forward):
        return real(self, x)

    monkeypatch.setattr(main.Stem, "forward", forward)
    assert used(quick()) == ALL - {"stem"}


HOOKS = {
    "groups": lambda run, hook: run.net.groups[1].norm2.register_forward_hook(hook),
    "stem": lambda run, hook: run.net.stem.register_forward_hook(hook),
    "muon": lambda run, hook: run.muons[0].register_step_post_hook(hook),
}


@pytest.mark.parametrize("family", HOOKS)
def test_a_hook_that_a_callback_adds_turns_off_its_family(quick, calls, family):
    def callback(run):
        if run.step == 1:
            HOOKS[family](run, lambda *_: fired.append(run.step))
            calls.clear()

    fired = []
    record = quick(callback=callback)
    assert fired[:3] == [1, 2, 3] and calls.keys() == HOOKS.keys() - {family}
    assert record["notes"][0] == f"Fusing the {family} is off while there is a hook."


def test_a_hook_from_the_start_is_in_the_record(quick, calls):
    record = quick(
        make_model=stock("fast", lambda n: n.stem.register_forward_hook(lambda *_: None))
    )
    assert used(record) == ALL - {"stem"} and "there is a hook" in record["notes"][0]


CHANGES = {
    "activation": (lambda group: setattr(group, "activation", nn.ReLU()), 4),
    "pool": (lambda group: setattr(group, "pool", nn.AvgPool2d(2)), 5),
    "norm": (lambda group: setattr(group, "norm2", nn.GroupNorm(2, 8)), 5),
    "cumulative average": (lambda group: setattr(group.norm1, "momentum", None), 5),
    "frozen statistics": (lambda group: group.norm1.eval(), 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_leave_out_a_layer_that_they_do_not_compute(calls, change):
    net, x = main.SpeedyResNet(main.settings("fast", **SMALL)), torch.randn(4, 3, 32, 32)
    CHANGES[change][0](net.groups[0])
    with main._swapped(main._FAMILIES[0].swaps(net, [])):
        net(x)
    assert calls["groups"] == CHANGES[change][1]


def test_they_leave_out_a_width_that_is_no_multiple_of_eight(quick, calls):
    quick(width=6, callback=lambda run: run.step == 4 and calls.clear(), tta=1)
    assert calls["groups"] == 4 * 5  # of six blocks, in each of five batches of test images


def test_the_half_precision_copies_follow_every_change(quick, calls, monkeypatch):
    def behind_autograds_back(run):
        run.net.groups[1].conv1.weight.data[:4] = 0

    monkeypatch.setattr(main, "_FAMILIES", [f for f in main._FAMILIES if f.name == "casts"])
    options = {"precision": "bf16", "callback": behind_autograds_back, "ema_every": 1}
    record = quick(ema_epochs=1, **options)
    assert calls["casts"] > 8
    assert record["logits"].equal(quick(ema_epochs=1, fused=False, **options)["logits"])
