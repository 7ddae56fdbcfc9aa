"""Make the README's table and picture, and the table of CPUs, from docs/figures.json."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import settings
from speedy_cifar.lab import common, figures, simulated
from speedy_cifar.messages import blame
from speedy_cifar.presets import SCRIPTS
from speedy_cifar.runs.checkpoints import write_whole
from speedy_cifar.scripts import script_for

with common.lab_extra():
    import matplotlib
    from matplotlib.figure import Figure

    from speedy_cifar.lab import plots

ROOT = Path(__file__).resolve().parents[1]
FIGURES = ROOT / "docs/figures.json"
TICKS = (1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30)

# An estimate differs from a measurement in shape and fill, and not only in colour.
MARKS: dict[str, Any] = {
    figures.SIMULATED: {"marker": "o", "markersize": 9, "fillstyle": "none", "color": "C0"},
    figures.PUBLISHED: {"marker": "s", "markersize": 5, "color": "0.3"},
}
ON_A_GPU: Any = {"marker": "D", "markersize": 5}  # with a colour for each GPU


def picture(rows: list[figures.Row]) -> Figure:
    """A line for each system, with a mark for each of its times."""
    figure, ax = plots.axes("seconds", "")
    figure.set_size_inches(7.2, 1.2 + 0.26 * len(rows))
    for i, column in enumerate(figures.columns(rows)):
        timed = {
            place: row.seconds[column] for place, row in enumerate(rows) if column in row.seconds
        }
        marks = MARKS.get(column) or ON_A_GPU | {"color": f"C{i - 1}"}
        ax.plot(list(timed.values()), list(timed), linestyle="", label=column, **marks)
    names = [(row.name.replace("`", ""), row.accuracy.partition(",")[0]) for row in rows]
    ax.set_yticks(range(len(rows)), [", ".join(filter(None, name)) for name in names])
    ax.invert_yaxis()
    ax.set_xscale("log")
    ax.minorticks_off()
    ax.set_xticks(TICKS, map(str, TICKS))
    ax.grid(color="0.9")
    ax.legend(loc="upper right")
    return figure


def with_estimates(known: figures.Figures) -> figures.Figures:
    for row in known["ours"]:
        recipe, script = script_for(row["command"])
        ways = {"simulated": False} | ({"simulated_alone": True} if recipe in SCRIPTS else {})
        for key, alone in ways.items():
            found = simulated.estimate(script, settings(recipe), alone=alone)
            row |= {key: round(found["seconds"], 2), "pflop": round(found["flops"] / 1e15, 3)}
    return known


def draw(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--out", type=Path, help="only draw the picture, and put it here")
    either("--add", type=Path, metavar="FILE", help="first add a figures.jsonl or a peers.jsonl")
    either("--simulate", action="store_true", help="first run our recipes on the simulated A100")
    args = parser.parse_args(argv)
    known = figures.read(FIGURES)
    if args.add:
        known = figures.with_runs(known, args.add)
    if args.simulate:
        known = with_estimates(known)
    with blame(FIGURES):
        rows = figures.rows(known)
        tables = {"README.md": figures.table(rows), "docs/results.md": figures.race_table(known)}
    with matplotlib.rc_context(plots.STYLE):
        picture(rows).savefig(args.out or ROOT / "docs/images/standings.png", dpi=120)
    if args.out:
        return
    for name, table in tables.items():
        page = figures.with_table((ROOT / name).read_text(encoding="utf-8"), table)
        write_whole(ROOT / name, page.encode())
    if args.add or args.simulate:
        write_whole(FIGURES, json.dumps(known, indent=1).encode() + b"\n")
        print("Done. Mend any page whose figures or limits this has outdated.")


if __name__ == "__main__":
    common.run_command(draw)
