"""Tiny nets, and a comparison of their training with `accelerate` and without."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from speedy_kernels import accelerate


class Tiny(nn.Module):
    """A stem, a pooled block, and a residual block. `between` is for a subclass to change."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 2).requires_grad_(False)
        self.conv1, self.norm1 = nn.Conv2d(8, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.head = nn.Linear(width, 3)

    def between(self, x):
        return x

    def forward(self, images):
        x = F.gelu(self.stem(images))
        x = self.between(F.silu(self.norm1(F.max_pool2d(self.conv1(x), 2))))
        x = x + F.silu(self.norm2(self.conv2(x)))
        return self.head(x.mean((2, 3)))


def on_gpu(net):
    return net.cuda().to(memory_format=torch.channels_last)


def images(count=3):
    return torch.randn(count, 3, 6, 6).cuda()


def one_pass(forward, net, step):
    forward(images()).square().mean().backward()


def training(net, wrap, use, steps, dtype):
    """What comes of a few steps of SGD, in which `use` makes the gradients."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    forward, seen = wrap(net), []
    for step in range(steps):
        net.zero_grad()
        with torch.autocast("cuda", dtype, enabled=bool(dtype), cache_enabled=False):
            seen.append(use(forward, net, step))
        seen.append([None if w.grad is None else w.grad.clone() for w in net.parameters()])
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    return forward, [
        seen,
        net.state_dict(),
        random.random(),
        np.random.rand(),
        torch.rand(1).cuda(),
    ]


def compare(net, use=one_pass, steps=3, dtype=None, **switches):
    """Both must give the same gradients, weights, statistics and draws. Returns the report."""
    net = on_gpu(net)
    _, plain = training(copy.deepcopy(net), lambda net: net, use, steps, dtype)
    forward, ours = training(net, lambda net: accelerate(net, **switches), use, steps, dtype)
    allowed = 1e-2 if dtype else 1e-5  # as a share of a tensor's largest value
    for a, b in zip(tree_leaves(ours), tree_leaves(plain), strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, atol=allowed * b.abs().max().item(), rtol=0)
        else:
            assert a == b
    return forward.report
