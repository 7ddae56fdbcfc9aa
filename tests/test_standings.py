"""The README's picture."""

import pytest
from PIL import Image

import main
from lab import cost, standings

PAGE = f"""Text above.

{standings.HEADING}
|---|---|---|---|---|
| `fast --epochs 0.1` | ours | 71.25%, 2 runs | 0.001 | not yet measured |
| a peer | theirs | about 94% | 0.36 | 3.83; compiled 3.09 |

| another | table |
"""


def test_ours_stand_at_their_estimate_and_peers_at_their_best_time():
    ours, peer = standings.standings(PAGE)
    seconds = cost.estimate(main.settings("fast", epochs=0.1))
    assert ours == ("fast --epochs 0.1", 71.25, pytest.approx(seconds), True)
    assert peer == ("a peer", 94, 3.09, False)


def test_estimates_and_measurements_are_told_apart():
    rows = [standings.Standing("a", 94.1, 2.0, True), standings.Standing("b", 94.2, 3.0, False)]
    (ax,) = standings.picture(rows).axes
    (ours, peers), labels = ax.get_legend_handles_labels()
    assert [list(line.get_xdata()) for line in (ours, peers)] == [[2.0], [3.0]]
    assert ours.get_marker() != peers.get_marker() and ours.get_color() != peers.get_color()
    assert "ESTIMATED" in labels[0] and "their figures" in labels[1]


def test_the_file_of_figures_has_every_recipe_and_is_drawn(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(cost, "estimate", lambda h: asked.append(h) or len(asked))
    standings.draw(["--out", str(tmp_path / "picture.png")])
    assert all(main.settings(recipe) in asked for recipe in main.RECIPES)
    assert Image.open(tmp_path / "picture.png").width > 600


def test_the_readme_has_the_table_of_the_figures_and_gets_it_again(tmp_path, monkeypatch):
    readme = (standings.ROOT / "README.md").read_text()
    assert standings.table(standings.read_figures(standings.FIGURES)) in readme
    (tmp_path / "docs/images").mkdir(parents=True)
    (tmp_path / "README.md").write_text(readme.replace("| ours |", "| stale |"))
    monkeypatch.setattr(standings, "ROOT", tmp_path)
    monkeypatch.setattr(cost, "estimate", lambda h: 2)
    standings.draw([])
    assert (tmp_path / "README.md").read_text() == readme
    assert (tmp_path / "docs/images/standings.png").exists()
