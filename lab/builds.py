"""Time the building of a run's Triton kernels, for the simulated GPU."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import settings
from speedy_cifar.lab import common, simulated
from speedy_cifar.presets import RECIPES
from speedy_cifar.scripts import script_for


def builds(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--architecture", type=int, default=80, help="80 is an A100, 90 an H100")
    args = parser.parse_args(argv)
    rows = [["recipe", "builds", "first s", "cached s"]]
    for recipe in args.recipes:
        h, laps = settings(recipe, epochs=3, batch_size=8), []  # no size needs a build of its own
        few = simulated.CIFAR10._replace(train_examples=32, test_examples=8)
        with tempfile.TemporaryDirectory() as cache:
            for lap in ("first", "cached"):
                started = time.perf_counter()
                how = dict(SIM_BUILD=lap, SIM_SM=str(args.architecture), TRITON_CACHE_DIR=cache)
                simulated.estimate(script_for(recipe)[1], h, few, False, **how)
                laps.append(f"{time.perf_counter() - started:.1f}")
            rows.append([recipe, str(len(list(Path(cache).glob("*/*.cubin")))), *laps])
    print("Seconds of a whole tiny run, so the gap between the two is the building")
    print(common.as_text(rows))


if __name__ == "__main__":
    common.run_command(builds)
