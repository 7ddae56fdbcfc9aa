"""The three parts of main.py, the short file, and the edits of docs/hacking.md."""

import ast
import pickle
import re
import runpy
from unittest import mock

import pytest
import torch
from torch import nn
from torchvision.datasets import CIFAR10

import main
from lab import core
from tests.helpers import ROOT, SMALL, SOURCE, edited, finish, imported, python, train

PART_1 = SOURCE.partition("\n# PART 2.")[0]
SHORT = SMALL | {"full_epochs": 1}
PLAIN = {"trim": False, "fold": False}  # these round differently; the test in fp64 covers them


def documented_edits():
    """For each heading of the page, the (old, new) of its diffs."""
    for section in (ROOT / "docs/hacking.md").read_text().split("\n## "):
        edits = []
        for diff in re.findall(r"(?s)```diff\n(.*?)```", section):
            lines = diff.splitlines(keepends=True)
            edits.append(["".join(x[1:] for x in lines if x[0] != drop) for drop in "+-"])
        if edits:
            yield section.splitlines()[0], edits


EDITS = dict(documented_edits())


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the short file sets it


def unstack(monkeypatch, script):
    """Muon's stacking and the deep resize round differently too, and have no switch."""
    monkeypatch.setattr(script, "_STOCK_MUON_UPDATE", None)
    monkeypatch.setattr(script, "_STOCK_RESIZE", None)


def speedrun(script, data, recipe, seed=0, **changes):
    h = script.hyp | script.RECIPES[recipe] | SHORT | changes
    return script.speedrun(script.Data(*data), h, seed)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


def test_part_1_is_short_and_plain():
    nodes = list(ast.walk(ast.parse(PART_1)))
    recipe, _, seams = PART_1.partition("    # The seams.")
    assert len(recipe.splitlines()) < 800 and 0 < len(seams.splitlines()) < 80
    assert not re.search(r"_having|lazy", recipe) and "fmt: " not in SOURCE
    assert not any(isinstance(node, ast.Try | ast.Raise) for node in nodes)
    assert not re.search(r"isinstance|autograd|suppress", PART_1)


def test_each_setting_has_a_line_and_a_reason():
    lines = re.findall(r'(?m)^ +"(\w+)": [^"#]*(?:"\w+")?,  # \S', PART_1)
    fast = main.RECIPES["fast"]
    beyond_fast = [key for key, value in main.RECIPES["95"].items() if fast.get(key) != value]
    assert lines == [*main.hyp, *fast, *beyond_fast]


@pytest.mark.parametrize("flags", [[], ["--speed"]])
@pytest.mark.slow
def test_the_short_file_trains_as_main_does(tiny, tmp_path, monkeypatch, flags):
    if not flags:
        unstack(monkeypatch, main)
    written = python("lab/core.py", *flags, check=True).stdout
    short = imported(path := tmp_path / "speedrun.py", written)
    lint = python("-m", "ruff", "check", "--isolated", "--select=F", path)
    assert lint.returncode == 0, lint.stdout  # no part needs a name from below it
    assert hasattr(short, "Run") == bool(flags) and not hasattr(short, "train")
    for recipe in main.RECIPES:
        for changes in ({}, {"validation": 0.25, "subset": 0.75}):
            net, accuracy = speedrun(short, tiny, recipe, 3, **changes)
            ours, record = train(tiny, recipe, seed=3, **SHORT | changes | ({} if flags else PLAIN))
            assert_same_weights(net, ours)
            assert accuracy == record["accuracy"]


def test_the_tuned_run_differs_from_the_plain_one_only_by_rounding(tiny, recipe, pool_launches):
    """In fp64: in fp32 a last bit can change which value wins a maximum, and the gap then grows."""
    h, weights = main.settings(recipe, **SHORT), []
    for kind in (main.RecipeLoop, main.Run):
        torch.manual_seed(0)
        run = kind(main.SpeedyResNet(h).double(), tiny, h, torch.float64)
        pool_launches.clear()  # those of the check at the start
        run.start(0)
        run.loader.error = run.loader.error.double()
        run.loader.scale = main.Scale(*(t.double() for t in run.scale))  # for the resize
        weights.append(finish(run).net.state_dict())
    assert run._tricks == {"trim", "fold", "mask_pool"} and len(pool_launches) == 6 * run.step
    assert run._stacks_muon and run._resizes_deep
    torch.testing.assert_close(*weights, atol=1e-10, rtol=1e-10)


def test_the_short_file_gets_cifar_from_torchvision(tiny, tmp_path, monkeypatch):
    """Small files stand where its download would be, with their checksums let through."""
    (folder := tmp_path / "data/cifar-10-batches-py").mkdir(parents=True)
    parts = [*zip(tiny[0].chunk(5), tiny[1].chunk(5), strict=True), tiny[2:4]]
    for name, (images, labels) in zip(main.BATCHES, parts, strict=True):
        batch = {"data": images.flatten(1).numpy(), "labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": tiny.classes}))
    monkeypatch.setattr(f"{CIFAR10.__module__}.check_integrity", lambda *_: True)
    monkeypatch.chdir(tmp_path)
    small = ('RECIPES["speedy"])', f'RECIPES["speedy"] | {SMALL})')
    (tmp_path / "speedrun.py").write_text(edited(core.short_file(), small))
    net = runpy.run_path("speedrun.py", run_name="__main__")["net"]
    assert_same_weights(net, train(tiny, **PLAIN)[0])


def test_a_lost_heading_is_one_line(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "main.py").write_text(edited(SOURCE, ("# PART 2.", "#")))
    monkeypatch.setattr(core, "_SCRIPT", script)
    with pytest.raises(SystemExit, match="2"):
        core.core([])
    said = capsys.readouterr()
    assert not said.out and said.err.count("\n") == 1 and "PART" in said.err


def test_the_page_has_its_five_edits():
    assert list(EDITS) == ["A layer", "The loss", "An augmentation", "The optimizer", "A setting"]


@pytest.mark.parametrize("title", EDITS)
def test_a_documented_edit_acts_alike_in_both_files(tiny, tmp_path, monkeypatch, recipe, title):
    short = imported(tmp_path / "short.py", edited(core.short_file(), *EDITS[title]))
    whole = imported(tmp_path / "whole.py", edited(SOURCE, *EDITS[title]))
    with monkeypatch.context() as patch:
        unstack(patch, whole)
        net = train(tiny, recipe, whole, epochs=1, **PLAIN)[0]
    assert_same_weights(speedrun(short, tiny, recipe, epochs=1)[0], net)
    record, usual = (train(tiny, recipe, script, epochs=1)[1] for script in (whole, main))
    assert not record["notes"] and (record["logits"] - usual["logits"]).abs().max() > 1e-3


@pytest.mark.parametrize(
    "edit",
    [
        ("return super().forward(x)", "return super().forward(x).tanh()"),
        ("self.pool(self.conv1(x))", "self.pool(self.conv1(x).flip(3))"),
        ("white = F.conv2d(x, self.filters)", "white = F.conv2d(x, self.filters).abs()"),
        ("return F.max_pool2d(x, 2)\n", "return F.avg_pool2d(x, 2)\n"),
    ],
)
def test_part_2_steps_aside_for_an_edit_that_it_would_undo(tiny, tmp_path, capsys, edit):
    whole = imported(tmp_path / "whole.py", edited(SOURCE, edit))
    record = train(tiny, script=whole)[1]
    (note,) = capsys.readouterr().err.splitlines()
    assert record["notes"] == [note] and "tuned net is off" in note
    plain = train(tiny, script=whole, trim=False, fold=False, mask_pool=False)[1]
    assert record["logits"].equal(plain["logits"])


MUON_EDIT = ("        weight *= 1 - rate * decay\n", "        weight *= 0.9\n")
RESIZE_EDIT = ('size, mode="bilinear")\n', 'size, mode="bilinear").roll(1, 1)\n')


@pytest.mark.parametrize("edit, name", [(MUON_EDIT, "stacking"), (RESIZE_EDIT, "deep resize")])
def test_muon_and_the_resize_follow_an_edit(tiny, tmp_path, monkeypatch, edit, name):
    whole = imported(tmp_path / "whole.py", edited(SOURCE, edit))
    record = train(tiny, "fast", whole)[1]
    (note,) = record["notes"]
    assert name in note and not record["logits"].allclose(train(tiny, "fast")[1]["logits"], 0.01)


@pytest.mark.parametrize("name", ["muon_update", "resize"])
def test_a_function_put_in_place_of_ours_is_called_in_every_step(tiny, monkeypatch, name):
    monkeypatch.setattr(main, name, spy := mock.Mock(side_effect=getattr(main, name)))
    counts = []
    record = train(tiny, "fast", callback=lambda run: counts.append(spy.call_count))[1]
    assert counts == list(range(counts[0], counts[0] + 8)) and not record["notes"]
    assert name != "resize" or all(call.args[0].shape[1] == 3 for call in spy.call_args_list)


@pytest.mark.parametrize("short", [False, True])
def test_the_loop_takes_a_wrapped_net_a_lazy_head_and_no_head(tiny, tmp_path, recipe, short):
    script = imported(tmp_path / "short.py", core.short_file()) if short else main
    h, x = main.settings(recipe, pnorm=True, **SHORT), torch.randn(2, 3, 32, 32)

    def trained(change):
        torch.manual_seed(0)
        loop = script.Loop(change(net := script.SpeedyResNet(h)), tiny, h, torch.float32)
        loop.start(0)
        finish(loop)
        return net

    def lazy_head(net):
        net.head = nn.LazyLinear(10)
        return net

    net = trained(lambda net: net)
    assert_same_weights(trained(nn.Sequential), net)
    assert trained(lazy_head).head.weight.grad.any()
    logits, head, net.head = net(x), net.head, nn.Identity()
    torch.testing.assert_close(head(net(x)) * net.logit_scale, logits)
