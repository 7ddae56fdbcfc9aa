"""Stand-ins by which a CPU takes the tuned path. tests/test_cuda.py has the real things."""

import contextlib
from collections import Counter
from unittest import mock

import torch

from speedy_cifar.speed import block, muon, stem, tuned
from speedy_cifar.speed import graphs as real_graphs
from tests.helpers import Watch, tensors


class Graph(Watch):
    """Like a CUDA graph, it replays the same operations on the same memory and host numbers."""

    @classmethod
    def ignore_compile_internals(cls):  # or Dynamo would run no compiled code under it
        return True

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, out in self.calls:
                if not hasattr(func, "namespace"):  # a kernel of ours
                    func(*args)
                elif not func.is_view and func.namespace == "aten":
                    fresh = func(*args, **kwargs)
                    for old, new in zip(tensors(out), tensors(fresh), strict=True):
                        old.data.copy_(new)


def graphs(monkeypatch):
    """Returns the stand-in for `torch.cuda.graph`."""
    capture = mock.Mock(side_effect=lambda graph, pool, stream: graph)
    cuda = {"graph": capture, "CUDAGraph": Graph, "graph_pool_handle": object}
    cuda |= {"current_device": lambda: 0, "stream": contextlib.nullcontext}
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", mock.Mock(), raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the warm-up sets it
    monkeypatch.setattr(real_graphs, "_side_stream", mock.Mock())
    monkeypatch.setattr(tuned, "DEVICES", ("cpu",))
    return capture


def _as_map(rows):
    return None if rows is None else rows.permute(0, 3, 1, 2)


def kernels(monkeypatch):
    """Plain PyTorch in the place of each launch. tests/interpreted.py has the kernels' values."""
    calls = Counter()

    def in_training(x, shortcut, weight, bias, norm, pool, activation):
        calls["groups"] += 1
        y = block.plain_block(norm, _as_map(x), _as_map(shortcut), pool, activation)
        return y.permute(0, 2, 3, 1)

    def launch_stem(kernel, grid, x, filters, bias, y, *_):
        calls["stem"] += 1
        with torch.no_grad():
            _as_map(y).copy_(stem.plain_stem(_as_map(x), _as_map(filters), bias))

    def launch_muon(self, kernel, lists, settings, stack):
        calls["muon"] += 1
        lr, momentum, decay = settings
        for k, tensor in enumerate(lists[0]):
            slot = stack[k, : len(tensor), : tensor[0].numel()]
            slot = _as_map(slot.unflatten(1, tensor.movedim(1, -1).shape[1:]))
            if kernel is muon._apply_update:
                tensor.sub_(lr * slot).mul_(1 - lr * decay)
            else:
                velocity = lists[1][k].mul_(momentum).add_(tensor)
                slot.copy_(tensor + momentum * velocity)

    monkeypatch.setattr(block._Block, "apply", in_training)
    monkeypatch.setattr(stem, "launch_kernel", launch_stem)
    monkeypatch.setattr(muon._Stack, "launch", launch_muon)
    return calls
