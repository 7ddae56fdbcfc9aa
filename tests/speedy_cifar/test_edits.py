"""An edit of a script counts however the script is run, or else it is refused."""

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
from tests.helpers import FLAGS, documented_edits, one_line, stock, train, written

pytestmark = pytest.mark.stock

# Each changes one function of docs/hacking.md's table, in a line that both scripts have.
EDITS = {
    "SpeedyResNet": ("maps.flatten(2).max(2).values", "maps.mean((2, 3))"),
    "make_net": ('    if h["whiten"]:', '    net.head.weight.data *= -1\n    if h["whiten"]:'),
    "batches": ("train_images[ids], ", "train_images[ids].flip(2), "),
    "make_criterion": ('label_smoothing=h["label_smoothing"], ', ""),
    "make_optimizers": ('nesterov=h["momentum"] > 0', "nesterov=False"),
    "accelerated": ("net if accelerate is None", "(lambda x: -net(x)) if hasattr(net, 'head')"),
    "train_steps": ("targets).mean()", "targets).sqrt().mean()"),
    "predict": ("centre / 2 + up_left / 4 + down_right / 4", "up_left.roll(1, 1)"),
    "accuracy": ("sum()) / len(labels)", "sum()) / len(labels) / 2 + 0.001"),
    "speedrun": ("h)\n    torch.manual_seed", 'h | {"width": 16})\n    torch.manual_seed'),
    "load_cifar10": ("Data(images, labels,", "Data(images, labels.roll(1),"),
}
BRIEF = {"width": 8, "batch_size": 100, "epochs": 1.0, "precision": "fp32", "eval_every": 0}
BRIEF |= {"lr": 0.2, "bias_lr": 2.0}  # at the usual rates, three steps blow up a rounding error


def outcome(script, folder):
    """Of the script alone: its accuracy and its test loss."""
    data = script.load_cifar10(folder)
    run = script.speedrun(data, **BRIEF)
    return run.accuracy, torch.nn.functional.cross_entropy(run.logits, data.test_labels).item()


@pytest.mark.parametrize("function", EDITS)
def test_it_counts_alone_with_out_and_in_a_sweep(
    like_cifar, tmp_path, recipe, function, monkeypatch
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
    assert in_a_sweep["arm"]
    for record in (with_out, in_a_sweep):
        assert (record["accuracy"], record["test_loss"]) == pytest.approx(expected, rel=1e-4)


DOCUMENTED = documented_edits()


@pytest.mark.parametrize("title", [title for title in DOCUMENTED if title != "Logging"])
def test_a_documented_edit_counts_and_is_saved(tiny, tmp_path, title):
    recipe = "fast" if "fast.py" in title else "speedy"
    script = written(tmp_path / "mine.py", *DOCUMENTED[title], recipe=recipe)
    brief = {"epochs": 0.75, "start_scale": 1.0, "lr": 0.05, "bias_lr": 0.05}
    net, record = train(tiny, script=script, **brief)
    unedited = train(tiny, recipe, **brief)[1]["logits"]
    assert (record["logits"] - unedited).norm() > 1e-3 * unedited.norm()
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


@pytest.mark.parametrize("recipe, other", [("speedy", "fast"), ("speedy", "95"), ("fast", "hlb")])
def test_an_edited_copy_with_the_other_scripts_recipe_is_refused(tiny, tmp_path, recipe, other):
    with pytest.raises(sc.BadInput, match="mine.py would be ignored"):
        train(tiny, other, script=written(tmp_path / "mine.py", more="EDITED = 1", recipe=recipe))


def test_what_the_package_cannot_follow_is_refused(like_cifar, tmp_path, capsys):
    edits = {
        "must call train_steps": ("steps = train_steps(", "steps = mine("),
        "not bytes": ("return Data(images, ", "return Data(images.tanh(), "),
    }
    for cause, edit in edits.items():
        script = written(tmp_path / "mine.py", edit, more="mine = train_steps")
        assert main(["--data", str(like_cifar), *FLAGS], script) == 2
        one_line(capsys, cause)


def test_a_component_that_an_edited_loop_would_ignore_is_refused(tiny, tmp_path):
    edit = "h), make_criterion(h), ", "h), F.cross_entropy, "
    with pytest.raises(sc.BadInput, match="loss= would be ignored.*make_criterion"):
        train(tiny, script=written(tmp_path / "mine.py", edit), loss=lambda logits, _: logits[:, 0])


def test_a_callback_may_load_and_train_another_net_by_the_same_script(tiny, tmp_path):
    def meanwhile(run):
        if run.step == 2:
            sc.save_checkpoint(tmp_path / "other.pt", *train(tiny, width=4))
            assert len(sc.load_checkpoint(tmp_path / "other.pt")[0].head.weight[0]) == 16

    own = {"make_model": stock()}
    ours, usual = (train(tiny, **own, callback=f)[1] for f in (meanwhile, None))
    assert ours["logits"].equal(usual["logits"])


def test_a_scripts_own_scaling_counts(like_cifar, tmp_path):
    edit = "torch.std_mean(images.float(), (0, 2, 3), keepdim=True)", "torch.tensor([50.0, 100])"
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


NOISY_LOADER = """hyp["noise"] = 0.0
plain = load_cifar10
def load_cifar10(*path):
    data = plain(*path)
    data.train_labels[: int(hyp["noise"] * len(data.train_labels))] = 0
    return data"""


def test_a_key_that_the_loader_reads_counts_everywhere(like_cifar, tmp_path, trained):
    script = written(tmp_path / "mine.py", more=NOISY_LOADER)
    clean, noisy = (train(like_cifar, script=script, noise=n)[1]["data_hash"] for n in (0, 0.5))
    assert clean != noisy
    loaded = sc.load_data(like_cifar, script=script)
    assert [train(loaded, script=script, noise=n)[1]["data_hash"] for n in (0.5, 0)] == [
        noisy,
        clean,
    ]
    where = ["--data", str(like_cifar), "--out", str(tmp_path)]
    assert main([*where, *FLAGS, "--noise", "0.5"], script) == 0
    assert trained[-1]["data_hash"] == noisy
    small = f"--device cpu --runs 2 --set {script} width=4 epochs=0.5 validation=0".split()
    sweep.sweep(["compare", "--b", "noise=0.5", *where, *small])
    assert {(r["hyp"]["noise"], r["data_hash"]) for r in trained[-4:]} == {(0, clean), (0.5, noisy)}
