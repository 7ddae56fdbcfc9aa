"""The host's time for a step on a GPU: all of its Python, with the GPU's work mocked out.

A run takes the tuned path on tiny tensors, with graphs whose replays do nothing. It does so in a
process of its own, which executes this file, so that any checkout of the project can be timed.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from speedy_cifar import BadInput, settings, train
from speedy_cifar.speed import check, launch, tuned

_TINY: Any = {"width": 8, "widen_second": 1, "widen_third": 1, "batch_size": 4, "mirror": True}
_SIDE = 12  # pixels; the early images are smaller still


class _Graph:
    def replay(self) -> None:
        pass


def _kernel(*arguments: Any) -> None:
    """Its outputs need only be finite. It is called during captures, and never on the clock."""
    for tensor in tree_leaves(arguments):
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            tensor.data.zero_()


@contextlib.contextmanager
def _without_a_gpu() -> Iterator[None]:
    cuda = "graph stream Stream graph_pool_handle current_device".split()
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=_Graph, **dict.fromkeys(cuda, mock.MagicMock())),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", create=True),
        mock.patch.object(launch, "jitted", lambda _: defaultdict(lambda: _kernel)),
        mock.patch.object(check, "is_close", lambda *_: True),
        mock.patch.object(tuned, "DEVICES", ("cpu",)),
        mock.patch.object(time, "perf_counter", time.thread_time),  # so that other work counts less
    ):
        yield


def step_seconds(recipe: str) -> float:
    """The mean over a run that has as many steps as one on CIFAR-10, less its first epoch."""
    per_epoch = 50_000 // settings(recipe)["batch_size"]
    count = per_epoch * _TINY["batch_size"]
    images = torch.randint(256, (count + 2, 3, _SIDE, _SIDE), dtype=torch.uint8)
    labels = torch.arange(count + 2) % 2
    data = images[:count], labels[:count], images[count:], labels[count:]
    how: Any = {"device": "cpu", "precision": "fp16", "eval_every": 0, "verbose": False}
    with _without_a_gpu():
        record = train(data, recipe, **_TINY, **how)[1]
    if not record["graphed"]:
        raise BadInput(f"{recipe} ran without graphs; {' '.join(record['notes'])}")
    first, *_, last = record["history"]
    return (last["train_seconds"] - first["train_seconds"]) / (record["steps"] - per_epoch)


def time_checkouts(checkouts: Sequence[Path], recipes: Sequence[str], rounds: int) -> Any:
    """By checkout and recipe, each round's seconds a step. The checkouts take turns."""
    for checkout in checkouts:
        if not (checkout / "speedy_cifar/speed").is_dir():
            raise BadInput(f"{checkout} is no checkout of speedy-cifar; make one with git worktree")
    times = defaultdict(list)
    for _ in range(rounds):
        for checkout in checkouts:
            # With GLIBC_TUNABLES set, a run leaves the allocator alone, as it does on a GPU.
            variables = {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            variables["GLIBC_TUNABLES"] = "glibc.malloc.check=0"
            command = [sys.executable, "-P", __file__, *recipes]
            done = subprocess.run(command, env=os.environ | variables, capture_output=True)
            if done.returncode:
                cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise BadInput(f"{checkout} cannot be timed: {cause}")
            for recipe, seconds in json.loads(done.stdout.splitlines()[-1]).items():
                times[checkout, recipe].append(seconds)
    return times


if __name__ == "__main__":
    print(json.dumps({recipe: step_seconds(recipe) for recipe in sys.argv[1:]}))
