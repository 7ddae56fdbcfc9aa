"""A generated set, which any laptop learns in seconds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.sets import Data, Request, check_room

DEMO = "generated demo patterns (not CIFAR-10)"
DEMO_HYP = {"width": 16, "batch_size": 128, "epochs": 4.0}  # small enough for any laptop


def demo_data(request: Request) -> Data:
    """Five patterns, coarse or fine, under noise. Their colours are random, and so tell nothing."""
    n, rng = 6000, np.random.default_rng(0)
    check_room(DEMO, n, (3, *(request.size or (32, 32))))
    labels, grid = np.arange(n) % 10, np.arange(32, dtype=np.float32)
    pace = np.where(labels < 5, 0.5, 1.1)[:, None, None] * rng.uniform(0.85, 1.15, (n, 1, 1))
    y, x = (pace * (axis - rng.uniform(8, 24, (n, 1, 1))) for axis in (grid[:, None], grid))
    waves = np.empty((n, 32, 32, 1), np.float32)
    patterns: dict[str, Callable[[Any, Any], Any]] = {  # each is its own mirror image
        "rows": lambda y, x: np.sin(y),
        "columns": lambda y, x: np.sin(x),
        "checks": lambda y, x: np.sin(y) * np.sin(x),
        "diamonds": lambda y, x: np.sin(y + x) * np.sin(y - x),
        "rings": lambda y, x: np.sin(np.hypot(y, x)),
    }
    for k, pattern in enumerate(patterns.values()):
        waves[k::5, ..., 0] = pattern(y[k::5], x[k::5])
    ground, ink = rng.integers(70, 186, (n, 1, 1, 3), np.int16), rng.normal(0, 35, (n, 1, 1, 3))
    noise = 30 * rng.standard_normal((n, 32, 32, 3), np.float32)
    images = (ground + ink.astype(np.float32) * np.sign(waves) + noise).clip(0, 255).round()
    classes = [f"{grain} {name}" for grain in ("coarse", "fine") for name in patterns]
    arrays = images[:5000], labels[:5000], images[5000:], labels[5000:]
    return make_data(*arrays, classes=classes, name=DEMO, request=request)
