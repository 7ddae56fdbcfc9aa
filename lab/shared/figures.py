"""docs/figures.json: our accuracies, the times that we have measured, and the peers' figures."""

import json
import statistics
from pathlib import Path
from typing import Any

from lab.shared import common, timing
from lab.shared.peers import STOCK_EAGER, STOCK_KERNELS
from speedy_cifar import BadInput, settings
from speedy_cifar.messages import blame
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.records import CIFAR10_HASH, read_results

HEADING = "| system | whose figures | accuracy | PFLOP | A100 seconds |"
ON_A_CARD = "ours, on "

Figures = dict[str, Any]


def read(path: Path) -> Figures:
    with blame(path):
        figures = json.loads(path.read_bytes())
        if figures["format"] > common.FORMAT:
            raise BadInput(f"{path} is in a newer format; update speedy-cifar")
    return figures


def settings_of(command: str) -> Hyp:
    """`command` is a recipe, and perhaps flags with values: `fast --epochs 18`."""
    recipe, *flags = command.split(" --")
    changes = common.parse_settings([flag.replace(" ", "=") for flag in flags], {"recipe": recipe})
    return settings(recipe, **changes)


def _command_of(run: dict[str, Any], figures: Figures) -> str | None:
    """For a whole run on a card of one of the table's commands: fused, unfused or compiled."""
    whole = run["data_hash"] == CIFAR10_HASH and not run["custom"] and not run.get("stopped")
    if not whole or run["device"] == "cpu":
        return None
    tuned = run["hyp"] | dict.fromkeys(STOCK_KERNELS, True)
    for row in figures["ours"]:
        if tuned == settings_of(row["command"]):
            unfused = "" if run["hyp"].get("fused") else " --no-fused"
            return row["command"] + (" --compile" if run["compiled"] else unfused)
    return None


def _entry(command: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the runs by the latest code, each seed's last."""
    last = runs[-1]
    by_seed = {run["seed"]: run for run in runs if run["source_hash"] == last["source_hash"]}
    return {
        "command": command,
        "card": last["device"],
        "precision": last["precision"],
        "torch": last["versions"]["torch"],
        "source_hash": last["source_hash"],
        "pflop": round(last["flops"] / 1e15, 3),
        "seeds": list(by_seed),
        "accuracies": [round(100 * run["accuracy"], 2) for run in by_seed.values()],
        "train_seconds": [round(run["train_seconds"], 3) for run in by_seed.values()],
    }


def _race_name(race: dict[str, Any]) -> str:
    """Where and how `lab/bench.py --peers` ran. It heads that race's column."""
    flags = [f"`{key}={value}`" for key, value in race["changes"].items()]
    flags += ["`--compile`"] * race["compiled"]
    return ", ".join([race["device"], race["precision"], *flags])


def _is_a_full_race(line: dict[str, Any]) -> bool:
    """Of `fast` itself, whichever fast paths it took, at the size of CIFAR-10."""
    if "fast" not in line.get("step_seconds", ()):
        return False
    return line["train_examples"] == 50_000 and line["changes"].keys() <= STOCK_EAGER.keys()


def with_runs(figures: Figures, path: Path) -> Figures:
    """With the times in a figures.jsonl, peers.jsonl or results.jsonl, in place of older ones."""
    runs: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    with blame(path):
        lines = read_results(path)
        new_races = list(filter(_is_a_full_race, lines))
        races = {_race_name(race): race for race in [*figures.get("races", ()), *new_races]}
        for run in lines:
            if "hyp" in run and (command := _command_of(run, figures)):
                runs.setdefault((command, run["device"], run["precision"]), []).append(run)
        new = {key: _entry(key[0], alike) for key, alike in runs.items()}
    if not new and not new_races:
        problem = f"{path} has no GPU run of a recipe on CIFAR-10, and no timing beside the peers"
        raise BadInput(f"{problem}; run lab/gpu.py or lab/bench.py --peers first")
    old = {(e["command"], e["card"], e["precision"]): e for e in figures["measured"]}
    return figures | {"measured": list((old | new).values()), "races": list(races.values())}


def _accuracy(scores: list[float]) -> str:
    if len(scores) == 1:
        return f"{scores[0]:.2f}%, one run"
    spread = f"{min(scores):.2f} to {max(scores):.2f}"
    return f"{statistics.mean(scores):.2f}%, mean of {len(scores)} runs ({spread})"


def _lap(race: dict[str, Any], system: str) -> str:
    """The time of a run's steps, and how many times that of `fast` it is."""
    seconds = race["step_seconds"]
    if system not in seconds:
        return ""
    median = statistics.median(seconds[system])
    time = f"{median / 60:.0f} min" if median >= 120 else f"{median:.2f} s"
    return time if system == "fast" else f"{time}, {timing.ratio(seconds[system], seconds['fast'])}"


def table(figures: Figures) -> str:
    """In Markdown. The picture is drawn from this, so the two cannot disagree."""
    on_an_a100 = {entry["command"] for entry in figures["measured"] if "A100" in entry["card"]}
    rows = []
    for row in figures["ours"]:
        seconds = "see below" if row["command"] in on_an_a100 else "not yet measured"
        rows.append(
            [f"`{row['command']}`", "ours", _accuracy(row["accuracies"]), row["pflop"], seconds]
        )
    for row in figures["measured"]:
        whose = f"{ON_A_CARD}{row['card']} in {row['precision']}"
        seconds = f"{statistics.mean(row['train_seconds']):.2f}"
        seconds += "" if "A100" in row["card"] else " on this card"
        rows.append(
            [f"`{row['command']}`", whose, _accuracy(row["accuracies"]), row["pflop"], seconds]
        )
    for row in figures["peers"]:
        cells = (row[key] for key in ("accuracy", "pflop", "seconds"))
        rows.append([row["name"], row.get("whose", "theirs"), *cells])
    races = figures.get("races", ())
    heading = HEADING + "".join(f" our timing: {_race_name(race)} |" for race in races)
    lines = [heading, "|---" * (5 + len(races)) + "|"]
    for row in rows:
        system = "" if row[1].startswith(ON_A_CARD) else row[0].strip("`")
        laps = (_lap(race, system) for race in races)
        lines.append("| " + " | ".join(map(str, [*row, *laps])) + " |")
    return "\n".join(lines) + "\n"


def with_table(page: str, new: str) -> str:
    """`page`, with `new` in place of its table of standings."""
    before, found, after = page.partition(HEADING)
    if not found:
        raise BadInput(f"the README has lost the line {HEADING!r}; put it back")
    return before + new + "\n" + after.partition("\n\n")[2]
