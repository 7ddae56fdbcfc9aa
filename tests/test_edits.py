"""An edit of a script counts however the script is run, or else it is refused."""

import copy
import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import speedy_cifar as sc
from lab import sweep
from speedy_cifar import scripts
from speedy_cifar.command import main
from speedy_cifar.runs.records import read_results
from speedy_cifar.scripts import script_of
from tests.helpers import FLAGS, documented_edits, one_line, train, written

pytestmark = pytest.mark.stock

# Each changes one function of docs/hacking.md's table, in a line that both scripts have.
EDITS = {
    "SpeedyResNet": ("places.max(1).values", "places.mean(1)"),
    "make_net": ('    if h["whiten"]:', '    net.head.weight.data *= -1\n    if h["whiten"]:'),
    "batches": ('[ids], h["translate"])', '[ids].flip(2), h["translate"])'),
    "make_criterion": ('label_smoothing=h["label_smoothing"], ', ""),
    "make_optimizers": ('nesterov=h["momentum"] > 0', "nesterov=False"),
    "train_steps": ("batch.targets).mean()", "batch.targets).sqrt().mean()"),
    "predict": ("centre / 2 + up_left / 4 + down_right / 4", "up_left.roll(1, 1)"),
    "accuracy": ("sum()) / len(labels)", "sum()) / len(labels) / 2 + 0.001"),
    "speedrun": ("(data, h) if net is None else net", '(data, h | {"width": 16})'),
    "load_cifar10": ("train[:, 0].long()", "train[:, 0].long().roll(1)"),
}
PLAIN = {"graphs": False, "fused": False}
BRIEF = {"width": 8, "batch_size": 100, "epochs": 1.0, "precision": "fp32", "eval_every": 0}
BRIEF |= {"lr": 0.2, "bias_lr": 2.0}  # at the usual rates, three steps blow up a rounding error


def outcome(script, folder):
    """Of the script alone: its accuracy and its test loss."""
    data = script.load_cifar10(folder)
    run = script.speedrun(data, **BRIEF)
    return run.accuracy, torch.nn.functional.cross_entropy(run.logits, data.test_labels).item()


@pytest.mark.parametrize("function", EDITS)
def test_it_counts_alone_with_out_in_a_sweep_and_on_the_tuned_path(
    like_cifar, tmp_path, recipe, function, request, monkeypatch
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    path = written(tmp_path / "mine.py", EDITS[function], recipe=recipe)
    expected = outcome(script_of(path), like_cifar)
    assert expected != outcome(script_of(written(tmp_path / "same.py", recipe=recipe)), like_cifar)

    where = ["--data", str(like_cifar), "--out", str(tmp_path), "--device", "cpu"]
    where += ["--precision", "fp32"]
    settings = "width=8 batch_size=100 epochs=1 mirror=on winograd=off lr=0.2 bias_lr=2".split()
    assert main([*where, *(f"--{pair.replace('_', '-')}" for pair in settings)], path) == 0
    shared = "--set", *settings, "validation=0", str(path)
    sweep.sweep(["ablate", "--tricks", "translate", "--runs", "2", *where, *shared])
    with_out, in_a_sweep, *_ = read_results(tmp_path / "results.jsonl")
    request.getfixturevalue("card")
    tuned = train(like_cifar, script=path, winograd=False, **BRIEF)[1]
    assert tuned["graphed"] and tuned["kernels"]["groups"]["used"] and in_a_sweep["arm"]
    for record in (with_out, in_a_sweep, tuned):
        assert (record["accuracy"], record["test_loss"]) == pytest.approx(expected, rel=1e-4)


OF_MUON = {  # each edit, and whether Muon's kernels can follow it
    "fewer steps": (("range(3)", "range(2)"), True),
    "a scale by the shape": (("    return x\n", "    return x * x.shape[2] / 100\n"), False),
    "chance": (("    return x\n", "    return x * random.uniform(0.999, 1)\n"), False),
    "no Nesterov": (('weight.grad + group["momentum"] * velocity', "velocity"), False),
    "only late": (("is not None:", 'is not None and group["lr"] > 0.1:'), False),
    "too small for a trial": (("weight.mul_(1 - ", "weight.mul_(1.0001 - "), False),
    "the rescale": (("2 + step // 18", "3"), True),
}


@pytest.mark.parametrize("edit", OF_MUON)
def test_an_edit_of_muon_counts_on_the_tuned_path(tiny, tmp_path, card, edit):
    change, has_kernels = OF_MUON[edit]
    script = written(tmp_path / "mine.py", change, recipe="fast")
    brief = {"epochs": 1, "start_scale": 1.0, "stem_bias_steps": 0}
    (net, record), (plain, _) = (train(tiny, script=script, **brief, **way) for way in ({}, PLAIN))
    assert record["graphed"] and record["kernels"]["muon"]["used"] == has_kernels
    assert ["Muon's kernels" in note for note in record["notes"]] == [True] * (not has_kernels)
    unedited = train(tiny, "fast", **brief, **PLAIN)[0]
    gaps = [
        (other.groups[1].conv1.weight - plain.groups[1].conv1.weight).norm()
        for other in (net, unedited)
    ]
    assert gaps[0] < gaps[1] / 10


def test_a_muon_that_is_wrapped_or_hooked_keeps_its_own_step(tiny, tmp_path, card):
    wrapped = """import functools
@functools.wraps(Muon.step)
def step(self, real=Muon.step):
    CALLS.append(real(self))
CALLS, Muon.step = [], step"""
    script = script_of(written(tmp_path / "mine.py", more=wrapped, recipe="fast"))
    counts = []
    record = train(tiny, script=script, callback=lambda run: counts.append(len(script.CALLS)))[1]
    assert counts == list(range(counts[0], counts[0] + 8)) and not record["kernels"]["muon"]["used"]

    def hook_at_3(run):
        if run.step == 3:
            run.optimizers[1].register_step_post_hook(lambda *_: calls.append(run.step))

    calls = []
    train(tiny, "fast", callback=hook_at_3)
    assert calls == [3, 4, 5, 6, 7]


def test_momentum_that_is_loaded_into_muon_counts_on_the_tuned_path(tiny, card):
    def load_at_3(run):
        if run.step == 3:
            saved = copy.deepcopy(run.optimizers[1].state_dict())
            for state in saved["state"].values():
                state["momentum_buffer"].neg_()
            run.optimizers[1].load_state_dict(saved)

    brief = {"epochs": 1, "start_scale": 1.0, "stem_bias_steps": 0}
    ways = {"callback": load_at_3}, {"callback": load_at_3, **PLAIN}, PLAIN
    nets = [train(tiny, "fast", **brief, **way)[0] for way in ways]
    tuned, plain, unloaded = (net.groups[1].conv1.weight for net in nets)
    assert card["muon"] and (tuned - plain).norm() < (unloaded - plain).norm() / 10


DOCUMENTED = documented_edits()


@pytest.mark.parametrize("title", [title for title in DOCUMENTED if title != "Logging"])
def test_a_documented_edit_counts_keeps_the_graphs_and_is_saved(tiny, tmp_path, card, title):
    recipe = "fast" if "fast.py" in title else "speedy"
    script = written(tmp_path / "mine.py", *DOCUMENTED[title], recipe=recipe)
    brief = {"epochs": 0.75, "start_scale": 1.0, "lr": 0.05, "bias_lr": 0.05}
    net, record = train(tiny, script=script, **brief)
    assert record["graphed"] and record["kernels"]["groups"]["used"]
    expected = train(tiny, script=script, **brief, **PLAIN)[1]["logits"]
    unedited = train(tiny, recipe, **brief, **PLAIN)[1]["logits"]
    assert (record["logits"] - expected).norm() < (unedited - expected).norm() / 20
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    loaded = sc.load_checkpoint(tmp_path / "net.pt", script=script)
    assert sc.predict(*loaded, tiny.test_images).equal(sc.predict(net, record, tiny.test_images))


def test_the_documented_logging_logs(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = written(tmp_path / "mine.py", *DOCUMENTED["Logging"])
    assert main(["--data", tiny_file, *FLAGS, "--out", "."], script) == 0
    history = json.loads(Path("results.jsonl").read_text())["history"]
    events = EventAccumulator("runs/board/seed-0").Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx([r["train_loss"] for r in history])


def test_the_loop_may_treat_its_net_as_the_net(tiny, tmp_path, card):
    uses = """    assert isinstance(net, SpeedyResNet) and net.groups[0] in set(net.modules())
    teacher, net.logit_scale = copy.deepcopy(net), 0.2
    assert type(teacher) is type(pickle.loads(pickle.dumps(net))) is SpeedyResNet
    assert teacher.head is not net.head
    net.train()
"""
    script = written(tmp_path / "mine.py", ("    net.train()\n", uses), more="import copy")
    assert train(tiny, script=script)[0].logit_scale == 0.2


@pytest.mark.parametrize("recipe, other", [("speedy", "fast"), ("speedy", "95"), ("fast", "hlb")])
def test_an_edited_copy_with_the_other_scripts_recipe_is_refused(tiny, tmp_path, recipe, other):
    with pytest.raises(sc.BadInput, match="mine.py would be ignored"):
        train(tiny, other, script=written(tmp_path / "mine.py", more="EDITED = 1", recipe=recipe))


def test_what_the_package_cannot_follow_is_refused(like_cifar, tmp_path, capsys):
    edits = {
        "must call its `loop`": ("(loop or train_steps)", "train_steps"),
        "not bytes": ("return Data(images, ", "return Data(images.tanh(), "),
    }
    for cause, edit in edits.items():
        assert main(["--data", str(like_cifar), *FLAGS], written(tmp_path / "mine.py", edit)) == 2
        one_line(capsys, cause)


def test_a_scripts_own_scaling_counts(like_cifar, tmp_path):
    edit = "torch.std_mean(images, dim=(0, 2, 3), keepdim=True)", "torch.tensor([50.0, 100])"
    record = train(like_cifar, script=written(tmp_path / "mine.py", edit), epochs=0.2)[1]
    assert record["scale"] == [[100] * 3, [50] * 3]


@pytest.fixture
def upside_down(tiny, tmp_path, recipe):
    """A script that turns every image over outside its net, with its run and its checkpoint."""
    edit = "= net(images.contiguous())", "= net(images.flip(2).contiguous())"
    script = written(tmp_path / "mine.py", edit, recipe=recipe)
    net, record = train(tiny, script=script, tta=1)
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    return script, net, record


def test_predict_and_export_use_the_script_that_made_the_net_or_refuse(upside_down, tiny):
    script, net, record = upside_down
    assert sc.predict(net, record, tiny.test_images, "cpu").equal(record["logits"])
    with pytest.raises(sc.BadInput, match="export cannot follow"):
        sc.export(net, record)
    scripts._BY_HASH.clear()  # as in another process
    for use in (lambda: sc.predict(net, record, tiny.test_images), lambda: sc.export(net, record)):
        with pytest.raises(sc.BadInput, match="another script"):
            use()
    assert sc.predict(net, record, tiny.test_images, "cpu", script=script).equal(record["logits"])


@pytest.mark.parametrize("flag", ["--load", "--start-from"])
def test_load_and_start_from_use_that_script_or_refuse(upside_down, tiny_file, capsys, flag):
    script, _, record = upside_down
    words = [flag, str(script.with_name("net.pt")), "--data", tiny_file, "--device", "cpu"]
    assert main(words) == 2
    one_line(capsys, "use the script that saved it")
    assert main(words, script) == 0
    assert flag != "--load" or f"Accuracy {record['accuracy']:.2%}" in capsys.readouterr().out
