"""Make the README's table and picture from docs/figures.json: accuracy against A100 seconds.

Our recipes stand at their estimated time, and the peers at the time that was measured for them.
"""

import itertools
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common, cost

with common.lab_extra():
    import matplotlib
    from matplotlib.figure import Figure

    from lab import plots

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs/figures.json"
HEADING = "| system | whose figures | accuracy | PFLOP | A100 seconds |"
TICKS = (1, 1.5, 2, 3, 5, 7, 10)

# The two kinds of time differ in shape, fill, colour and the side that their names stand on.
ESTIMATED: dict[str, Any] = {
    "label": "ours: seconds ESTIMATED, not measured",
    "marker": "o",
    "markersize": 8,
    "fillstyle": "none",
    "color": "C0",
    "linestyle": "",
}
MEASURED: dict[str, Any] = {
    "label": "peers: seconds measured, their figures",
    "marker": "s",
    "markersize": 5,
    "color": "0.3",
    "linestyle": "",
}
SLANTED = {"textcoords": "offset points", "rotation": 40, "rotation_mode": "anchor", "size": 9}
ABOVE = SLANTED | {"xytext": (5, 5), "ha": "left", "va": "center"}
BELOW = SLANTED | {"xytext": (-4, -4), "ha": "right", "va": "center"}


class Standing(NamedTuple):
    name: str
    accuracy: float  # in per cent
    seconds: float
    estimated: bool


def numbers(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", cell)]


def estimate_of(command: str) -> float:
    """`command` is a recipe, and perhaps flags with values: `fast --epochs 18`."""
    recipe, *flags = command.split(" --")
    changes = common.parse_settings([flag.replace(" ", "=") for flag in flags])
    return cost.estimate(main.settings(recipe, **changes))


def read_figures(path: Path) -> dict[str, Any]:
    with main.blame(path):
        figures = json.loads(path.read_bytes())
        if figures["format"] > common.FORMAT:
            raise main.BadInput(f"{path} is in a newer format; update speedy-cifar")
    return figures


def _accuracy(scores: list[float]) -> str:
    if len(scores) == 1:
        return f"{scores[0]:.2f}%, one run"
    spread = f"{min(scores):.2f} to {max(scores):.2f}"
    return f"{statistics.mean(scores):.2f}%, mean of {len(scores)} runs ({spread})"


def table(figures: dict[str, Any]) -> str:
    """In Markdown. The picture is drawn from this, so the two cannot disagree."""
    rows = []
    for row in figures["ours"]:
        accuracy = _accuracy(row["accuracies"])
        rows.append([f"`{row['command']}`", "ours", accuracy, row["pflop"], "not yet measured"])
    for row in figures["peers"]:
        cells = (row[key] for key in ("accuracy", "pflop", "seconds"))
        rows.append([row["name"], row.get("whose", "theirs"), *cells])
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([HEADING, "|---|---|---|---|---|", *lines]) + "\n"


def with_table(page: str, new: str) -> str:
    """`page`, with `new` in place of its table of standings."""
    before, found, after = page.partition(HEADING)
    if not found:
        raise main.BadInput(f"the README has lost the line {HEADING!r}; put it back")
    return before + new + "\n" + after.partition("\n\n")[2]


def standings(page: str) -> list[Standing]:
    lines = page.splitlines()
    rows = itertools.takewhile(bool, lines[lines.index(HEADING) + 2 :])
    found = []
    for row in rows:
        name, whose, accuracy, _, measured = (cell.strip(" `") for cell in row.split("|")[1:-1])
        ours = whose == "ours"
        seconds = estimate_of(name) if ours else min(numbers(measured))
        found.append(Standing(name, numbers(accuracy)[0], seconds, estimated=ours))
    return found


def picture(rows: list[Standing]) -> Figure:
    figure, ax = plots.axes("seconds on one A100", "test accuracy (%)")
    figure.set_size_inches(7.2, 4.2)
    for estimated in (True, False):
        alike = [row for row in rows if row.estimated == estimated]
        marks, names = (ESTIMATED, ABOVE) if estimated else (MEASURED, BELOW)
        ax.plot([row.seconds for row in alike], [row.accuracy for row in alike], **marks)
        for row in alike:
            ax.annotate(row.name, (row.seconds, row.accuracy), color=marks["color"], **names)
    ax.axhline(94, color="0.85", linewidth=1, zorder=0)
    ax.set_xscale("log")
    ax.minorticks_off()
    ax.set_xticks(TICKS, map(str, TICKS))
    ax.set_ylim(bottom=93.5)  # room for the peers' names
    ax.legend(loc="upper left")
    return figure


def draw(argv: Sequence[str] | None = None) -> None:
    parser = main.Parser(description=__doc__)
    parser.add_argument("--out", type=Path, help="only draw the picture, and put it here")
    out = parser.parse_args(argv).out
    with main.blame(FIGURES):
        text = table(read_figures(FIGURES))
    with matplotlib.rc_context(plots.STYLE):
        picture(standings(text)).savefig(out or ROOT / "docs/images/standings.png", dpi=120)
    if not out:
        page = with_table((ROOT / "README.md").read_text(encoding="utf-8"), text)
        main._write_whole(ROOT / "README.md", page.encode())


if __name__ == "__main__":
    common.run_command(draw)
