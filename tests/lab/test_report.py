import base64
import csv
import io
import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import speedy_cifar as sc
from lab import dynamics, report, sweep
from speedy_cifar.command import exit_status, main
from speedy_cifar.lab.exports import as_csv, as_latex, one_number_a_cell
from speedy_cifar.lab.plots import compare
from speedy_cifar.runs.records import CIFAR10_HASH, append_result
from tests.helpers import FLAGS, SCRIPT, files, full_disk, one_line, train

NASTY = ["<script>alert(1)</script>", r"$\frac{$", "猫 & dog", "a\x01b", *"efghij"]


def page(folder):
    report.report([str(folder)])
    html = (folder / "report.html").read_text()
    plots = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', html)]
    return html, [" ".join(ElementTree.fromstring(svg).itertext()) for svg in plots]


@pytest.mark.slow
def test_a_full_folder_where_user_text_stays_text(tiny, tmp_path):
    path = tmp_path / "<b>mine.npz"
    np.savez(path, x=tiny.train_images.numpy(), y=tiny.train_labels.numpy(), classes=NASTY)
    usual = ["--data", str(path), "--out", str(tmp_path), "--set", "width=4", "batch_size=16"]
    dynamics.record_run([*usual, "epochs=2"])
    for question in (
        "compare --b tta=1",
        "ablate --tricks tta",
        "exchange --epochs 0.3 0.6 1",
        "search --space tta=1,6 --trials 2",
        "search --space tta=1,6 --trials 2 --finalists 1 --front seconds",
    ):
        sweep.sweep([*question.split(), "--runs", "2", *usual, "epochs=1", "validation=0.5"])
    html, plots = page(tmp_path)
    assert len(plots) == 3 + 2 + 7 + 8 and "Left out" not in html
    assert sum("simulated A100 seconds" in text for text in (html, *plots)) == 3
    exported = Counter(path.suffix for path in (tmp_path / "report").iterdir())
    assert exported == {".pdf": len(plots), ".csv": 7, ".tex": 7}
    assert all(path.read_bytes()[:5] == b"%PDF-" for path in tmp_path.glob("report/*.pdf"))
    assert "&lt;b&gt;mine" in html and not re.search("<b>|<script|https?:", html)
    assert any(all(name[:8] in plot for name in NASTY[:3]) for plot in plots)


def test_each_recipe_is_held_to_its_own_target(tiny, tmp_path):
    on_cifar10 = {"data_hash": CIFAR10_HASH}
    for recipe in ("fast", "95"):
        for seed in range(2):
            append_result(
                tmp_path / "results.jsonl", train(tiny, recipe, seed=seed)[1] | on_cifar10
            )
    html, plots = page(tmp_path)
    assert re.findall(r"<td>(\d+)%</td><td>\d</td></tr>", html) == ["94", "95"]
    assert "pass 94% or 95%?" in html and re.findall(r"(\d+)%(?! interval)", plots[0]) == [
        "94",
        "95",
    ]


def test_little_recorded_gives_a_short_page(tiny, tmp_path):
    assert "Nothing is recorded" in page(tmp_path)[0]
    net, record = train(tiny)
    append_result(tmp_path / "results.jsonl", record)
    assert len(page(tmp_path)[1]) == 2
    assert "Do the runs pass" not in page(tmp_path)[0]
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    (tmp_path / "ablate-1.json").write_text("{")
    html, plots = page(tmp_path)
    assert len(plots) == 3 and "ablate-1.json" in html


def test_a_comparisons_figure_names_its_arms():
    def labels(*arms):
        sides = [{"settings": arm, "accuracies": [0.9]} for arm in arms]
        (ax,) = compare({"sides": sides}).axes
        return [tick.get_text() for tick in ax.get_yticklabels()]

    assert labels({}, {"cutmix": 0}) == ["defaults", "cutmix=0"]
    shared = {"batch_size": 128, "label_smoothing": 0.1}
    assert len(set(labels(shared | {"width": 8}, shared | {"width": 16}))) == 2


ROWS = [["arm", "gap"], [r"[a_b] \input{x} 5% & $#~^", "-0.50 (-1.00 to +0.10)"], ["=1+1", "-1+A1"]]


def test_names_stay_text_in_csv():
    _, *rows = csv.reader(as_csv(ROWS).decode("utf-8-sig").splitlines())
    assert [rows[0][0], rows[1]] == [ROWS[1][0], ["'=1+1", "'-1+A1"]]


def test_a_csv_has_one_number_in_a_cell():
    rows = [
        ["settings", "accuracy (95% interval)", "PFLOP", "gap in points (95% interval)"],
        ["1.5", "94.10% (94.00% to 94.20%)", "1e-05", ""],
        ["b", "93.60% (all runs tie)", "0.3", "-0.50 (-1.00 to +0.10)"],
        ["c", "1 of 2 diverged", "", ""],
    ]
    table = (
        pd.read_csv(io.BytesIO(as_csv(one_number_a_cell(rows))), index_col=0)
        .astype(object)
        .fillna(0)
    )
    assert table.loc["1.5"].tolist() == [94.1, 94.0, 94.2, 0, 1e-05, 0, 0, 0]
    assert table.loc["b"].tolist() == [93.6, 0, 0, 0, 0.3, -0.5, -1.0, 0.1]
    assert table.loc["c", "accuracy (%), note"] == "1 of 2 diverged"


def test_latex_has_true_minus_signs_but_keeps_hyphens():
    table = as_latex([["resnet-18", "-0.50 (-1.00 to +0.10)", "1e-05"]]).decode()
    assert "resnet-{}18 & $-$0.50 ($-$1.00 to +0.10) & 1e$-$05" in table


def test_a_comparison_shows_tied_runs_apart_and_each_mean_with_its_interval():
    scores = [0.5, 0.5, 0.5, 0.6]
    (ax,) = compare({"sides": [{"settings": {}, "accuracies": scores}]}).axes
    assert len({tuple(point) for point in ax.lines[0].get_xydata()}) == 4
    mean, _, (bar,) = ax.containers[0]
    low, high = stats.t.interval(0.95, 3, 52.5, 100 * stats.sem(scores))
    assert [*mean.get_xdata(), *bar.get_segments()[0][:, 0]] == pytest.approx([52.5, low, high])


def test_names_stay_text_in_latex():
    expected = r"{[}a\_b] \textbackslash{}input\{x\} 5\% \& \$\#\textasciitilde{}"
    assert expected in as_latex(ROWS).decode()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_table_compiles(tmp_path):
    (tmp_path / "table.tex").write_bytes(as_latex(ROWS))
    paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("*.pdf"))


def test_escape_codes_in_a_path_reach_no_terminal_page_or_table(tiny_file, tmp_path, capsys):
    path = shutil.copy(tiny_file, tmp_path / "\x1b[2Jset.npz")
    usual = ["--data", str(path), "--out", str(out := tmp_path / "\x1b]0;runs\x07")]
    assert main([*usual, *FLAGS, "--save", str(out / "net.pt")]) == 0
    assert main([*usual, "--load", str(out / "net.pt")]) == 0
    assert main([*usual, *FLAGS, "--resume"]) == 0 and main(["--data", f"{path}.gone"]) == 2
    small = "--runs 2 --set width=4 epochs=1 --b tta=1 --names \x1b[31mred plain"
    sweep.sweep(["compare", *usual, *small.split()])
    report.report([str(out)])
    files = [out / "report.html", *out.glob("report/*.csv"), *out.glob("report/*.tex")]
    texts = [*capsys.readouterr(), *(file.read_text() for file in files)]
    assert len(files) > 3 and not any("\x1b" in text for text in texts)
    assert "\\x1b[2Jset.npz" in texts[0] and "\\x1b[2Jset.npz" in texts[2]


@pytest.mark.filterwarnings("error:constrained_layout")
def test_many_settings_leave_the_curves_their_axes_and_the_best_their_names(tiny, tmp_path):
    run = train(tiny, eval_every=1)[1]
    for i in range(40):
        changes = {"hyp": run["hyp"] | {"lr": 1.0 + i}, "accuracy": i / 40}
        append_result(tmp_path / "results.jsonl", run | changes)
    html, (dots, curves, _) = page(tmp_path)
    assert html.count("<td>1</td>") == 40 and "the 30 most accurate" in html
    assert re.findall(r"#(\d+)", dots) == [str(i) for i in range(11, 41)]
    assert (
        re.findall(r"#(\d+)", curves) == [str(i) for i in range(33, 41)] and "22 others" in curves
    )


def test_runs_of_unknown_code_stay_apart(tiny, tmp_path):
    for seed in range(2):
        append_result(tmp_path / "results.jsonl", train(tiny, script=vars(SCRIPT), seed=seed)[1])
    assert page(tmp_path)[0].count("<td>1</td>") == 2


def test_a_sweeps_runs_are_shown_until_it_has_an_answer(tiny_file, tmp_path, patch, capsys):
    def train_and_look(*arguments, **options):
        pages.append(page(tmp_path)[0])
        return real(*arguments, **options)

    real, pages = sc.train, []
    patch("train", train_and_look)
    words = "compare --b lr=0.1 --names 基线 new --runs 2 --set width=4 epochs=0.5".split()
    sweep.sweep([*words, "--data", tiny_file, "--out", str(tmp_path)])
    assert "unfinished sweeps" in pages[-1] and "<td>2</td>" in pages[-1]
    assert "unfinished sweeps" not in page(tmp_path)[0]
    assert "lacks 基线" in capsys.readouterr().err


def test_a_failed_write_keeps_the_old_report(tmp_path, monkeypatch, capsys):
    report.report([str(tmp_path)])
    before = files(tmp_path)
    full_disk(monkeypatch)
    assert exit_status(lambda: report.report([str(tmp_path)])) == 1
    one_line(capsys, "report.html")
    assert files(tmp_path) == before
