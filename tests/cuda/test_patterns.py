"""Which stretches of a net get the kernels. test_accelerate.py has their values."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from speedy_kernels import accelerate, patterns
from tests.cuda.nets import Tiny, on_gpu

pytestmark = pytest.mark.cuda("clock")


@pytest.fixture
def swaps(monkeypatch):
    """For a net: the names of the operations in each stretch that is swapped, and the report."""

    def swaps(net, x=None):
        monkeypatch.setattr(patterns, "find", lambda *a: found.extend(real(*a)) or found)
        forward = accelerate(on_gpu(net), graphs=False)
        x = torch.randn(4, 8, 6, 6) if x is None else x
        with torch.autocast("cuda"):
            forward(x.cuda().to(memory_format=torch.channels_last))
        return [" ".join(node.target.__name__ for node in s.nodes) for s in found], forward.report

    real, found = patterns.find, []
    swaps.found = found
    return swaps


def layers(pool=None, norm=None, activation=None):
    usual = nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.GELU()
    given = pool, norm, activation
    return nn.Sequential(nn.Conv2d(8, 8, 3), *(a or b for a, b in zip(given, usual, strict=True)))


WHOLE, NO_POOL = ["max_pool2d batch_norm gelu"], ["batch_norm gelu"]
LAYERS = {
    "GELU": ({}, WHOLE),
    "SiLU": ({"activation": nn.SiLU(inplace=True)}, ["max_pool2d batch_norm silu"]),
    "a pair of sizes": ({"pool": nn.MaxPool2d((2, 2), 2)}, WHOLE),
    "overlapping windows": ({"pool": nn.MaxPool2d(2, 1)}, NO_POOL),
    "padded windows": ({"pool": nn.MaxPool2d(2, padding=1)}, NO_POOL),
    "rounding up": ({"pool": nn.MaxPool2d(2, ceil_mode=True)}, NO_POOL),
    "an average": ({"pool": nn.AvgPool2d(2)}, NO_POOL),
    "GELU by tanh": ({"activation": nn.GELU("tanh")}, []),
    "ReLU": ({"activation": nn.ReLU()}, []),
    "no weights": ({"norm": nn.BatchNorm2d(8, affine=False)}, []),
    "no running statistics": ({"norm": nn.BatchNorm2d(8, track_running_stats=False)}, []),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_matched_only_if_the_kernels_compute_it(swaps, kind):
    changes, expected = LAYERS[kind]
    found, report = swaps(layers(**changes))
    assert found == expected and report.used("groups") == bool(expected)
    assert report.notes == ["The kernels match 0 of the 1 BatchNorm layers."] * (not expected)


@pytest.mark.parametrize("learns", [True, False])
def test_running_statistics_get_the_kernel_only_without_gradients(swaps, learns):
    with torch.set_grad_enabled(learns):
        assert swaps(layers().eval())[0] == ([] if learns else WHOLE)


def test_a_width_that_is_no_multiple_of_eight_is_left_out(swaps):
    found, report = swaps(Tiny(width=6), torch.randn(4, 3, 6, 6))
    assert found == ["conv2d gelu"] and "match 0 of the 2" in report.notes[0]


def test_a_shortcut_is_added_in_the_kernels_both_ways(swaps):
    found, _ = swaps(Tiny(), torch.randn(4, 3, 6, 6))
    assert found == ["max_pool2d batch_norm silu", "batch_norm silu add", "conv2d gelu"]
    assert [swap.is_forked for swap in swaps.found] == [True, False, False]


class Written(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv, self.left, self.right = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.function = forward

    def forward(self, x):
        return self.function(self, self.conv(x))


FORWARDS = {
    "two branches": (lambda net, x: net.left(x) + net.right(x * x), ["batch_norm add"]),
    "a broadcast sum": (lambda net, x: F.gelu(net.left(x)) + x[:1], NO_POOL),
    "a value that is used again": (lambda net, x: F.gelu(y := net.left(x)) * y, []),
    "a write in between": (lambda net, x: F.gelu([net.left(x), x.detach().zero_()][0]), []),
}


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_stretch_is_swapped_only_if_nothing_else_can_see_into_it(swaps, kind):
    forward, expected = FORWARDS[kind]
    assert swaps(Written(forward))[0] == expected


@pytest.mark.parametrize(
    "learns, swapped", [(True, "conv2d conv2d"), (False, "conv2d conv2d gelu")]
)
def test_a_projection_is_folded_into_the_stem(swaps, learns, swapped):
    net = nn.Sequential(nn.Conv2d(3, 12, 2, bias=False), nn.Conv2d(12, 16, 1), nn.GELU())
    found, report = swaps(net.requires_grad_(learns), torch.randn(4, 3, 6, 6))
    assert found == [swapped] and report.stages.keys() == {"fold" if learns else "stem"}


def test_a_stock_resnet_gets_its_sums_fused(swaps):
    found, _ = swaps(torchvision.models.resnet18(), torch.randn(4, 3, 64, 64))
    assert found == ["batch_norm iadd"] * 5


def test_airbenchs_net_gets_every_kernel(swaps):
    net = pytest.importorskip("airbench").make_net94()
    net[0].bias.requires_grad = False  # as after its third epoch
    found, report = swaps(net, torch.randn(4, 3, 32, 32).half())
    assert found == [*[*WHOLE, *NO_POOL] * 3, "conv2d gelu"] and not report.notes
