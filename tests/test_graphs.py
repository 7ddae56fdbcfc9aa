"""CUDA graphs on a CPU, through a stand-in. tests/test_cuda.py has the real ones."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import main
from lab import cost
from tests.helpers import Watch, every_recipe, train
from tests.test_hacks import stock

OPTIONS = {"epochs": 3, "full_epochs": 1, "pnorm": True}
EAGER = {"graphs": False, "compile": True}  # nothing compiles here, but SGD is fused as in a graph


class PretendGraph(Watch):
    """Like a CUDA graph, it replays the same operations on the same memory and host numbers."""

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, out in self.calls:
            if not hasattr(func, "namespace"):  # a kernel of ours
                func(*args)
            elif not func.is_view and func.namespace == "aten":
                fresh = func(*args, **kwargs)
                for old, new in zip(cost.tensors(out), cost.tensors(fresh), strict=True):
                    old.data.copy_(new)


@pytest.fixture
def capture(monkeypatch):
    """Graphs work on the CPU. Gives the stand-in for `torch.cuda.graph`."""
    capture = mock.Mock(side_effect=lambda graph, pool, stream: graph)
    pretend = {"graph": capture, "CUDAGraph": PretendGraph, "graph_pool_handle": object}
    pretend |= {"current_stream": mock.Mock(), "stream": contextlib.nullcontext}
    monkeypatch.setattr(torch, "compile", lambda f, **_: f)
    monkeypatch.setattr(main, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(main, "_side_stream", mock.Mock())
    with mock.patch.multiple(torch.cuda, **pretend):
        yield capture


@pytest.mark.parametrize("compile", [False, True])
@every_recipe
def test_every_step_is_a_replay_and_the_result_is_eagers(tiny, recipe, capture, compile):
    eager = train(tiny, recipe, **EAGER | OPTIONS)[0]
    assert not capture.called

    def forbid_python(run):
        run._tuned_step = None
        run.test()

    net, record = train(tiny, recipe, compile=compile, callback=forbid_python, **OPTIONS)
    assert record["graphed"] and not record["notes"]
    torch.testing.assert_close(net.state_dict(), eager.state_dict())
    torch.testing.assert_close(net.head.weight.grad, eager.head.weight.grad)
    (pool,) = {call.kwargs["pool"] for call in capture.call_args_list}
    assert pool is not None and (capture.call_count > 1) == (recipe != "speedy")


def test_a_callback_sees_each_replays_own_batch(tiny, recipe, capture):
    graphed, eager = [], []
    record = train(tiny, recipe, callback=lambda run: graphed.append(run.batch), **OPTIONS)[1]
    train(tiny, recipe, callback=lambda run: eager.append(run.batch), **EAGER | OPTIONS)
    assert record["graphed"]
    torch.testing.assert_close(graphed, eager)


def test_ones_own_augmentation_and_rate_keep_the_graphs(tiny, capture):
    own = {"augment": lambda x, y: (x + torch.randn_like(x), y), "rate": lambda done: 1 - done}
    net, record = train(tiny, **own)
    assert record["graphed"]
    torch.testing.assert_close(net.state_dict(), train(tiny, **own, **EAGER)[0].state_dict())


def idle(self):
    pass


def stale(self, replay=PretendGraph.replay):
    """It goes on with the batch that it was recorded on."""
    for _, args, _, _ in self.calls:
        if args and getattr(args[0], "shape", ())[1:] == (3, 32, 32):
            args[0].data.copy_(self.__dict__.setdefault("first", args[0].flip(0)))
    replay(self)


@pytest.mark.parametrize("replay", [idle, stale])
def test_a_wrong_replay_is_not_trusted(tiny, capture, monkeypatch, capsys, replay):
    monkeypatch.setattr(PretendGraph, "replay", replay)
    record = train(tiny)[1]
    (note,) = capsys.readouterr().err.splitlines()
    assert "a replay differs" in note and record["notes"] == [note] and not record["graphed"]
    assert record["logits"].equal(train(tiny, graphs=False)[1]["logits"])


def test_a_step_that_reads_its_own_number_is_not_graphed(tiny, capture, monkeypatch):
    real = main.Loop.learn
    monkeypatch.setattr(main.Loop, "learn", lambda run, x, y: real(run, x, y * (1 + run.step)))
    record = train(tiny)[1]
    assert not record["graphed"] and "a replay differs" in record["notes"][0]


def test_a_failed_capture_is_mended_and_the_run_is_the_plain_one(tiny, capture, monkeypatch):
    capture.side_effect = [PretendGraph(), RuntimeError("capture was invalidated")]
    monkeypatch.setattr(main, "_mend_failed_capture", mend := mock.Mock())
    record = train(tiny, "fast")[1]
    assert mend.call_count == 1 and not record["graphed"] and "invalidated" in record["notes"][0]
    assert record["logits"].equal(train(tiny, "fast", graphs=False)[1]["logits"])


def changed(change):
    return {"make_model": stock(change=change)}


OWN = {
    "loss": {"loss": lambda logits, targets: (logits.softmax(1) - targets).square().sum(1)},
    "optimizer": {"make_optimizer": lambda net: torch.optim.SGD(net.parameters(), 1e-3)},
    "hook": changed(lambda net: net.head.register_forward_hook(lambda *_: None)),
    "weight's hook": changed(lambda net: net.head.weight.register_hook(lambda _: None)),
    "function": changed(lambda net: setattr(net.groups[0], "activation", lambda x: x.relu())),
    "layer": changed(lambda net: net.groups.append(nn.Dropout())),
    "model": {"make_model": lambda _, n: nn.Sequential(nn.Flatten(), nn.Linear(3072, n))},
}


@pytest.mark.parametrize("own", OWN)
def test_what_python_must_see_keeps_the_eager_step(tiny, capture, own):
    record = train(tiny, **OWN[own])[1]
    assert not capture.called and not record["graphed"] and not record["notes"]


CHANGES = {
    "hook": lambda run: run.net.head.register_forward_hook(lambda _, x, y: 2 * y),
    "freeze": lambda run: run.net.groups[0].requires_grad_(False),
    "momentum": lambda run: run.groups[0].update(momentum=0.1),
    "setting": lambda run: run.h.update(label_smoothing=0.5),
    "weight": lambda run: setattr(run.net.head.weight, "data", run.net.head.weight.data / 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callbacks_change_takes_effect(tiny, capture, change):
    def callback(run):
        if run.step == 3:
            CHANGES[change](run)

    net, record = train(tiny, callback=callback)
    assert "off from here" in record["notes"][0]
    eager = train(tiny, callback=callback, **EAGER)[0]
    torch.testing.assert_close(net.state_dict(), eager.state_dict())
