import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from lab import estimate
from lab.shared import cost
from lab.shared.peers import PUBLISHED

KERNEL = cost.KERNELS_PER_OPERATION * cost.KERNEL_SECONDS


def convolve(side, inputs, outputs):
    x = torch.empty(1024, inputs, side, side, device="meta", dtype=torch.float16)
    weight = x.new_empty(outputs, inputs, 3, 3)
    return F.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=1)


def test_a_convolutions_time_by_hand():
    with cost.Meter() as meter:
        convolve(15, 64, 256)
    flops = 2 * 1024 * 15 * 15 * 256 * 64 * 9
    moved = 2 * (1024 * 15 * 15 * (64 + 256) + 256 * 64 * 9)
    assert (meter.totals["flops"], meter.totals["bytes"]) == (flops, moved)
    waiting = cost.HALF_PEAK_INTENSITY * moved  # in FLOPs that the tensor cores could have done
    assert meter.totals["busy"] == pytest.approx((flops + waiting) / cost.A100_FLOPS + KERNEL)


def test_each_gradient_costs_what_the_convolution_did():
    with cost.Meter() as meter:
        y = convolve(15, 64, 256)
        forward = meter.totals["busy"] - KERNEL
        grad = torch.empty_like(y)
        meter.totals.clear()
        y.grad_fn(grad)
    assert meter.totals["operations"] == 1 and meter.totals["busy"] - KERNEL == pytest.approx(
        2 * forward
    )


@pytest.mark.parametrize("batch_size, waits_for_python", [(2, True), (2048, False)])
def test_the_host_counts_only_where_the_gpu_waits_for_it(batch_size, waits_for_python):
    h = sc.settings(epochs=1, batch_size=batch_size, width=64, graphs=False)
    totals = cost.count(h, cost.CIFAR10._replace(train_examples=batch_size))
    host = totals["launches"] * cost.LAUNCH_SECONDS
    assert totals["estimate"] == pytest.approx(host if waits_for_python else totals["busy"])


def test_a_graph_spares_the_host_its_launches_but_not_those_of_the_loop():
    eager, graphed = (cost.count(sc.settings(epochs=1, graphs=on)) for on in (False, True))
    assert 10 * graphed["steps"] < graphed["launches"] < 0.6 * eager["launches"]
    assert graphed["flops"] == eager["flops"]


def test_the_estimate_follows_the_steps_the_graphs_and_the_data():
    h, small = sc.settings(epochs=1, batch_size=64), cost.Sizes(64, 10, (1, 16, 24), 3)
    one_step = cost.estimate(h, small)
    assert cost.estimate(h | {"epochs": 3}, small) == pytest.approx(3 * one_step, rel=0.1)
    assert cost.estimate(h | {"graphs": False}, small) > 2 * one_step > 0
    assert cost.estimate(h, small._replace(image=(1, 256, 256))) > 2 * one_step


def test_the_command_shows_its_error_on_each_published_time(capsys):
    estimate.estimate(["--set", "recipe=fast", "epochs=6", "subset=0.5", "batch_size=1536"])
    lines = capsys.readouterr().out.splitlines()
    assert "not measurements" in lines[0] and lines[2].split()[:2] == ["fast", "96"]
    for line, peer in zip(lines[-len(PUBLISHED) :], PUBLISHED.values(), strict=True):
        *_, ours, theirs, error = line.rstrip("%").split()
        assert float(theirs) == peer.seconds
        assert int(error) == pytest.approx(100 * (float(ours) / peer.seconds - 1), abs=1)
