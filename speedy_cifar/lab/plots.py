"""The report's plots. Each function answers one question with one figure."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure

from speedy_cifar.lab import stats, tables
from speedy_cifar.messages import escaped
from speedy_cifar.runs.records import target

Groups = dict[str, list[dict[str, Any]]]  # results by setting
STYLE: Any = {
    "text.parse_math": False,  # a class called $5 is text
    "svg.fonttype": "none",  # the browser draws the letters, in any script
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
MEASURES = {  # question, the colour bar's label, whether in logs
    "weight_norm": ("Do the weights grow?", "weight norm", True),
    "gradient_norm": ("Where is the gradient large?", "gradient norm", True),
    "update_ratio": ("Which layers move fastest?", "update norm / weight norm", True),
    "effective_rank": ("How much of each layer is used?", "effective rank / channels", False),
    "dead_channels": ("Do channels die?", "share that is never positive", False),
    "separation": ("Where do the classes come apart?", "nearest-class-mean accuracy", False),
    "ema_distance": ("How far does the net stray from its EMA?", "distance / weight norm", True),
}
MOST_SHOWN, MOST_NAMED = 30, 8  # settings in a figure, and in its legend
_DOTS = "runs, mean and 95% interval"
PLAIN = ticker.FuncFormatter(lambda value, _: f"{value:g}")


def short(text: str, length: int = 24) -> str:
    text = "".join(letter if letter == escaped(letter) else " " for letter in text)
    return text if len(text) <= length else text[: length - 1] + "…"


def axes(x: str, y: str, height: float = 3.6) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.4, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def most_accurate(groups: Groups, count: int) -> Groups:
    """They keep their order."""
    means = {
        name: np.mean([run.get("accuracy", 0) for run in groups[name]] or [0]) for name in groups
    }
    best = sorted(groups, key=lambda name: -means[name])[:count]
    return {name: runs for name, runs in groups.items() if name in best}


def learning_curves(groups: Groups, key: str, label: str, factor: float = 1) -> Figure | None:
    """Each group's mean over its runs. The best few have a name, and that mean's 95% interval."""
    figure, ax = axes("epoch", label)
    named, legend = list(most_accurate(groups, MOST_NAMED)), {}
    for name, records in groups.items():
        by_epoch: dict[float, list[float]] = {}
        for row in (row for record in records for row in record.get("history", ())):
            if row.get(key) is not None:
                by_epoch.setdefault(row["epoch"], []).append(row[key])
        if not (epochs := sorted(by_epoch)):
            continue
        most = 1 if factor == 100 else math.inf  # an accuracy's limit
        ends = [stats.mean_interval(by_epoch[epoch], most) for epoch in epochs]
        mean, low, high = factor * np.array(ends, dtype=float).T  # one run has no interval
        if name in named:
            colour, text = f"C{named.index(name)}", f"{short(name, 40)} (n={len(records)})"
            (legend[name],) = ax.plot(epochs, mean, ".-", color=colour, label=text)
            ax.fill_between(epochs, low, high, color=colour, alpha=0.25, linewidth=0)
        else:
            text = f"{len(groups) - len(named)} others"
            (legend[""],) = ax.plot(epochs, mean, color="0.8", linewidth=1, zorder=0, label=text)
    if not legend:
        return None
    lines = [legend[name] for name in [*named, ""] if name in legend]
    ax.legend(lines, [line.get_label() for line in lines])  # even names that start with _
    return figure


def targets(groups: Groups) -> list[float]:
    """What the recipes aim at, for those of these runs that were scored on CIFAR-10's test set."""
    return sorted({aim for records in groups.values() if (aim := target(records[0]))})


def accuracies(groups: Groups) -> Figure:
    figure, ax = axes(f"accuracy (%): {_DOTS}", "setting", 1.6 + 0.5 * len(groups))
    for i, records in enumerate(groups.values()):
        dots(ax, i, [record["accuracy"] for record in records])
    for aim in targets(groups):
        ax.axvline(100 * aim, color="0.3", linestyle="--", label=f"{aim:.0%}")
        ax.legend()
    ax.set_yticks(range(len(groups)), list(groups))
    ax.set_ylim(len(groups) - 0.5, -0.8)
    return figure


def confusion(counts: Any, classes: Sequence[str]) -> Figure:
    figure, ax = axes("predicted class", "true class", 4.8)
    counts = np.array(counts)
    mistakes = np.ma.masked_array(counts, np.eye(len(counts), dtype=bool))  # or the diagonal wins
    image = ax.imshow(mistakes, cmap="Oranges", vmin=0, vmax=max(1, mistakes.max()))
    figure.colorbar(image, label="images wrongly labelled", shrink=0.8)
    if len(classes) <= 25:
        names = [short(name, 16) for name in classes]
        ax.set_xticks(range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor")
        ax.set_yticks(range(len(names)), names)
    for (row, col), count in np.ndenumerate(counts) if len(classes) <= 12 else ():
        dark = row != col and count > 0.6 * mistakes.max() > 0
        ax.text(col, row, count, ha="center", va="center", size=7, color="w" if dark else "k")
    return figure


def filters(weights: Any) -> Figure:
    figure, ax = axes("filter, from the least variance to the most", "gain (filter norm)", 3.2)
    weights = np.array(weights)  # (filters, C, 2, 2)
    gains = np.linalg.norm(weights.reshape(len(weights), -1), axis=1)
    ax.bar(np.arange(len(gains)) + 1, gains, color="0.6")
    ax.set(xlim=(0.5, len(gains) + 0.5), ylim=(0, 1.3 * gains.max()))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(12, integer=True))
    for i, weight in enumerate(weights):
        rgb = weight if len(weight) == 3 else weight[:1].repeat(3, 0)
        inset = ax.inset_axes([(i + 0.1) / len(gains), 0.82, 0.8 / len(gains), 0.18])
        inset.imshow(0.5 + 0.5 * rgb.transpose(1, 2, 0) / np.abs(weight).max())
        inset.axis("off")
    return figure


def layers_by_time(samples: list[dict[str, Any]], measure: str) -> Figure | None:
    layers = list(dict.fromkeys(layer for sample in samples for layer in sample[measure]))
    values = np.array(
        [[sample[measure].get(layer, np.nan) for sample in samples] for layer in layers]
    )
    _, label, logs = MEASURES[measure]
    shown = np.ma.masked_array(values, ~np.isfinite(values) | (logs & (values <= 0)))
    if not shown.count():
        return None
    figure, ax = axes("epoch", "layer", max(3.4, 0.25 * min(len(layers), 40)))
    norm = colors.LogNorm() if logs else colors.Normalize(0, max(shown.max(), 0.01))
    epochs, palette = [s["epoch"] for s in samples], colormaps["viridis"].with_extremes(bad="0.92")
    mesh = ax.pcolormesh(
        epochs, range(len(layers)), shown, norm=norm, cmap=palette, rasterized=True
    )
    bar = figure.colorbar(mesh, label=label, format=PLAIN)
    if logs:
        bar.minorticks_off()
        bar.set_ticks(
            ticker.LogLocator(subs=(1, 2, 5) if shown.max() < 300 * shown.min() else (1,))
        )
    ax.set_yticks(range(len(layers)), [short(name.removesuffix(".weight")) for name in layers])
    ax.invert_yaxis()
    return figure


def gallery(images: list[dict[str, Any]]) -> Figure | None:
    """Under each image: its row, its label, and the class that the nets prefer."""
    if not images:
        return None
    columns = 6
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(5.4, 1.3 * rows), layout="constrained")
    for place, image in enumerate(images, 1):
        ax = figure.add_subplot(rows, columns, place)
        ax.imshow(np.array(image["pixels"], np.uint8), interpolation="none")
        label, rival = (short(image[key], 11) for key in ("label", "rival"))
        ax.set_xlabel(f"row {image['id']}\n{label}\nor {rival}?", size=7, labelpad=1)
        ax.set(xticks=[], yticks=[], frame_on=False)
    return figure


def dots(ax: Any, row: int, accuracies: Sequence[float]) -> None:
    """A dot for each run, with tied ones stacked, and under them their mean and its interval."""
    colour, scores = f"C{row}", 100 * np.array(accuracies)
    counts = Counter(scores)
    step = min(0.12, 0.4 / max(counts.values(), default=1))
    heights = [row - step * place for count in counts.values() for place in range(count)]
    ax.plot(list(counts.elements()), heights, "o", color=colour, alpha=0.6)
    if len(scores) > 1:
        mean, low, high = stats.mean_interval(scores, most=100)
        reach = None if low is None else [[mean - low], [high - mean]]
        ax.errorbar([mean], [row + 0.22], xerr=reach, fmt="D", markersize=4, color="k", capsize=3)


def compare(answer: dict[str, Any]) -> Figure:
    count = len(answer["sides"])
    figure, ax = axes(f"accuracy (%): {_DOTS}", "setting", 1.2 + 0.6 * count)
    for i, side in enumerate(answer["sides"]):
        dots(ax, i, side["accuracies"])
    names = [short(tables.name_of(side)) for side in answer["sides"]]
    if len(set(names)) < count:  # cut short, some are alike; the table has them whole, in order
        names = [f"{row}. {name}" for row, name in enumerate(names, 1)]
    ax.set_yticks(range(count), names)
    ax.set_ylim(count - 0.5, -0.6)
    return figure


def prune(answer: dict[str, Any]) -> Figure:
    figure = compare(answer)
    figure.axes[0].set_yticks([0, 1], ["at random", "by difficulty"])
    return figure


def ablate(answer: dict[str, Any]) -> Figure | None:
    rows = sorted((r for r in tables.tricks(answer) if "low" in r), key=lambda r: r["difference"])
    if not rows:
        return None
    figure, ax = axes("points of accuracy, 95% interval", "trick", 1.4 + 0.28 * len(rows))
    worth, low, high = (100 * np.array([r[k] for r in rows]) for k in ("difference", "low", "high"))
    reach = [worth - low, high - worth]
    ax.errorbar(worth, [row["trick"] for row in rows], xerr=reach, fmt="o", capsize=3)
    ax.axvline(0, color="0.3", linewidth=1)
    return figure


def exchange(answer: dict[str, Any]) -> Figure:
    """Each arm's runs, and its fit with a 95% band. An old answer has epochs, and no cost."""
    figure, ax = axes(answer.get("unit", "epochs"), "accuracy (%)")
    lines = []
    for i, arm in enumerate(answer.get("arms", [answer])):
        colour, grid = f"C{i}", arm.get("cost_grid", arm["grid"])
        low, curve, high = (100 * np.array(arm[key]) for key in ("low", "curve", "high"))
        ax.fill_between(grid, low, high, color=colour, alpha=0.25, linewidth=0)
        lines += ax.plot(grid, curve, color=colour, label=short(arm.get("name", "fit"), 40))
        places = arm.get("costs") or [point["settings"]["epochs"] for point in arm["points"]]
        for place, point in zip(places, arm["points"], strict=True):
            scores = 100 * np.array(point["accuracies"])
            ax.plot([place] * len(scores), scores, "ox+s^"[i % 5], color=colour, fillstyle="none")
        if arm.get("cost"):
            ax.axvline(arm["cost"], color=colour, linestyle=":")
    lines.append(ax.axhline(100 * answer["target"], color="0.3", linestyle="--", label="target"))
    if "unit" in answer:
        reached = f"{answer['pass_rate']:.0%} of runs reach it"
        lines += ax.plot([], [], color="0.3", linestyle=":", label=reached)
    title = "runs, and fitted mean with 95% band"
    labels = [line.get_label() for line in lines]
    ax.legend(lines, labels, loc="lower right", title=title, title_fontsize=9)
    return figure


def accuracy_of(trial: dict[str, Any]) -> float:
    """An old answer has it only as the trial's first value."""
    return trial.get("accuracy", trial["values"][0])


def search(answer: dict[str, Any]) -> Figure:
    scored = [(i, trial) for i, trial in enumerate(answer["trials"]) if trial["values"]]
    front = len(scored[0][1]["values"]) == 2
    price, unit = (answer["seconds_label"], 1) if "seconds_label" in answer else ("PFLOP", 1e15)
    figure, ax = axes(price if front else "trial", "validation accuracy (%), one run each")
    x = [trial["values"][1] / unit if front else i for i, trial in scored]
    ax.plot(x, [100 * accuracy_of(trial) for _, trial in scored], "o", alpha=0.6)
    return figure


def sensitivity(answer: dict[str, Any], key: str) -> Figure:
    """A search's accuracy against one of the settings that it varied."""
    figure, ax = axes(short(key), "validation accuracy (%), one run each")
    values = answer["space"][key]
    place = values["choices"].index if "choices" in values else float
    scored = [trial for trial in answer["trials"] if trial["values"]]
    x = [place(trial["settings"][key]) for trial in scored]
    ax.plot(x, [100 * accuracy_of(trial) for trial in scored], "o", alpha=0.6, label="trials")
    if lost := [place(t["settings"][key]) for t in answer["trials"] if not t["values"]]:
        at_the_foot = ax.get_xaxis_transform()
        ax.plot(lost, [0.02] * len(lost), "x", color="C3", transform=at_the_foot, label="diverged")
    if answer["winner"]:
        winner = place(answer["winner"]["settings"][key])
        ax.axvline(winner, color="0.3", linestyle="--", label="winner")
    if "choices" in values:
        ax.set_xticks(range(len(values["choices"])), [short(str(c)) for c in values["choices"]])
        ax.set_xlim(-0.5, len(values["choices"]) - 0.5)
    elif values["log"]:
        ax.set_xscale("log")
        ax.xaxis.set(major_formatter=PLAIN, minor_formatter=ticker.NullFormatter())
        ax.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 3) if max(x) < 1e3 * min(x) else (1,))
        )
    ax.legend()
    return figure
