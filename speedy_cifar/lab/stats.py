"""Conclusions from noisy accuracies, all on a scale of 0 to 1."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, stats

FINEST = 0.0005  # a gap under 0.05 points is not worth planning runs for


def mean_interval(scores: Sequence[float], most: float = 1) -> tuple[float, Any, Any]:
    """The mean and its 95% interval, which stays within 0 and `most`."""
    if len(set(scores)) == 1:  # a small test set can tie every run, which hides their noise
        return scores[0], None, None
    mean, reach = float(np.mean(scores)), stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    return mean, max(0.0, mean - float(reach)), min(most, mean + float(reach))


def runs_needed(gap: float, variance: float, arms: int = 1) -> int:
    """Seeds that find `gap` four times in five. `variance` is that of one seed's gap."""
    z, power = stats.norm.ppf([1 - 0.025 / arms, 0.8])
    return math.ceil((z + power) ** 2 * variance / gap**2 + z**2 / 2)  # the last is for Student's t


def paired_interval(a: Any, b: Any, arms: int = 1, limit: float = 1) -> tuple[Any, Any]:
    """The interval of mean(b - a), along the last axis. Those of `arms` hold together at 95%."""
    gaps = np.subtract(b, a)
    t = stats.t.ppf(1 - 0.025 / arms, gaps.shape[-1] - 1)  # Bonferroni's share of the 5%
    mean, reach = gaps.mean(-1), t * stats.sem(gaps, axis=-1)
    return np.maximum(mean - reach, -limit), np.minimum(mean + reach, limit)


def paired(
    a: Sequence[float], b: Sequence[float], arms: int = 1, limit: float = 1
) -> dict[str, Any]:
    """Is b better than a, seed for seed? A seed's luck is on both sides, and so it cancels.

    No gap can be over `limit`.
    """
    gaps = np.subtract(b, a)
    difference = float(gaps.mean())
    if np.ptp(gaps) < 1e-12:  # equal gaps hide the noise, as a small test set may well give them
        how = "the same score" if not gaps.any() else "the same gap"
        verdict = f"can't tell, every seed gives {how}; use more runs, or score on more images"
        return {"difference": difference, "low": -1.0, "high": 1.0, "verdict": verdict}
    low, high = map(float, paired_interval(a, b, arms, limit))
    verdict = "better" if low > 0 else "worse"
    if low <= 0 <= high:
        needed = runs_needed(max(abs(difference), FINEST), gaps.var(ddof=1), arms)
        verdict = f"can't tell, about {max(2, needed - len(gaps))} more runs of each would"
    return {"difference": difference, "low": low, "high": high, "verdict": verdict}


def log_error(epochs: Any, floor: Any, scale: Any, power: Any) -> Any:
    """Error falls as a power of the epochs, to a floor. In logs, since its noise falls with it."""
    return np.log(floor + scale * epochs**-power)


def exchange_rate(
    epochs: Any, scores: Sequence[float], target: float, pass_rate: float, seed: int = 0
) -> dict[str, Any]:
    """Fit accuracy against epochs, and find where `pass_rate` of the runs reach `target`."""
    x, y = np.array(epochs), np.log(np.clip(1 - np.array(scores), 1e-4, 1))
    bounds = ([0, 1e-9, 0.01], [1, np.inf, 5])

    def fit(y: Any, start: Any) -> tuple[Any, float]:
        best = optimize.least_squares(lambda p: log_error(x, *p) - y, start, bounds=bounds)
        return best.x, math.sqrt(2 * best.cost / (len(x) - 3))

    def needed(params: Any, deviation: float) -> float:
        floor, scale, power = params
        allowed = (1 - target) * math.exp(-stats.norm.ppf(pass_rate) * deviation) - floor
        return math.exp(min(50, math.log(scale / allowed) / power)) if allowed > 0 else math.inf

    params, deviation = fit(y, [math.exp(y.min()) / 2, math.exp(y.mean()) / 2, 0.7])
    # Refit simulated repeats of the whole experiment. The deviation is an estimate too, so each
    # repeat draws its own: without that, intervals from a few runs come out too narrow.
    rng, free = np.random.default_rng(seed), len(x) - 3
    spreads = max(deviation, 1e-6) * np.sqrt(free / rng.chisquare(free, 200))
    repeats = [(fit(rng.normal(log_error(x, *params), s), params)[0], s) for s in spreads]
    grid = np.geomspace(x.min(), x.max(), 50)
    curves = [1 - np.exp(log_error(grid, *p)) for p, _ in repeats]
    low, high = np.quantile(curves, [0.025, 0.975], axis=0).clip(0, 1)
    draws = [needed(*repeat) for repeat in repeats]
    ends = np.quantile(draws, [0.025, 0.975], method="nearest")

    def shortfall(log_epochs: float) -> float:
        """Of the pass rate, averaged over the repeats so that it allows for the fit's own error."""
        margins = [
            (math.log(1 - target) - log_error(math.exp(log_epochs), *p)) / s for p, s in repeats
        ]
        return pass_rate - float(stats.norm.cdf(margins).mean())

    best = math.inf
    if shortfall(14) < 0 < shortfall(-14):
        best = math.exp(optimize.brentq(shortfall, -14, 14))
    answer = [float(e) if e < 1e6 else None for e in (best, *ends)]
    return {
        "grid": grid.tolist(),
        "curve": (1 - np.exp(log_error(grid, *params))).clip(0, 1).tolist(),
        "low": low.tolist(),
        "high": high.tolist(),
        "needed": answer[0],  # None: out of reach
        "needed_interval": answer[1:],
        "draws": draws,  # of the epochs needed, one for each repeat
        "extrapolated": answer[0] is None or not bool(x.min() <= answer[0] <= x.max()),
    }


def priced(fit: dict[str, Any], epochs: Sequence[float], costs: Sequence[float]) -> tuple[Any, Any]:
    """An `exchange_rate` in cost, and its draws. The cost is interpolated between the lengths."""
    rising = np.maximum.accumulate(costs)  # noise in a clock must not make a longer run cheaper

    def price(length: float | None) -> float | None:
        if length is None or epochs[0] <= length <= epochs[-1]:
            return length and float(np.interp(length, epochs, rising))
        nearest = 0 if length < epochs[0] else -1
        return float(rising[nearest] * length / epochs[nearest])

    ends = [*map(price, fit["needed_interval"])]
    found = {"cost": price(fit["needed"]), "cost_interval": ends, "costs": list(costs)}
    return found | {"cost_grid": [*map(price, fit["grid"])]}, [*map(price, fit["draws"])]


def ratio_interval(draws: Sequence[float], others: Sequence[float]) -> list[float | None]:
    """Of one cost over another, from independent draws. An end is None where there is no limit."""
    with np.errstate(invalid="ignore"):  # neither reaches the target, so any ratio may hold
        ratios = np.divide.outer(draws, others).flatten()
    low = np.quantile(np.where(np.isnan(ratios), 0, ratios), 0.025, method="lower")
    high = np.quantile(np.where(np.isnan(ratios), np.inf, ratios), 0.975, method="higher")
    return [float(end) if 1e-4 < end < 1e4 else None for end in (low, high)]
