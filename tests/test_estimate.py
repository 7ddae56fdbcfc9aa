import pytest
import torch
import torch.nn.functional as F

import main
from lab import cost, estimate
from lab.peers import PUBLISHED

KERNEL = cost.KERNELS_PER_OPERATION * cost.KERNEL_SECONDS


def convolve(side, inputs, outputs):
    x = torch.empty(1024, inputs, side, side, device="meta", dtype=torch.float16)
    weight = x.new_empty(outputs, inputs, 3, 3)
    return F.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=1)


@pytest.mark.parametrize(
    "shape, low, high",
    [((31, 24, 64), 0.22, 0.35), ((15, 64, 64), 0.22, 0.35), ((3, 768, 768), 0.78, 0.89)],
)
def test_a_convolution_is_about_as_efficient_as_others_saw_cudnn_be(shape, low, high):
    with cost.Meter() as meter:
        convolve(*shape)
    assert low < meter.flops / cost.A100_FLOPS / (meter.busy - KERNEL) < high


def test_each_gradient_costs_what_the_convolution_did():
    with cost.Meter() as meter:
        y = convolve(15, 64, 256)
        forward = meter.busy - KERNEL
        grad = torch.empty_like(y)
        meter.reset()
        y.grad_fn(grad)
    assert meter.operations == 1 and meter.busy - KERNEL == pytest.approx(2 * forward)


@pytest.mark.parametrize("values, waits_for_python", [(10, True), (10**8, False)])
def test_the_host_counts_only_where_the_gpu_waits_for_it(values, waits_for_python):
    with cost.Meter() as meter:
        torch.empty(values, device="meta").relu()
    gpu = 8 * values / cost.STREAMING_BYTES + KERNEL
    host = cost.KERNELS_PER_OPERATION * cost.LAUNCH_SECONDS
    assert meter.estimate(graphed=True) == pytest.approx(gpu)
    assert meter.estimate(graphed=False) == pytest.approx(host if waits_for_python else gpu)


def test_the_estimate_follows_the_steps_the_graphs_and_the_data():
    h, small = main.settings(epochs=1, batch_size=64), cost.Sizes(64, 10, (1, 16, 24), 3)
    one_step = cost.estimate(h, small)
    assert cost.estimate(h | {"epochs": 3}, small) == pytest.approx(3 * one_step, rel=0.1)
    assert cost.estimate(h | {"graphs": False}, small) > 2 * one_step > 0
    assert cost.estimate(h, small._replace(image=(1, 64, 96))) > 2 * one_step
    assert cost.estimate(h | {"trim": False}, small) == one_step  # a GPU does not trim


def test_the_command_is_within_a_fifth_of_the_uncompiled_peers(capsys):
    estimate.estimate(["--set", "recipe=fast", "epochs=6", "subset=0.5"])
    lines = capsys.readouterr().out.splitlines()
    assert "not measurements" in lines[0] and lines[2].split()[:2] == ["fast", "96"]
    rows = {line.split()[0]: line.split() for line in lines[-len(PUBLISHED) :]}
    for name in ("hlb-CIFAR10", "airbench95"):
        assert abs(int(rows[name][-1].rstrip("%"))) <= 20
    steps = [int(rows[name][-6]) for name in ("hlb-CIFAR10", "airbench95", "Fulcrum")]
    assert steps == [605, 720, 284]
