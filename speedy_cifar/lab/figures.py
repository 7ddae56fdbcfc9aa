"""docs/figures.json: our accuracies, the times that we have measured, and the peers' figures."""

import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from speedy_cifar import BadInput, settings
from speedy_cifar.lab import common, timing
from speedy_cifar.lab.peers import STOCK_EAGER, STOCK_KERNELS
from speedy_cifar.messages import blame
from speedy_cifar.presets import SCRIPTS
from speedy_cifar.runs.records import CIFAR10_HASH, read_results

SIMULATED, PUBLISHED = "simulated A100", "published A100"  # each GPU of ours adds a column

Figures = dict[str, Any]


def read(path: Path) -> Figures:
    with blame(path):
        figures = json.loads(path.read_bytes())
        if figures["format"] > common.FORMAT:
            raise BadInput(f"{path} is in a newer format; update speedy-cifar")
    return figures


def _command_of(run: dict[str, Any], figures: Figures) -> str | None:
    """For a whole run on a GPU of one of the table's systems, that system."""
    if run.get("device", "cpu") == "cpu" or "accuracy" not in run:
        return None
    if "hyp" not in run:  # lab/gpu.py has read these figures off the command's output
        is_in_the_table = run["part"] == "airbench94" or run["part"].endswith(" alone")
        is_stock = run.get("data") == "CIFAR-10" and not run.get("set")
        return run["part"] if is_in_the_table and is_stock else None
    if run["data_hash"] != CIFAR10_HASH or run["custom"] or run.get("stopped"):
        return None
    tuned = run["hyp"] | dict.fromkeys(STOCK_KERNELS, True)
    for row in figures["ours"]:
        if tuned == settings(row["command"]):
            unfused = "" if run["hyp"].get("fused") else " --no-fused"
            return row["command"] + (" --compile" if run["compiled"] else unfused)
    return None


def _entry(command: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the runs by the latest code, each seed's last."""
    last = runs[-1]
    latest = [run for run in runs if run.get("source_hash") == last.get("source_hash")]
    by_seed = {run["seed"]: run for run in latest}
    return {
        "command": command,
        "card": last["device"],
        "precision": last["precision"],
        "torch": last.get("torch") or last["versions"]["torch"],
        "source_hash": last.get("source_hash"),
        "seeds": list(by_seed),
        "accuracies": [round(100 * run["accuracy"], 2) for run in by_seed.values()],
        "seconds": [round(timing.seconds(run), 3) for run in by_seed.values()],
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
            if command := _command_of(run, figures):
                runs.setdefault((command, run["device"], run["precision"]), []).append(run)
        new = {key: _entry(key[0], alike) for key, alike in runs.items()}
    if not new and not new_races:
        problem = f"{path} has no GPU run of a recipe on CIFAR-10, and no timing beside the peers"
        raise BadInput(f"{problem}; run lab/gpu.py or lab/bench.py --peers first")
    old = {(e["command"], e["card"], e["precision"]): e for e in figures["measured"]}
    return figures | {"measured": list((old | new).values()), "races": list(races.values())}


class Row(NamedTuple):
    name: str
    accuracy: str
    pflop: str
    seconds: dict[str, float]  # by column


def _accuracy(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.2f}%, {len(scores)} run{'s' * (len(scores) > 1)}"


def _name(command: str) -> str:
    """As a user types it."""
    recipe, _, rest = command.partition(" ")
    if rest == "alone":
        return f"`{SCRIPTS[recipe]}` alone"
    typed = f"python {SCRIPTS[recipe]}" if recipe in SCRIPTS else f"--recipe {recipe}"
    return f"`{typed} {rest}`" if rest else f"`{typed}`"


def rows(figures: Figures) -> list[Row]:
    """Ours, and then the others'. Our accuracy is that of the longest series of a recipe."""

    def measured(command: str) -> dict[str, float]:
        entries = [entry for entry in figures["measured"] if entry["command"] == command]
        return {f"our {entry['card']}": statistics.mean(entry["seconds"]) for entry in entries}

    found = []
    for row in figures["ours"]:
        recipe = row["command"]
        its = [entry for entry in figures["measured"] if entry["command"].split()[0] == recipe]
        series = [row, *(entry for entry in its if entry["command"] == recipe)]
        accuracy = _accuracy(max((each["accuracies"] for each in series), key=len))
        estimates = {recipe: row.get("simulated"), f"{recipe} alone": row.get("simulated_alone")}
        for command in dict.fromkeys([*estimates, *(entry["command"] for entry in its)]):
            estimate = {SIMULATED: estimates[command]} if estimates.get(command) else {}
            if seconds := estimate | measured(command):
                shared = (accuracy, str(row["pflop"])) if command == recipe else ("", "")
                found.append(Row(_name(command), *shared, seconds))
    for row in figures["peers"]:
        given = {SIMULATED: row.get("simulated"), PUBLISHED: row["seconds"]}
        seconds = {column: value for column, value in given.items() if value}
        seconds |= measured(row["name"])
        found.append(Row(row["name"], row["accuracy"], row["pflop"], seconds))
    return found


def columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys([SIMULATED, PUBLISHED, *(key for r in rows for key in r.seconds)]))


def _markdown(lines: list[list[str]]) -> str:
    heading, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([heading, "|---" * len(lines[0]) + "|", *body]) + "\n"


def table(rows: list[Row]) -> str:
    lines = [["system", "accuracy", "PFLOP", *(f"seconds, {name}" for name in columns(rows))]]
    for row in rows:
        times = (f"{row.seconds[key]:.2f}" if key in row.seconds else "" for key in columns(rows))
        lines.append([*row[:3], *times])
    return _markdown(lines)


def _lap(race: dict[str, Any], system: str) -> str:
    """The time of a run's steps, and how many times that of `fast` it is."""
    seconds = race["step_seconds"]
    if system not in seconds:
        return ""
    median = statistics.median(seconds[system])
    time = f"{median / 60:.0f} min" if median >= 120 else f"{median:.2f} s"
    return time if system == "fast" else f"{time}, {timing.ratio(seconds[system], seconds['fast'])}"


def race_table(figures: Figures) -> str:
    races = figures["races"]
    lines = [["training steps of", *map(_race_name, races)]]
    for system in dict.fromkeys(name for race in races for name in race["step_seconds"]):
        lines.append([system, *(_lap(race, system) for race in races)])
    return _markdown(lines)


def with_table(page: str, new: str) -> str:
    """`page`, with `new` in the place of the table whose first heading is the same."""
    start = new[: new.index("|", 1) + 1]
    before, found, after = page.partition(start)
    if not found:
        raise BadInput(f"a page has lost its table that starts with {start!r}; put it back")
    return before + new + "\n" + after.partition("\n\n")[2]
