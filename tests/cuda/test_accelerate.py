"""`accelerate` gives any net its own results: it follows the net, or runs it as written."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from speedy_kernels import accelerate, frontend
from tests.cuda.nets import Tiny, compare, images, on_gpu, one_pass

pytestmark = [pytest.mark.cuda("values"), pytest.mark.usefixtures("exact")]

STEP, SEEN = 0, []


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("graphs", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_kernels_and_graphs_together_train_as_plain_pytorch_does(dtype, graphs):
    report = compare(Tiny(), steps=2, dtype=dtype, graphs=graphs)
    assert report.stages == dict.fromkeys(["groups", "stem", *["graphs"] * graphs], 2)
    assert not report.notes


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * (1 + STEP)


def with_a_hook(x):
    x.register_hook(lambda grad: grad / (1 + STEP))
    return x


def counting(self, x):
    self.count += 1
    return x / self.count


def centring(self, x):
    self.centre.data.lerp_(x.mean(), 0.5)
    return x - self.centre


# What a net may do between its two blocks, and whether every pass is then still a replay.
BETWEEN = {
    "dropout": (lambda self, x: F.dropout(x), True),
    "its mode": (lambda self, x: x / 2 if self.training else x, True),
    "a global": (lambda self, x: x / (1 + STEP), True),
    "its own attribute": (counting, True),
    "a list that it fills": (lambda self, x: SEEN.append(len(x)) or x, True),
    "a precision of its own": (torch.autocast("cuda", enabled=False)(lambda _, x: x * 2), True),
    "random": (lambda self, x: x * random.uniform(0.5, 1.5), False),
    "NumPy's random": (lambda self, x: x * np.random.uniform(0.5, 1.5), False),
    "a random tensor on the CPU": (lambda self, x: x * torch.rand(()), False),
    "a branch on chance": (lambda self, x: x if random.random() < 0.8 else x / 2, False),
    "a branch on a value": (lambda self, x: x if x.mean() > 0.2 else x / 2, False),
    "print": (lambda self, x: print("in forward") or x, False),
    "a write after a graph break": (lambda self, x: print(end="") or x.mul_(2), False),
    "a Function": (lambda self, x: Straight.apply(x), False),
    "a gradient's hook": (lambda self, x: with_a_hook(x), False),
    "a buffer": (lambda self, x: x * self.centre.add_(1), False),
    "a buffer's data": (centring, False),
    "checkpointing": (lambda self, x: checkpoint(torch.sin, x, use_reentrant=False), False),
}


@pytest.mark.parametrize("kind", BETWEEN)
def test_python_in_the_forward_pass_takes_effect_at_every_step(kind, capsys):
    def use(forward, net, step):
        global STEP
        STEP = step
        SEEN.clear()
        one_pass(forward, net, step)
        return len(SEEN), len(capsys.readouterr().out)

    between, is_graphed = BETWEEN[kind]
    net = type("Edited", (Tiny,), {"between": between, "count": 0})()
    net.register_buffer("centre", torch.zeros(()))
    report = compare(net, use, fused=False)
    assert (report.stages["graphs"] == 3) == is_graphed == (not report.notes)


CHANGES = {
    "a hook": lambda net: net.head.register_forward_hook(lambda _, x, y: 2 * y),
    "a hook on the net": lambda net: net.register_forward_pre_hook(lambda _, x: -x[0]),
    "a backward hook": lambda net: net.head.register_full_backward_hook(lambda _, x, y: (-x[0],)),
    "a weight's hook": lambda net: net.head.weight.register_hook(lambda grad: grad / 2),
    "freezing": lambda net: net.conv1.requires_grad_(False),
    "thawing": lambda net: net.stem.requires_grad_(True),
    "a layer's mode": lambda net: net.norm1.eval(),
    "the net's mode": lambda net: net.eval(),
    "a momentum": lambda net: setattr(net.norm1, "momentum", 0.9),
    "a layer": lambda net: setattr(net, "conv2", nn.Identity()),
    "a method": lambda net: setattr(net, "between", torch.tanh),
    "a weight's memory": lambda net: setattr(net.head.weight, "data", net.head.weight.data / 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_the_run_takes_effect(change):
    def use(forward, net, step):
        if step == 2:
            CHANGES[change](net)
        one_pass(forward, net, step)

    assert compare(Tiny(), use, steps=4, fused=False).stages["graphs"] >= 2


def test_a_hook_on_every_module_takes_effect():
    def use(forward, net, step):
        if step < 2:
            return one_pass(forward, net, step)
        with nn.modules.module.register_module_forward_hook(lambda _, x, y: y / 2):
            one_pass(forward, net, step)

    compare(Tiny(), use, fused=False)


def two_passes(forward, net, step):
    (forward(images()) * forward(images())).sum().backward()


def beside_the_plain_net(forward, net, step):
    (net(images()) * forward(images())).sum().backward()


def a_look_in_between(forward, net, step):
    logits = forward(images())
    with torch.no_grad():
        other = forward(images())
    (logits * other).sum().backward()


def a_gradient_penalty(forward, net, step):
    logits = forward(x := images().requires_grad_())
    (slope,) = torch.autograd.grad(logits.square().sum(), x, create_graph=True)
    (logits.sum() + slope.square().sum()).backward()


def two_backward_passes(forward, net, step):
    logits = forward(images())
    logits[0].sum().backward(retain_graph=True)
    forward(images())  # it overwrites the graph's activations
    logits[1].square().sum().backward()


def adding_up(forward, net, step):
    kept = []
    for _ in range(2):
        kept.append(logits := forward(images()))
        logits.square().sum().backward()
    return [logits.detach() for logits in kept]


def an_inner_gradient(forward, net, step):
    inner = []
    with net.norm2.register_forward_hook(lambda _, x, y: inner.append(y)):
        return torch.autograd.grad(forward(images()).square().sum(), inner)


def evaluation(forward, net, step):
    one_pass(forward, net.train(), step)
    net.eval()
    with torch.no_grad() if step else torch.inference_mode():
        return forward(images()).clone()


def each_images_gradient(forward, net, step):
    net.eval()
    return torch.vmap(torch.func.grad(lambda x: forward(x[None]).sum()))(images())


def counting_flops(forward, net, step):
    with FlopCounterMode(display=False) as counter:
        one_pass(forward, net, step)
    one_pass(forward, net, step)
    return counter.get_total_flops()


class Noisy(Tiny):
    def between(self, x):
        return F.dropout(x, training=self.training)


USES = [two_passes, beside_the_plain_net, a_look_in_between, a_gradient_penalty]
USES += [two_backward_passes, adding_up, an_inner_gradient, evaluation]
USES += [each_images_gradient, counting_flops]


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_passes_is_right_with_graphs(use):
    report = compare(Noisy(), use, steps=2, fused=False)
    assert report.stages["graphs"] or use in (an_inner_gradient, each_images_gradient)


@pytest.mark.slow
@pytest.mark.parametrize("use", [two_passes, a_gradient_penalty, two_backward_passes, evaluation])
def test_any_use_of_the_passes_is_right_with_kernels(use):
    assert compare(Tiny(), use, steps=1).stages["groups"]


def test_a_second_derivative_across_a_graph_break_counts_a_shared_weight_once():
    class Broken(Tiny):
        def between(self, x):
            x = self.conv2(x)
            torch._dynamo.graph_break()
            return x

    compare(Broken(), a_gradient_penalty, steps=1, fused=False)


def test_a_head_that_the_loss_ignores_gets_no_gradient():
    class TwoHeads(Tiny):
        def forward(self, images):
            return super().forward(images), self.spare(images.mean((2, 3))), images.argmax(1) > 0

    net = TwoHeads()
    net.spare = nn.Linear(3, 3)
    compare(net, lambda forward, *_: forward(images())[0].sum().backward(), fused=False)
    assert net.spare.weight.grad is None


def test_a_net_that_keeps_changing_is_left_as_written(monkeypatch, captures, capsys):
    monkeypatch.setattr(frontend, "MOST_READINGS", 2)
    net = type("Counting", (Tiny,), {"between": counting, "count": 0})()
    (note,) = compare(net, steps=5, fused=False).notes
    assert "keeps changing" in note and capsys.readouterr().err == f"{note}\n"
    assert len(captures) == 4


def test_two_nets_share_one_capture(captures):
    for _ in range(2):
        assert compare(Tiny(), fused=False).used("graphs")
    assert len(captures) == 2  # the forward pass and the backward pass


def test_a_function_of_tensors_is_replayed():
    def function(matrices, scale):
        return [scale * matrix @ matrix.T for matrix in matrices]

    fast = accelerate(function)
    for scale in (1, 1, 2):
        matrices = [torch.randn(2, 3).cuda(), torch.randn(4, 2).cuda()]
        torch.testing.assert_close(fast(matrices, scale), function(matrices, scale))
    assert fast.report.stages == {"graphs": 3}


def test_the_nets_own_error_is_raised():
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(on_gpu(Tiny()))(images()[:, :2])


def test_it_stands_for_the_net_and_is_the_net_where_it_has_nothing_to_offer(monkeypatch):
    net = on_gpu(Tiny())
    assert accelerate(net).head is net.head
    assert accelerate(net, fused=False, graphs=False) is net
    monkeypatch.setattr(torch._dynamo, "is_dynamo_supported", lambda: False)
    assert accelerate(net) is net
