"""Make the README's table and picture from docs/figures.json: accuracy against A100 seconds.

Our recipes stand at their estimated time, and again at any that a card has measured.
"""

import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lab.shared import common, cost, figures
from speedy_cifar.command import Parser
from speedy_cifar.messages import blame
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.scripts import script_for

with common.lab_extra():
    import matplotlib
    from matplotlib.figure import Figure

    from lab.shared import plots

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs/figures.json"
TICKS = (1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30)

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
CARD: dict[str, Any] = {"marker": "D", "markersize": 6, "linestyle": ""}  # a colour for each card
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
    return cost.estimate(script_for(command.split()[0])[1], figures.settings_of(command))


def _by_source(page: str) -> Iterator[tuple[str, Standing]]:
    """Each row of the page's table: whose figures they are, and where they stand."""
    lines = page.partition(figures.HEADING)[2].splitlines()
    for row in itertools.takewhile(bool, lines[2:]):
        name, whose, accuracy, _, measured = (cell.strip(" `") for cell in row.split("|")[1:6])
        ours = whose == "ours"
        seconds = estimate_of(name) if ours else min(numbers(measured))
        yield whose, Standing(name, numbers(accuracy)[0], seconds, estimated=ours)


def picture(rows: list[Standing], cards: dict[str, list[Standing]] | None = None) -> Figure:
    """`cards` has our measured rows, by where they ran."""
    figure, ax = plots.axes("seconds on one A100, unless a card is named", "test accuracy (%)")
    figure.set_size_inches(7.2, 4.2)
    series = [
        ([row for row in rows if row.estimated], ESTIMATED, ABOVE),
        ([row for row in rows if not row.estimated], MEASURED, BELOW),
    ]
    for i, (whose, alike) in enumerate((cards or {}).items(), 1):
        series.append((alike, CARD | {"label": f"{whose}: measured", "color": f"C{i}"}, ABOVE))
    for alike, marks, names in series:
        ax.plot([row.seconds for row in alike], [row.accuracy for row in alike], **marks)
        for row in alike:
            ax.annotate(row.name, (row.seconds, row.accuracy), color=marks["color"], **names)
    ax.axhline(94, color="0.85", linewidth=1, zorder=0)
    ax.set_xscale("log")
    ax.minorticks_off()
    ax.set_xticks(TICKS, map(str, TICKS))
    ax.margins(y=0.1)  # room for our names, above their marks
    ax.set_ylim(bottom=93.2)  # and for the peers', below theirs
    ax.legend(loc="upper left")
    return figure


def draw(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--out", type=Path, help="only draw the picture, and put it here")
    either("--add", type=Path, metavar="FILE", help="first add a figures.jsonl or a peers.jsonl")
    args = parser.parse_args(argv)
    known = figures.read(FIGURES)
    if args.add:
        known = figures.with_runs(known, args.add)
    with blame(FIGURES):
        text = figures.table(known)
    rows: list[Standing] = []
    cards: dict[str, list[Standing]] = {}
    for whose, row in _by_source(text):
        (cards.setdefault(whose, []) if whose.startswith(figures.ON_A_CARD) else rows).append(row)
    with matplotlib.rc_context(plots.STYLE):
        picture(rows, cards).savefig(args.out or ROOT / "docs/images/standings.png", dpi=120)
    if args.out:
        return
    page = figures.with_table((ROOT / "README.md").read_text(encoding="utf-8"), text)
    write_whole(ROOT / "README.md", page.encode())
    if args.add:
        write_whole(FIGURES, json.dumps(known, indent=1).encode() + b"\n")
        print("Done. Mend any page whose figures or limits this has outdated.")


if __name__ == "__main__":
    common.run_command(draw)
