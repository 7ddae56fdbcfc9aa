"""What each arm costs to reach an accuracy: a fit against epochs, and those epochs' price."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from speedy_cifar import BadInput, Diverged
from speedy_cifar.hyperparameters import describe
from speedy_cifar.lab import stats
from speedy_cifar.lab.runner import Record, Runner, outcome
from speedy_cifar.lab.seconds import clock_for
from speedy_cifar.messages import say
from speedy_cifar.presets import Hyp

Runs = list[list[list[Record]]]  # by arm, length and seed


def _costs(runner: Runner, runs: Runs) -> tuple[str, list[list[Any]]]:
    """The unit, and the cost of each arm at each length."""
    in_seconds = runner.args.cost == "seconds"
    if in_seconds and (clock := clock_for(runner.device, runner.args.compile, with_tta=True)):
        if not clock.card:
            say("Simulating each setting on an A100, which takes about ten seconds for each.")
        try:
            return clock.label, [[clock.mean(records) for records in arm] for arm in runs]
        except BadInput as error:
            if clock.card:
                raise
            runner.note(f"The cost is in PFLOP, as {error}.")
    if not all(records[0]["flops"] for arm in runs for records in arm):
        raise BadInput("an arm has no cost, as its FLOPs cannot be counted; run this on a GPU")
    return "PFLOP", [[records[0]["flops"] / 1e15 for records in arm] for arm in runs]


def _is_bound_by_launches(record: Record, seconds: float) -> bool:
    return bool(record["flops"]) and record["flops"] / seconds < 1e13  # the recipes are over 1e14


def costs_to_reach(runner: Runner, arms: list[Hyp], lengths: Sequence[float], **goal: Any) -> Any:
    """`goal` has the `target` and the `pass_rate`."""
    seeds = range(runner.args.seed, runner.args.seed + runner.args.runs)
    settings = [[arm | {"epochs": epochs} for epochs in lengths] for arm in arms]
    flat = iter(runner.many("Runs", [changes for arm in settings for changes in arm], seeds))
    runs = [[next(flat) for _ in lengths] for _ in arms]
    answers: list[dict[str, Any]] = []
    for arm, its_settings, its_runs in zip(arms, settings, runs, strict=True):
        points = [
            {"settings": s, **outcome(r)} for s, r in zip(its_settings, its_runs, strict=True)
        ]
        if lost := [point["settings"] for point in points if point["diverged"]]:
            raise Diverged(f"runs with {describe(lost[0])} diverged; give a lower learning rate")
        for point in points if arms[1:] else ():
            point["name"] = runner.name(point["settings"])
        answers.append({"name": runner.name(arm), "points": points})
    unit, costs = _costs(runner, runs)
    if unit != "PFLOP" and _is_bound_by_launches(runs[0][-1][0], costs[0][-1]):
        problem = "These runs are so small that launching kernels takes most of their time"
        runner.note(f"{problem}, which hides their arithmetic. To compare that, add --cost flops.")
    draws = []
    for number, (answer, its_costs) in enumerate(zip(answers, costs, strict=True)):
        scores = [score for point in answer["points"] for score in point["accuracies"]]
        fit = stats.exchange_rate(np.repeat(lengths, len(seeds)), scores, **goal, seed=number)
        priced, its_draws = stats.priced(fit, lengths, its_costs)
        answer |= {key: value for key, value in fit.items() if key != "draws"} | priced
        draws.append(its_draws)
        if number:
            first = answers[0]["cost"] or math.inf
            ratio = (answer["cost"] or math.inf) / first
            answer["ratio"] = ratio if 0 < ratio < math.inf else None
            answer["ratio_interval"] = stats.ratio_interval(its_draws, draws[0])
    return answers[0] | goal | {"arms": answers, "unit": unit}
