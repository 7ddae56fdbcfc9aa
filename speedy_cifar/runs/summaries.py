"""What ends a series of runs: its accuracy and seconds with their spreads, and what it ran on."""

import contextlib
import functools
import math
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import mpmath

from speedy_cifar.runs.records import timed_on

Record = dict[str, Any]


def _mass_within(t: Any, freedom: int) -> Any:
    """Of Student's distribution, between -t and t."""
    return mpmath.betainc(0.5, freedom / 2, 0, t**2 / (freedom + t**2), regularized=True)


@functools.cache
def _student_quantile(freedom: int) -> float:
    """The t that has 95% of the mass within it."""

    def excess(t: Any) -> Any:
        return _mass_within(t, freedom) - 0.95

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-12))


def summary(accuracies: Sequence[float], aim: float | None = None) -> str:
    """Their mean and its interval, and how many reach `aim`."""
    n, mean, std = len(accuracies), statistics.mean(accuracies), statistics.stdev(accuracies)
    reach = _student_quantile(n - 1) * std / math.sqrt(n)
    interval = f"95% interval {max(0, mean - reach):.2%} to {min(1, mean + reach):.2%}"
    spread = f"deviation {100 * std:.2f} points, {interval}" if std else "all alike, so no interval"
    passed = f"; {sum(a >= aim for a in accuracies)} of {n} passed {aim:.0%}" if aim else ""
    return f"{n} runs: mean {mean:.2%}, {spread}{passed}"


def p_value(accuracies: Sequence[float], aim: float) -> float:
    """One-sided: how often runs whose true mean is only `aim` would give as high a mean."""
    n = len(accuracies)
    t = (statistics.mean(accuracies) - aim) / statistics.stdev(accuracies) * math.sqrt(n)
    tail = mpmath.betainc((n - 1) / 2, 0.5, 0, (n - 1) / (n - 1 + t**2), regularized=True) / 2
    return float(tail if t > 0 else 1 - tail)


def _with_spread(seconds: list[float]) -> str:
    spread = f" (std {statistics.stdev(seconds):.3f})" if len(seconds) > 1 else ""
    return f"{statistics.mean(seconds):.3f} s{spread}"


def times(runs: list[Record], how: str) -> Iterator[str]:
    """Of the runs that were timed as this command's are, apart by the fast paths that they had."""
    if others := [timed_on(run) for run in runs if timed_on(run) != how]:
        ways = " and ".join(dict.fromkeys(others))
        yield f"No seconds are shown for {len(others)} stored runs: they ran on {ways}, not {how}."
    groups: dict[str, list[Record]] = {}
    for run in (run for run in runs if timed_on(run) == how):
        kernels = [name for name, its in run.get("kernels", {}).items() if its == {"used": True}]
        paths = [name for name in ("compiled", "graphed") if run.get(name)]
        paths += [f"{' and '.join(kernels)} kernels"] * bool(kernels)
        groups.setdefault(", ".join([how, *paths]), []).append(run)
    for way, alike in groups.items():
        training = _with_spread([run["train_seconds"] for run in alike])
        whole = _with_spread([run["train_seconds"] + run.get("eval_seconds", 0) for run in alike])
        yield f"Mean {whole} with TTA, and {training} of training, on {way}"


def driver() -> str:
    """NVIDIA's version, which PyTorch does not tell."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=20).split()[0]
    return "unknown"
