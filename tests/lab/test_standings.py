"""The README's table and picture, and the table of CPUs."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import speedy_cifar as sc
from lab import standings
from speedy_cifar.command import exit_status
from speedy_cifar.lab import figures, simulated
from speedy_cifar.lab.figures import PUBLISHED, SIMULATED, Row
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.records import CIFAR10_HASH, append_result
from tests.helpers import one_line, train

PAGES = "README.md", "docs/results.md"
FEW = {
    "format": 1,
    "ours": [{"command": "fast", "accuracies": [94, 94.2], "pflop": 0.2, "simulated": 1.5}],
    "measured": [],
    "peers": [{"name": "airbench94", "accuracy": "94%, 9 runs", "pflop": "0.36", "seconds": 3.83}],
    "races": [],
}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    for page in PAGES:
        shutil.copy(standings.ROOT / page, tmp_path / page)
    monkeypatch.setattr(standings, "FIGURES", Path(shutil.copy(standings.FIGURES, tmp_path)))
    monkeypatch.setattr(standings, "ROOT", tmp_path)
    return tmp_path


def table_in(page, first):
    """Its rows by their first cell, and their cells by their headings."""
    text = f"| {first} |" + page.read_text().partition(f"| {first} |")[2].partition("\n\n")[0]
    heads, _, *body = ([cell.strip() for cell in row.split("|")[1:-1]] for row in text.split("\n"))
    return {row[0]: dict(zip(heads[1:], row[1:], strict=True)) for row in body}


def test_the_picture_tells_estimates_from_measurements():
    rows = [
        Row("`a`", "94.10%, 2 runs", "0.2", {SIMULATED: 2.0, "our Card 9": 1.0}),
        Row("b", "94.20%", "", {SIMULATED: 3.5, PUBLISHED: 3.0}),
    ]
    (ax,) = standings.picture(rows).axes
    lines, labels = ax.get_legend_handles_labels()
    assert labels == [SIMULATED, PUBLISHED, "our Card 9"]
    assert [line.get_xydata().tolist() for line in lines] == [
        [[2.0, 0], [3.5, 1]],
        [[3.0, 1]],
        [[1.0, 0]],
    ]
    assert len({line.get_marker() for line in lines}) == 3
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a, 94.10%", "b, 94.20%"]


def test_the_pages_have_the_tables_of_the_figures_and_get_them_again(clone):
    before = {page: (clone / page).read_text() for page in PAGES}
    for page, text in before.items():
        (clone / page).write_text(text.replace("|---|\n| `python", "|---|\n| stale", 1))
    assert (clone / "README.md").read_text() != before["README.md"]
    standings.draw([])
    assert {page: (clone / page).read_text() for page in PAGES} == before
    assert Image.open(clone / "docs/images/standings.png").width > 600


def test_every_recipe_is_simulated_and_each_script_alone_too(clone, monkeypatch):
    def estimate(script, h, alone):
        asked.append(h)
        return {"seconds": h["epochs"] + alone, "flops": 2e15}

    asked = []
    monkeypatch.setattr(simulated, "estimate", estimate)
    standings.draw(["--simulate"])
    assert all(sc.settings(recipe) in asked for recipe in RECIPES)
    table, epochs = table_in(clone / "README.md", "system"), sc.settings("fast")["epochs"]
    assert table["`python fast.py`"][f"seconds, {SIMULATED}"] == f"{epochs:.2f}"
    assert table["`fast.py` alone"][f"seconds, {SIMULATED}"] == f"{epochs + 1:.2f}"
    assert table["`--recipe 95`"]["PFLOP"] == "2.0"


def test_a_gpus_figures_become_a_column(clone, tiny, capsys):
    h, path = sc.settings("fast"), clone / "figures.jsonl"
    standings.FIGURES.write_text(json.dumps(FEW))
    run = train(tiny)[1] | {"hyp": h, "device": "Card 9", "data_hash": CIFAR10_HASH}
    run |= {"eval_seconds": 0.5}
    typed = {"format": 1, "data": "CIFAR-10", "device": "Card 9", "precision": "fp16", "torch": "2"}
    typed |= {"part": "fast alone", "seed": 0, "accuracy": 0.9, "seconds": 6.0}
    append_result(path, {"format": 1, "part": "tests", "outcome": "done"})
    for unfit in ({"device": "cpu"}, {"data_hash": "noise"}, {"hyp": h | {"graphs": False}}):
        append_result(path, run | unfit)
    for unfit in ({"data": "noise"}, {"set": ["epochs=1"]}):
        append_result(path, typed | unfit)
    assert exit_status(lambda: standings.draw(["--add", str(path)])) == 2
    one_line(capsys, "no GPU run")

    for changes in (
        {"seed": 7, "train_seconds": 50.0, "source_hash": "older"},
        {"seed": 0, "train_seconds": 1.0, "accuracy": 0.94},
        {"seed": 1, "train_seconds": 1.5, "accuracy": 0.95},
        {"seed": 2, "train_seconds": 1.25, "accuracy": 0.96},
        {"train_seconds": 3.0, "hyp": h | {"fused": False}},
        {"train_seconds": 4.0, "compiled": True, "device": "Card 10"},
    ):
        append_result(path, run | changes)
    append_result(path, typed)
    append_result(path, typed | {"part": "airbench94", "seconds": 7.0})
    for _ in range(2):
        standings.draw(["--add", str(path)])
    table = table_in(clone / "README.md", "system")
    assert {name: row["seconds, our Card 9"] for name, row in table.items()} == {
        "`python fast.py`": "1.75",
        "`fast.py` alone": "6.00",
        "`python fast.py --no-fused`": "3.50",
        "`python fast.py --compile`": "",
        "airbench94": "7.00",
    }
    assert table["`python fast.py --compile`"]["seconds, our Card 10"] == "4.50"
    assert table["`python fast.py`"]["accuracy"] == "95.00%, 3 runs"  # the longer series
    assert figures.read(standings.FIGURES)["measured"][0]["seeds"] == [0, 1, 2]


def test_a_race_with_the_peers_becomes_a_column(clone, capsys):
    path = clone / "peers.jsonl"
    standings.FIGURES.write_text(json.dumps(FEW))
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
    assert table_in(clone / "docs/results.md", "training steps of") == {
        "fast": {"Chip 9, bf16": "100.00 s"},
        "airbench94": {"Chip 9, bf16": "7 min, 3.00x (2.00 to 4.00)"},
    }


@pytest.mark.cifar
def test_the_table_knows_the_real_set(cifar):
    assert sc.identify(cifar, sc.settings()).fingerprint == CIFAR10_HASH
