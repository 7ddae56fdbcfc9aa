"""The answers of `sweep.py` as rows of text, for the terminal and for the report alike."""

import math
import statistics
from typing import Any

from speedy_cifar.hyperparameters import describe
from speedy_cifar.lab import stats

Table = tuple[list[list[str]], str]  # the rows, headings first, and a conclusion
_UNSURE = "can't tell which is cheaper; more --runs would narrow that"


def with_interval(scores: list[float]) -> str:
    mean, low, high = stats.mean_interval(scores)
    return f"{mean:.2%} ({'all runs tie' if low is None else f'{low:.2%} to {high:.2%}'})"


def accuracy(outcome: dict[str, Any]) -> str:
    scores, lost = outcome["accuracies"], outcome["diverged"]
    if lost:  # the mean of the survivors would flatter
        return f"{lost} of {lost + len(scores)} diverged"
    return with_interval(scores)


def pflop(outcome: dict[str, Any]) -> str:
    return f"{outcome['flops'] / 1e15:.3g}" if outcome["flops"] else ""


def gap(result: dict[str, Any], score: str = "accuracy") -> str:
    """In points of accuracy, or as the change of the loss."""
    if "difference" not in result:
        return ""
    if score == "loss":
        changes = (-result[key] for key in ("difference", "high", "low"))
        return "{:+.4f} ({:+.4f} to {:+.4f})".format(*changes)
    points = (100 * result[key] for key in ("difference", "low", "high"))
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(*points)


def name_of(outcome: dict[str, Any]) -> str:
    return outcome.get("name") or describe(outcome["settings"])


def _mean(outcome: dict[str, Any], key: str, form: str) -> str:
    return f"{statistics.mean(outcome[key]):{form}}" if outcome.get(key) else ""


def outcomes(rows: list[dict[str, Any]], score: str = "accuracy") -> list[list[str]]:
    columns = {"settings": map(name_of, rows), "accuracy (95% interval)": map(accuracy, rows)}
    if score == "loss":
        columns["loss"] = map(lambda row: _mean(row, "losses", ".4f"), rows)
    for device in sorted({device for row in rows for device in row.get("devices", ())}):
        # A mean over runs on two devices would be the time of neither.
        timed = [row if row.get("devices") == [device] else {} for row in rows]
        columns[f"seconds on {device}"] = map(lambda row: _mean(row, "train_seconds", ".2f"), timed)
    columns["PFLOP"] = map(pflop, rows)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _unequal_cost(side: dict[str, Any], first: dict[str, Any]) -> str:
    """More work buys accuracy by itself. A CPU's seconds say little of a GPU's, so do not count."""
    ratios = {"FLOPs": side["flops"] / first["flops"]} if side["flops"] and first["flops"] else {}
    devices = {*side.get("devices", ()), *first.get("devices", ())}
    if (
        len(devices) == 1
        and not devices.pop().startswith("cpu")
        and not (side["diverged"] or first["diverged"])
    ):
        ratios["seconds"] = sum(side["train_seconds"]) / sum(first["train_seconds"])
    sizes = [f"{r:.2f} times the {unit}" for unit, r in ratios.items() if abs(r - 1) > 0.02]
    if not sizes:
        return ""
    way_out = "for equal cost, give these arms to speedy-cifar sweep exchange"
    return f" But it takes {' and '.join(sizes)}; {way_out}."


def compare(answer: dict[str, Any]) -> Table:
    results, lines = answer.get("paired", [answer]), []  # an old answer is not paired
    (first, *others), score = answer["sides"], answer.get("score", "accuracy")
    for side, result in zip(others, results, strict=True):
        how = ", seed for seed" * ("paired" in answer)
        unit = "in the loss" if score == "loss" else "points"
        size = f"{gap(result, score)} {unit}: " if gap(result) else ""
        lines.append(f"{name_of(side)} against {name_of(first)}{how}: {size}{result['verdict']}.")
        lines[-1] += _unequal_cost(side, first)
    if len(results) > 1:
        lines.append(f"These {len(results)} intervals are widened, to hold together at 95%.")
    heading = f"gap in {'the loss' if score == 'loss' else 'points'} (95% interval)"
    gaps = [heading, "", *(gap(result, score) for result in results)]
    rows = [[*row, cell] for row, cell in zip(outcomes(answer["sides"], score), gaps, strict=True)]
    return rows, "\n".join(lines)


def tricks(answer: dict[str, Any]) -> list[dict[str, Any]]:
    """An ablation's rows, with their paired figures if it has those."""
    pairs = answer.get("paired", answer["tricks"])
    return [row | pair for row, pair in zip(answer["tricks"], pairs, strict=True)]


def ablate(answer: dict[str, Any]) -> Table:
    base = answer["base"]
    rows = [["trick", "worth in points (95% interval)", "FLOPs it adds", "with it, the run is"]]
    for row in sorted(tricks(answer), key=lambda row: -row.get("difference", 1)):
        added = f"{base['flops'] / row['flops'] - 1:+.1%}" if row["flops"] and base["flops"] else ""
        rows.append([row["trick"], gap(row), added, row["verdict"]])
    return rows, f"With every trick: {accuracy(base)} for {pflop(base)} PFLOP."


def _epochs_needed(arm: dict[str, Any]) -> str:
    if all(len(set(point["accuracies"])) == 1 for point in arm["points"]):
        return "the runs do not vary; score on more images"
    if arm["needed"] is None:
        return "no number of epochs is enough on this fit"
    low, high = (f"{end:.2f}" if end else "never" for end in arm["needed_interval"])
    caveat = ", outside the range that was run" if arm["extrapolated"] else ""
    return f"{arm['needed']:.2f} epochs (95% interval {low} to {high}){caveat}"


def _estimate(arm: dict[str, Any], key: str) -> str:
    if not arm.get(key) or all(len(set(point["accuracies"])) == 1 for point in arm["points"]):
        return ""
    low, high = arm[f"{key}_interval"]
    return f"{arm[key]:#.3g} ({low or 0:#.3g} to {high or math.inf:#.3g})"


def exchange(answer: dict[str, Any]) -> Table:
    arms, unit = answer.get("arms", [answer]), answer.get("unit")  # an old answer has no cost
    rows = outcomes([point for arm in arms for point in arm["points"]])
    if unit and unit not in rows[0]:
        costs = (f"{cost:.3g}" for arm in arms for cost in arm["costs"])
        rows = [[*row, cell] for row, cell in zip(rows, [f"{unit} with TTA", *costs], strict=True)]
    lines = [f"For {answer['pass_rate']:.0%} of runs to reach {answer['target']:.2%}:"]
    for arm in arms:
        words = [_epochs_needed(arm)]
        words += [f"{cost} {unit}"] if (cost := _estimate(arm, "cost")) else []
        if ratio := _estimate(arm, "ratio"):
            low, high = arm["ratio_interval"]
            verdict = "cheaper" if high and high < 1 else "dearer" if low and low > 1 else _UNSURE
            words.append(f"{ratio} times the cost of {arms[0]['name']}: {verdict}")
        lines.append((f"{arm['name']}: " if arms[1:] else "") + "; ".join(words) + ".")
    return rows, "\n".join(lines) if arms[1:] else " ".join(lines)


def costs(answer: dict[str, Any]) -> list[list[str]]:
    """An exchange's conclusion as a table."""
    rows = [["settings", f"{answer['unit']} (95% interval)", "times the first's (95% interval)"]]
    return rows + [[a["name"], _estimate(a, "cost"), _estimate(a, "ratio")] for a in answer["arms"]]


def search(answer: dict[str, Any]) -> Table:
    lost, winner = sum(trial["values"] is None for trial in answer["trials"]), answer["winner"]
    text = (
        f"{len(answer['trials'])} trials, {lost} diverged or failed. The table is from fresh seeds."
    )
    if winner:
        text += f" Winner, on yet other seeds: {describe(winner['settings'])}, {accuracy(winner)}."
    rows = outcomes(answer["finalists"], answer.get("score", "accuracy"))
    if "seconds_label" in answer:
        rows[0].append(answer["seconds_label"])
        for row, finalist in zip(rows[1:], answer["finalists"], strict=True):
            row.append(f"{finalist['seconds']:.3g}" if finalist["seconds"] else "")
    return rows, text


def prune(answer: dict[str, Any]) -> Table:
    (result,) = answer.get("paired", [answer])
    verdict = f"{gap(result)} points: {result['verdict']}"
    return outcomes(answer["sides"]), f"By difficulty against at random: {verdict}."


def collection(answer: dict[str, Any]) -> str:
    text = f"Mean accuracy {with_interval(answer['accuracies'])}."
    if answer["corrupted"]:
        text += (
            f" {answer['corrupted']:,} labels were corrupted. Of as many images at the top of each"
            " ranking, these shares are the corrupted ones: "
        )
        text += ", ".join(f"{name} {share:.1%}" for name, share in answer["found"].items()) + "."
    return text


TABLES = {table.__name__: table for table in (compare, ablate, exchange, search, prune)}
