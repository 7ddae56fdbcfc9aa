"""The tuned path on a CPU, through stand-ins. tests/test_cuda.py has the real graphs."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from speedy_cifar.scripts import script_of
from speedy_cifar.speed import graphs
from tests import pretend
from tests.helpers import Watch, every_recipe, stock, train, written

PLAIN = {"graphs": False, "fused": False}
BRIEF = {"epochs": 1.5, "batch_size": 16, "subset": 0.5}
EVERY_PHASE = {
    "speedy": BRIEF | {"epochs": 3, "pnorm": True},
    "fast": BRIEF | {"epochs": 3, "full_epochs": 1, "stem_bias_steps": 1},
}


def assert_alike(net, plain):
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


def test_every_step_is_a_replay_and_the_result_is_the_plain_one(tiny, recipe, capture, monkeypatch):
    plain = train(tiny, recipe, **PLAIN | EVERY_PHASE[recipe])[0]
    assert not capture.called
    counts, real = [], graphs._Replay.apply
    monkeypatch.setattr(graphs._Replay, "apply", replay := mock.Mock(side_effect=real))

    def count(run):
        counts.append(replay.call_count)
        run.test()

    net, record = train(tiny, recipe, fused=False, callback=count, **EVERY_PHASE[recipe])
    assert record["graphed"] and not record["notes"] and set(np.diff(counts)) == {1}
    assert_alike(net, plain)
    torch.testing.assert_close(net.head.weight.grad, plain.head.weight.grad)


@every_recipe
def test_set_up_makes_few_captures_and_nothing_in_fp64(tiny, recipe, card, capture):
    """With the recipe's own schedule. cuDNN would search anew for a convolution in fp64."""
    own = {"epochs": sc.settings(recipe)["epochs"], "batch_size": 4}
    with Watch() as watch:
        record = train(tiny, recipe, callback=lambda run: run.stop(), **own)[1]
    assert record["graphed"] and not record["notes"] and 2 <= capture.call_count <= 12
    convolved = [t for name, tensors in watch.inputs() if "conv" in name for t in tensors]
    assert {tensor.dtype for tensor in convolved} == {torch.float32}


def test_a_callback_sees_each_replays_own_batch(tiny, card):
    graphed, plain = [], []
    record = train(tiny, callback=lambda run: graphed.append(run.batch), **BRIEF)[1]
    train(tiny, callback=lambda run: plain.append(run.batch), **PLAIN | BRIEF)
    assert record["graphed"]
    torch.testing.assert_close(graphed, plain, atol=1e-4, rtol=1e-3)


def changed(change):
    return {"make_model": stock(change=change)}


FOLLOWED = {
    "loss": {"loss": lambda logits, targets: (logits.softmax(1) - targets).square().sum(1)},
    "optimizer": {"make_optimizer": lambda net: torch.optim.Adam(net.parameters(), 1e-5)},
    "augment": {"augment": lambda x, y: (x + torch.randn_like(x), y)},
    "rate": {"rate": lambda done: 1 - done},
    "weight's hook": changed(lambda net: net.head.weight.register_hook(lambda grad: grad / 2)),
    "function": changed(lambda net: setattr(net.groups[0], "activation", lambda x: x.relu())),
    "dropout": changed(lambda net: net.groups.append(nn.Dropout())),
    "model": {"make_model": lambda _, n: nn.Sequential(nn.Flatten(), nn.Linear(3072, n))},
}


@pytest.mark.parametrize("own", FOLLOWED)
def test_ones_own_pieces_keep_the_graphs(tiny, card, own):
    net, record = train(tiny, **BRIEF | FOLLOWED[own])
    assert record["graphed"]
    assert_alike(net, train(tiny, **PLAIN | BRIEF | FOLLOWED[own])[0])


def idle(self):
    pass


def stale(self, replay=pretend.Graph.replay):
    """It goes on with another batch than the one that it is given."""
    for _, args, _, _ in self.calls:
        if args and getattr(args[0], "shape", ())[1:] == (3, 32, 32):
            args[0].data.copy_(self.__dict__.setdefault("first", args[0].flip(0)))
    replay(self)


@pytest.mark.parametrize("replay", [idle, stale])
def test_a_wrong_replay_is_not_trusted(tiny, capture, monkeypatch, capsys, replay):
    monkeypatch.setattr(pretend.Graph, "replay", replay)
    record = train(tiny, fused=False, **BRIEF)[1]
    (note,) = capsys.readouterr().err.splitlines()
    assert "a replay differs" in note and record["notes"] == [note] and not record["graphed"]
    assert record["logits"].equal(train(tiny, **PLAIN | BRIEF)[1]["logits"])


def test_after_a_failed_capture_the_generator_and_the_pool_are_mended(tiny, capture, monkeypatch):
    """Against stand-ins for PyTorch's own state, which a failed capture leaves as capturing."""

    def the_third_fails(graph, pool, **_):
        if capture.call_count == 3:
            generator.state, failed["pool"] = "capturing", pool
            raise RuntimeError("the capture was invalidated")
        return graph

    failed, calls = {}, []
    generator = SimpleNamespace(state="usual", clone_state=lambda: "a clone")
    generator.graphsafe_set_state = lambda state: setattr(generator, "state", state)
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *a, n=name: calls.append((n, *a)), raising=False)
    capture.side_effect = the_third_fails
    record = train(tiny, "fast", fused=False, **BRIEF)[1]
    assert generator.state == "a clone"
    assert calls == [
        (name, 0, failed["pool"]) for name in ("_cuda_endAllocateToPool", "_cuda_releasePool")
    ]
    assert not record["graphed"] and "invalidated" in record["notes"][0]
    assert record["logits"].equal(train(tiny, "fast", **PLAIN | BRIEF)[1]["logits"])


# Each is the body of `Group.forward`, after `y = super().forward(x)`. The callback puts
# the step's number in `STEP` and `KNOBS`.
FROZEN = {
    "random": "return y * random.uniform(0.5, 1.5)",
    "NumPy's random": "return y * np.random.uniform(0.5, 1.5)",
    "an import": "import random as r; return y * r.uniform(0.5, 1.5)",
    "a random tensor": "return y * torch.rand(1)",
    "a branch on chance": "return y if torch.rand(1) < 0.5 else y / 2",
    "a branch on a value": "return y if y.mean() > 0.5 else y / 2",
    "its own attribute": "self.step += self.training; return y / (1 + self.step % 2)",
    "a callback's attribute": "return y / (1 + self.step)",
    "a global": "return y / (1 + STEP)",
    "a global's item": "return y / (1 + KNOBS['step'])",
    "a list that it fills": "SEEN.append(len(y)); return y",
    "print": "print('in forward'); return y",
    "self.training": "return y / 2 if self.training else y",
}


@pytest.mark.parametrize("kind", FROZEN)
def test_python_that_a_trace_would_freeze_gives_the_plain_run(tiny, tmp_path, card, capsys, kind):
    more = f"""import random
STEP, KNOBS, SEEN = 0, {{"step": 0}}, []
class Group(Group):
    step = 0
    def forward(self, x):
        y = super().forward(x)
        {FROZEN[kind]}"""
    script = script_of(written(tmp_path / "mine.py", more=more))

    def callback(run):
        if run.step == 1:  # the first learning rate is 0, so the warm-up's passes count for nothing
            random.seed(0)
            np.random.seed(0)
            script.SEEN.clear()
            capsys.readouterr()
        script.names["STEP"] = script.KNOBS["step"] = run.step
        for group in run.net.groups if kind == "a callback's attribute" else ():
            group.step = run.step

    def outcome(**options):
        script.names["STEP"] = script.KNOBS["step"] = 0
        net, record = train(tiny, script=script, callback=callback, **BRIEF | still | options)
        return net, record, (len(script.SEEN), capsys.readouterr().out)

    still = {"rate": lambda done: float(done > 0), "momentum": 0, "bn_momentum": 1}
    net, record, effects = outcome()
    plain, plain_record, plain_effects = outcome(**PLAIN)
    assert_alike(net, plain)
    torch.testing.assert_close(record["logits"], plain_record["logits"], atol=1e-4, rtol=1e-3)
    assert effects == plain_effects
    assert record["graphed"] == (kind == "self.training") == (not record["notes"])


CHANGES = {
    "hook": lambda run: run.net.head.register_forward_hook(lambda _, x, y: 2 * y),
    "freeze": lambda run: run.net.groups[0].requires_grad_(False),
    "eval": lambda run: run.net.groups[0].eval(),
    "momentum": lambda run: setattr(run.net.groups[0].norm1, "momentum", 0.1),
    "layer": lambda run: run.net.groups.append(nn.ReLU()),
    "weight": lambda run: setattr(run.net.head.weight, "data", run.net.head.weight.data / 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callbacks_change_takes_effect(tiny, card, change):
    def callback(run):
        if run.step == 3:
            CHANGES[change](run)

    net, record = train(tiny, callback=callback, **BRIEF)
    assert "without graphs" in record["notes"][0]
    assert_alike(net, train(tiny, callback=callback, **PLAIN | BRIEF)[0])


def test_a_hook_from_the_start_fires_in_every_step(tiny, card):
    fired, counts = [], []
    hooked = changed(lambda net: net.head.register_forward_hook(lambda *_: fired.append(1)))
    record = train(tiny, callback=lambda run: counts.append(len(fired)), **BRIEF | hooked)[1]
    assert set(np.diff(counts)) == {1} and "has a hook" in record["notes"][0]
