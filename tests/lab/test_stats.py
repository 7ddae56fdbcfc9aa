import re

import numpy as np
import pytest
import scipy.stats

from speedy_cifar.lab import stats

NOISE = 0.0013


@pytest.mark.parametrize("runs", [3, 5, 10, 25])
def test_the_paired_interval_covers_the_true_gap(runs):
    rng = np.random.default_rng(runs)
    a, b = rng.normal(0.94, NOISE, (200_000, runs)) + rng.normal(0, NOISE, (2, 200_000, runs))
    low, high = stats.paired_interval(a, b + 0.002)
    assert ((low < 0.002) & (high > 0.002)).mean() == pytest.approx(0.95, abs=0.002)


@pytest.mark.parametrize("runs", [2, 3, 10])
@pytest.mark.parametrize("shared", [0, 20])  # the luck that a seed gives all arms, in NOISEs
@pytest.mark.parametrize("arms", [1, 4])
def test_paired_false_alarms(runs, shared, arms):
    rng = np.random.default_rng([runs, shared, arms])
    luck = rng.normal(0.9, shared * NOISE, (100_000, runs))
    first, *others = luck + rng.normal(0, NOISE, (1 + arms, 100_000, runs))
    low, high = stats.paired_interval(first, np.array(others), arms)
    alarms = ((low > 0) | (high < 0)).any(0).mean()
    print(f"{runs} runs, {arms} arms, shared luck {shared}: {alarms:.2%} false alarms")
    assert 0.04 < alarms <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / 100_000)


@pytest.mark.parametrize("images", [20, 500])
def test_paired_false_alarms_where_scores_tie(images):
    scores = np.random.default_rng(0).binomial(images, 0.9, (1000, 2, 3)) / images
    alarms = np.mean([stats.paired(*pair)["verdict"] in ("better", "worse") for pair in scores])
    assert alarms <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 1000)


def test_pairing_sees_through_a_seeds_luck():
    a, b = [0.70, 0.80, 0.85], [0.703, 0.804, 0.8535]
    result = stats.paired(a, b)
    expected = scipy.stats.ttest_rel(b, a).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(expected)
    assert result["verdict"] == "better"
    assert stats.paired(b, a)["verdict"] == "worse"
    assert stats.mean_interval([0.3, 0.9]) == (pytest.approx(0.6), 0, 1)


def test_verdicts():
    a = 0.94 + NOISE * np.array([-1.2, -0.5, 0, 0.5, 1.2])
    assert stats.paired(a, a[::-1] + 0.005)["verdict"] == "better"
    assert stats.paired(a, a[::-1] - 0.005)["verdict"] == "worse"
    assert re.match(r"can't tell, about \d+ more", stats.paired(a, a[::-1])["verdict"])
    assert stats.paired([0.5, 0.5], [0.6, 0.6])["verdict"].startswith("can't tell")


@pytest.mark.parametrize("gap", [0.001, 0.002])
def test_the_runs_asked_for_do_find_the_gap(gap):
    runs = stats.runs_needed(gap, 2 * NOISE**2)
    a, b = np.random.default_rng(0).normal(0.94, NOISE, (2, 5000, runs))
    assert 0.77 < (stats.paired_interval(a, b + gap)[0] > 0).mean() < 0.87


@pytest.mark.slow
def test_the_exchange_rate_recovers_a_known_curve():
    rng, epochs = np.random.default_rng(0), np.repeat([2.0, 4, 8, 16, 32], 5)

    def scores(epochs):
        return 1 - (0.045 + 0.12 / epochs) * np.exp(rng.normal(0, 0.022, len(epochs)))

    fits = [stats.exchange_rate(epochs, scores(epochs), 0.94, 0.95) for _ in range(12)]
    truth = 0.12 / (0.06 * np.exp(-1.645 * 0.022) - 0.045)
    intervals = [fit["needed_interval"] for fit in fits]
    assert sum(low < truth < high < 1.3 * truth for low, high in intervals) >= 10
    advice = np.repeat([fit["needed"] for fit in fits], 2000)
    assert 0.92 < (scores(advice) >= 0.94).mean() < 0.98
    assert stats.exchange_rate(epochs, scores(epochs), 0.99, 0.95)["needed"] is None


@pytest.mark.slow
def test_the_intervals_of_costs_and_of_their_ratio_cover_the_truth():
    """With -s, it prints the figures of docs/results.md."""
    rng, lengths, trials = np.random.default_rng(0), np.array([4.0, 8, 16]), 100
    epochs, allowed = np.repeat(lengths, 5), 0.06 * np.exp(-1.645 * 0.022) - 0.045

    def arm(scale, price, seed):
        scores = 1 - (0.045 + scale / epochs) * np.exp(rng.normal(0, 0.022, len(epochs)))
        fit = stats.exchange_rate(epochs, scores, 0.94, 0.95, seed)
        found, draws = stats.priced(fit, lengths, 0.1 + price * lengths)
        return found["cost_interval"], draws, 0.1 + price * scale / allowed

    def covers(interval, truth):
        return int((interval[0] or 0) < truth < (interval[1] or np.inf))

    costs, ratios, widths = 0, 0, []
    for _ in range(trials):
        (a, a_draws, a_true), (b, b_draws, b_true) = arm(0.12, 0.2, 0), arm(0.09, 0.3, 1)
        costs += covers(a, a_true) + covers(b, b_true)
        ratios += covers(ratio := stats.ratio_interval(b_draws, a_draws), b_true / a_true)
        widths.append(ratio[1] / ratio[0])
    print(f"{costs} of {2 * trials} costs and {ratios} of {trials} ratios are covered")
    assert costs >= 182 and ratios >= 89  # a true 95% falls short of either about once in 100
    assert np.median(widths) < 1.5  # so it is not by being useless that they cover
