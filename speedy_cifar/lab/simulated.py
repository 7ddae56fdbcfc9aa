"""A run's seconds and memory on the simulated A100.

The run takes place in a process of its own, which executes this file.
"""

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from speedy_cifar.hyperparameters import package_settings
from speedy_cifar.lab.simulator import build
from speedy_cifar.messages import BadInput
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import peak_memory
from speedy_cifar.runs.flops import count_flops
from speedy_cifar.runs.loop import Loop
from speedy_cifar.scripts import Script, script_of


class Sizes(NamedTuple):
    """All that an estimate needs to know of the data."""

    train_examples: int
    test_examples: int
    image: tuple[int, ...]  # channels, height, width
    classes: int


CIFAR10 = Sizes(50_000, 10_000, (3, 32, 32), 10)


def estimate(
    script: Script, h: Hyp, sizes: Sizes = CIFAR10, alone: bool = False, **variables: str
) -> dict[str, Any]:
    """In fp16, without --compile. `alone` is without `speedy_kernels`, as a lone copy runs."""
    if obstacle := build.obstacle():
        raise BadInput(f"there is no estimate here, as {obstacle}")
    script.require_trainable()
    job = pickle.dumps((script.names["__file__"], h, tuple(sizes), alone))
    return _in_a_process(job, script.source_hash, **variables)


@functools.cache
def _in_a_process(job: bytes, source_hash: str, **variables: str) -> dict[str, Any]:
    environment = build.environment("clock") | variables
    environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).resolve().parents[2])
    with tempfile.TemporaryDirectory() as folder:  # the script may print anything
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", __file__, str(answer)]
        done = subprocess.run(command, input=job, env=environment, capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise BadInput(f"the simulated run failed ({cause}); try it with speedy-cifar simulate")
        return json.loads(answer.read_bytes())


def _blank_data(script: Script, sizes: Sizes) -> Any:
    counts = sizes.train_examples, sizes.test_examples
    images = [torch.empty(count, *sizes.image, device="cuda") for count in counts]
    labels = [torch.zeros(count, dtype=torch.int64).cuda() for count in counts]
    return script.Data(images[0], labels[0], images[1], labels[1], sizes.classes)


def _simulate(file: str, h: Hyp, sizes: tuple[Any, ...], alone: bool) -> dict[str, Any]:
    from lab.simulator.clock import timeline  # by the name under which it started this process
    from lab.simulator.timeline import dearest

    def marking_its_end(function: Callable) -> Callable:
        def marked(*arguments: Any) -> Any:
            result = function(*arguments)
            marks.append((len(timeline.log), timeline.launches))
            return result

        return marked

    script, marks = script_of(file), list[tuple[int, int]]()
    changes = {name: marking_its_end(script.names[name]) for name in ("warm_up", "speedrun")}
    with script.set_to(h | {"precision": "fp16", "eval_every": 0}) as hyp:
        with script.defining(**changes, **{"accelerate": None} if alone else {}):
            loop = Loop(script, {}, package_settings(h, script), compile=False)
            result, _ = loop.speedrun(_blank_data(script, Sizes(*sizes)), seed=0)
        memory = peak_memory(torch.device("cuda", 0))
        steps = loop.run.step if loop.run else 0
        flops = count_flops(script, result.net, hyp, loop.components.passes, steps)
    (first, launched), (last, launches) = marks[0], marks[-1]
    return loop.speed.facts(torch.device("cuda")) | {
        "seconds": result.seconds,
        "train_seconds": result.seconds - result.eval_seconds,
        "peak_memory_bytes": memory,
        "steps": steps,
        "flops": flops,
        "launches": launches - launched,
        "dearest": dearest(timeline.log[first:last], count=100),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_simulate(*pickle.load(sys.stdin.buffer))))
