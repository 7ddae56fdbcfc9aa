"""The README's picture."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import speedy_cifar as sc
from lab import standings
from lab.shared import cost, figures
from speedy_cifar.command import exit_status
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.records import CIFAR10_HASH, append_result
from speedy_cifar.scripts import script_for
from tests.helpers import one_line, train

PAGE = f"""Text above.

{figures.HEADING}
|---|---|---|---|---|
| `fast --epochs 0.1` | ours | 71.25%, 2 runs | 0.001 | not yet measured |
| a peer | theirs | about 94% | 0.36 | 3.83; compiled 3.09 |

| another | table |
"""


def test_ours_stand_at_their_estimate_and_peers_at_their_best_time():
    ours, peer = (row for _, row in standings._by_source(PAGE))
    seconds = cost.estimate(script_for("fast")[1], sc.settings("fast", epochs=0.1))
    assert ours == ("fast --epochs 0.1", 71.25, pytest.approx(seconds), True)
    assert peer == ("a peer", 94, 3.09, False)


def test_estimates_and_measurements_are_told_apart():
    rows = [standings.Standing("a", 94.1, 2.0, True), standings.Standing("b", 94.2, 3.0, False)]
    (ax,) = standings.picture(rows, {"on Card 9": [rows[1]._replace(seconds=1.0)]}).axes
    (ours, peers, card), labels = ax.get_legend_handles_labels()
    assert [list(line.get_xdata()) for line in (ours, peers)] == [[2.0], [3.0]]
    assert ours.get_marker() != peers.get_marker() and ours.get_color() != peers.get_color()
    assert "ESTIMATED" in labels[0] and "their figures" in labels[1]
    assert list(card.get_xdata()) == [1.0] and labels[2] == "on Card 9: measured"


def test_the_file_of_figures_has_every_recipe_and_is_drawn(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(cost, "estimate", lambda script, h: asked.append(h) or len(asked))
    standings.draw(["--out", str(tmp_path / "picture.png")])
    assert all(sc.settings(recipe) in asked for recipe in RECIPES)
    assert Image.open(tmp_path / "picture.png").width > 600


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    shutil.copy(standings.ROOT / "README.md", tmp_path)
    monkeypatch.setattr(standings, "FIGURES", Path(shutil.copy(standings.FIGURES, tmp_path)))
    monkeypatch.setattr(standings, "ROOT", tmp_path)
    monkeypatch.setattr(cost, "estimate", lambda script, h: 2)
    return tmp_path


def test_the_readme_has_the_table_of_the_figures_and_gets_it_again(clone):
    readme = (clone / "README.md").read_text()
    assert figures.table(figures.read(standings.FIGURES)) in readme
    (clone / "README.md").write_text(readme.replace("| ours |", "| stale |"))
    standings.draw([])
    assert (clone / "README.md").read_text() == readme
    assert (clone / "docs/images/standings.png").exists()


def test_a_cards_figures_reach_the_table_and_the_picture(clone, tiny, monkeypatch, capsys):
    h, path = sc.settings("fast"), clone / "figures.jsonl"
    standings.FIGURES.write_text(json.dumps(figures.read(standings.FIGURES) | {"measured": []}))
    run = train(tiny)[1] | {"hyp": h, "device": "Card 9", "data_hash": CIFAR10_HASH}
    unfit = {"device": "cpu"}, {"data_hash": "noise"}, {"hyp": h | {"graphs": False}}
    append_result(path, {"format": 1, "part": "tests", "outcome": "done"})
    for changes in unfit:
        append_result(path, run | changes)
    assert exit_status(lambda: standings.draw(["--add", str(path)])) == 2
    one_line(capsys, "no GPU run")
    for changes in (
        {"seed": 7, "train_seconds": 50.0, "source_hash": "older"},
        {"seed": 0, "train_seconds": 1.0, "accuracy": 0.94},
        {"seed": 1, "train_seconds": 1.5, "accuracy": 0.95},
        {"train_seconds": 3.0, "hyp": h | {"fused": False}},
        {"train_seconds": 4.0, "compiled": True, "device": "An A100"},
    ):
        append_result(path, run | changes)
    monkeypatch.setattr(standings, "picture", drawn := mock.Mock())
    for _ in range(2):
        standings.draw(["--add", str(path)])
    rows = [line for line in (clone / "README.md").read_text().splitlines() if "ours, on" in line]
    assert "`fast` | ours, on Card 9 in fp32 | 94.50%, mean of 2 runs" in rows[0]
    seconds = [row.split("|")[5].strip() for row in rows]
    assert seconds == ["1.25 on this card", "3.00 on this card", "4.00"]
    cards = drawn.call_args.args[1]
    names = [row.name for alike in cards.values() for row in alike]
    assert names == ["fast", "fast --no-fused", "fast --compile"] and len(cards) == 2
    assert figures.read(standings.FIGURES)["measured"][0]["seeds"] == [0, 1]


def test_a_race_with_the_peers_becomes_a_column(clone, capsys):
    path = clone / "peers.jsonl"
    standings.FIGURES.write_text(json.dumps(figures.read(standings.FIGURES) | {"measured": []}))
    race = {"format": 1, "device": "Chip 9", "precision": "bf16", "train_examples": 50_000}
    race |= {"changes": {}, "compiled": False}
    race |= {"step_seconds": {"fast": [100, 100, 200], "airbench94": [300, 400, 400]}}
    for unfit in ({"train_examples": 128}, {"changes": {"epochs": 1.0}}):
        append_result(path, race | unfit)
    assert exit_status(lambda: standings.draw(["--add", str(path)])) == 2
    one_line(capsys, "no timing beside the peers")
    append_result(path, race | {"step_seconds": {"fast": [1]}})  # the later one replaces it
    append_result(path, race)
    standings.draw(["--add", str(path)])
    rows = [row.split("|") for row in (clone / "README.md").read_text().splitlines()]
    last = {row[1].strip(): row[-2].strip() for row in rows if len(row) > 6}
    assert last["system"] == "our timing: Chip 9, bf16"
    assert (last["`fast`"], last["hiverge"]) == ("100.00 s", "")
    assert last["airbench94"] == "7 min, 3.00x (2.00 to 4.00)"


@pytest.mark.cifar
def test_the_table_knows_the_real_set(cifar):
    assert sc.identify(cifar, sc.settings()).fingerprint == CIFAR10_HASH
