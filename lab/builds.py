"""Build a run's Triton kernels for a card that is not there, and time that."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common, cost
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import settings
from speedy_cifar.presets import RECIPES
from speedy_cifar.scripts import script_for
from speedy_cifar.speed.launch import jitted


def launches_of(recipe: str, **changes: Any) -> list[tuple[Any, ...]]:
    """Each kernel and its arguments, in a step of each phase."""
    script, h = script_for(recipe)[1], settings(recipe, **changes, graphs=False)
    with cost.meta_run(script, h, cost.Meter(), on_launch=(seen := mock.Mock())) as run:
        for steps in run.phases.values():
            run.take(steps[0])
    return [call.args for call in seen.call_args_list]


@contextlib.contextmanager
def _card(architecture: int | str) -> Iterator[None]:
    """Enough of a driver for Triton to choose and build kernels just as it would to launch them."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    maker = "hip" if isinstance(architecture, str) else "cuda"  # AMD's have names, as gfx90a
    lanes = 64 if str(architecture).startswith("gfx9") else 32
    pretend = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps each device's builds apart
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(maker, architecture, lanes),
    )
    with mock.patch.object(driver, "_active", pretend):
        yield


def build(launches: list[tuple[Any, ...]], architecture: int | str) -> dict[str, Any]:
    """The distinct builds that they need, by hash."""
    with _card(architecture):
        built = [jitted(k).warmup(*arguments, grid=(1,)) for k, *arguments in launches]
    return {kernel.hash: kernel for kernel in built}


def builds(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--architecture", type=int, default=80, help="80 is an A100, 90 an H100")
    args = parser.parse_args(argv)
    rows = [["recipe", "builds", "first s", "cached s"]]
    for recipe in args.recipes:
        launches, laps = launches_of(recipe), []
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                jitted.cache_clear()  # so that only the disk remembers
                started = time.perf_counter()
                with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
                    count = len(build(launches, args.architecture))
                laps.append(f"{time.perf_counter() - started:.2f}")
        rows.append([recipe, str(count), *laps])
    print(common.as_text(rows))


if __name__ == "__main__":
    common.run_command(builds)
