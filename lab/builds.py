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

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common, cost


def _launches(h: main.Hyp, dtype: torch.dtype, sizes: cost.Sizes) -> list[tuple[Any, ...]]:
    """The arguments of `launch_kernel` in a step of each phase and in evaluation."""
    run = cost.meta_run(cost.on_a_gpu(h), dtype, sizes=sizes)
    run.fuse()
    with mock.patch.object(main, "launch_kernel") as launch:
        for step in cost.first_steps(run).values():
            run.step = step
            next(run.epoch())
        run.data = run.data._replace(test_images=run.data.test_images[: h["batch_size"]])
        run.test(tta=1)
    return [call.args for call in launch.call_args_list]


@contextlib.contextmanager
def _card(architecture: int) -> Iterator[None]:
    """Enough of a driver for Triton to choose and build kernels just as it would to launch them."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    pretend = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps each device's builds apart
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with mock.patch.object(driver, "_active", pretend):
        yield


def _build(launches: list[tuple[Any, ...]], architecture: int) -> dict[str, Any]:
    """The distinct builds that they need, by hash."""
    with _card(architecture):
        built = [main._jitted(k).warmup(*arguments, grid=grid) for k, grid, *arguments in launches]
    return {kernel.hash: kernel for kernel in built}


def builds(argv: Sequence[str] | None = None) -> None:
    parser = main.Parser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=main.RECIPES, default=list(main.RECIPES))
    parser.add_argument("--architecture", type=int, default=80, help="80 is an A100, 90 an H100")
    args = parser.parse_args(argv)
    rows = [["recipe", "builds", "first s", "cached s"]]
    for recipe in args.recipes:
        launches, laps = _launches(main.settings(recipe), torch.float16, cost.CIFAR10), []
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                main._jitted.cache_clear()  # so that only the disk remembers
                started = time.perf_counter()
                with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
                    count = len(_build(launches, args.architecture))
                laps.append(f"{time.perf_counter() - started:.2f}")
        rows.append([recipe, str(count), *laps])
    print(common.as_text(rows))


if __name__ == "__main__":
    common.run_command(builds)
