import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from lab import estimate
from lab.shared import cost
from lab.shared.peers import PUBLISHED
from speedy_cifar.scripts import script_of

KERNEL = cost.KERNELS_PER_OPERATION * cost.KERNEL_SECONDS


def convolve(side, inputs, outputs):
    x = torch.empty(1024, inputs, side, side, device="meta", dtype=torch.float16)
    weight = x.new_empty(outputs, inputs, 3, 3)
    return F.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=1)


@pytest.mark.parametrize(
    "side, inputs, outputs, least, most",
    [(31, 24, 64, 0.20, 0.37), (15, 64, 64, 0.20, 0.37), (3, 768, 768, 0.75, 0.92)],
)
def test_a_convolution_reaches_the_share_of_the_peak_that_others_measured(
    side, inputs, outputs, least, most
):
    """futurebiohackers saw 23 to 34% on the large maps, and 78 to 89% at 3x3. We allow 3 points."""
    with cost.Meter() as meter:
        convolve(side, inputs, outputs)
    assert meter.totals["flops"] == 2 * 1024 * side**2 * inputs * outputs * 9
    assert least < meter.totals["flops"] / meter.totals["busy"] / 312e12 < most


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
    h = sc.settings(epochs=1, batch_size=batch_size, width=64, start_scale=1, graphs=False)
    totals = cost.count(script_of(), h, cost.CIFAR10._replace(train_examples=batch_size))
    host = totals["launches"] * cost.LAUNCH_SECONDS
    assert totals["estimate"] == pytest.approx(host if waits_for_python else totals["busy"])


def test_a_tuned_step_takes_at_least_the_python_that_was_measured(monkeypatch):
    monkeypatch.setitem(cost.PYTHON_SECONDS, "speedy", 0.1)
    h = sc.settings(epochs=3, batch_size=2, start_scale=1)
    assert 0.3 < cost.estimate(script_of(), h, cost.CIFAR10._replace(train_examples=2)) < 0.31


def test_a_graph_spares_the_host_its_launches_but_not_those_of_the_loop():
    eager, graphed = (
        cost.count(script_of(), sc.settings(epochs=1, graphs=on)) for on in (False, True)
    )
    assert 10 * graphed["steps"] < graphed["launches"] < 0.6 * eager["launches"]
    assert graphed["flops"] == eager["flops"]


def test_the_estimate_follows_the_steps_the_graphs_and_the_data():
    h, small = (
        sc.settings(epochs=1, batch_size=64, start_scale=1),
        cost.Sizes(64, 10, (1, 16, 24), 3),
    )
    one_step = cost.estimate(script_of(), h, small)
    assert cost.estimate(script_of(), h | {"epochs": 3}, small) == pytest.approx(
        3 * one_step, rel=0.1
    )
    assert cost.estimate(script_of(), h | {"graphs": False}, small) > 2 * one_step > 0
    assert cost.estimate(script_of(), h, small._replace(image=(1, 256, 256))) > 2 * one_step


def test_the_command_shows_its_error_on_each_published_time(capsys):
    estimate.estimate(["--set", "recipe=fast", "epochs=6", "subset=0.5", "batch_size=1536"])
    lines = capsys.readouterr().out.splitlines()
    assert "not measurements" in lines[0] and lines[2].split()[:2] == ["fast", "96"]
    for line, peer in zip(lines[-len(PUBLISHED) :], PUBLISHED.values(), strict=True):
        *_, ours, theirs, error = line.rstrip("%").split()
        assert float(theirs) == peer.seconds
        assert int(error) == pytest.approx(100 * (float(ours) / peer.seconds - 1), abs=1)
