"""A table of pixels, as people save it, gives the images of a clean one or names its fault."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

import speedy_cifar as sc
from tests.datasets import arrays, write_folders

X, Y = arrays(40, (12, 12), 4)
ROWS = X.reshape(40, 144)
NAMES = np.array(["cat", "dog", "hen", "émeu"])


def frame(pixels=ROWS, labels=Y):
    return pd.DataFrame(pixels).add_prefix("p").assign(label=labels)


def pairs(path, **options):
    data = sc.load_data(path, **options)
    images, labels = torch.cat(data[0:4:2]), torch.cat(data[1:4:2])
    return {x.numpy().tobytes(): data.classes[y] for x, y in zip(images, labels, strict=True)}


def expected(labels=Y):
    return {x.tobytes(): str(y) for x, y in zip(X, labels, strict=True)}


def as_r_saves(path, **options):
    table = pd.DataFrame(np.c_[Y, ROWS], range(1, 41), [f"V{i}" for i in range(1, 146)])
    table.to_csv(path, quoting=2, **options)


def by_row_and_column(path):
    names = [f"{row}x{column}" for row in range(1, 13) for column in range(1, 13)]
    table = pd.DataFrame(ROWS, columns=names).assign(label=Y)
    table[sorted(table)].to_csv(path, index=False)


WAYS = {
    "pandas.csv": lambda path: frame().to_csv(path),
    "pandas-unnamed.csv": lambda path: pd.DataFrame(np.c_[Y, ROWS]).to_csv(path),
    "write.csv": as_r_saves,
    "write-table.txt": lambda path: as_r_saves(path, sep=" ", index_label=False),
    "savetxt.txt": lambda path: np.savetxt(path, np.c_[Y, ROWS]),
    "savetxt-last.csv": lambda path: np.savetxt(path, np.c_[ROWS / 255, Y], delimiter=","),
    "savetxt-headed.txt": lambda path: np.savetxt(path, frame(), header=" ".join(frame())),
    "german.csv": lambda path: frame(ROWS / 255).to_csv(path, sep=";", decimal=","),
    "german.tsv": lambda path: frame(ROWS / 255).to_csv(path, sep="\t", decimal=",", index=False),
    "excel.csv": lambda path: frame().to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "unicode.txt": lambda path: frame().to_csv(path, sep="\t", encoding="utf-16", index=False),
    "sorted.csv": lambda path: frame()[sorted(frame())].to_csv(path, index=False),
    "sorted-twice.csv": by_row_and_column,
    "flat.npz": lambda path: np.savez(path, x=ROWS, y=Y),
    "flat.mat": lambda path: scipy.io.savemat(path, {"X": ROWS, "Y": Y[:, None]}),
}


@pytest.mark.parametrize("name", WAYS)
def test_it_gives_the_same_images_however_it_was_saved(tmp_path, name):
    WAYS[name](tmp_path / name)
    assert pairs(tmp_path / name) == expected()


def test_two_spellings_of_an_accent_are_one_class(tmp_path):
    forms = ["NFC", "NFD"] * 20
    frame(labels=[*map(unicodedata.normalize, forms, NAMES[Y])]).to_csv(tmp_path / "set.csv")
    assert pairs(tmp_path / "set.csv") == expected(NAMES[Y])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_name_with_many_accents_keeps_them(tmp_path, encoding):
    names = np.array(["Raë Bägî-Geçfübâ", "dog"])[Y % 2]
    frame(labels=names).to_csv(tmp_path / "set.csv", encoding=encoding)
    assert pairs(tmp_path / "set.csv") == expected(names)


def test_labels_chooses_a_column_or_is_refused(tmp_path):
    frame().assign(kind=NAMES[Y // 2]).to_csv(path := tmp_path / "set.csv")
    assert pairs(path, labels="kind") == expected(NAMES[Y // 2])
    with pytest.raises(sc.BadInput, match="breed"):
        sc.load_data(path, labels="breed")


@pytest.mark.parametrize(
    "table, cause",
    [
        (frame(labels=["Cat", *NAMES[Y[1:]]]), "Cat"),
        (frame(np.where(ROWS == ROWS[3, 5], np.nan, ROWS)), "missing"),
        (frame(ROWS[:, :130]), "no square"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, table, cause):
    table.to_csv(tmp_path / "set.csv", index=False)
    with pytest.raises(sc.BadInput, match=cause):
        sc.load_data(tmp_path / "set.csv")


def test_a_row_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "set.csv").write_text("1," * 2_000_000 + "0\n")
    with pytest.raises(sc.BadInput, match="over 1,000,000 cells"):
        sc.load_data(path)


@pytest.mark.parametrize("labels", [Y, NAMES[Y]])
@pytest.mark.parametrize("name, how", [("Total", "sum"), ("合計", "sum"), ("Average", "mean")])
def test_a_row_of_totals_is_no_image(tmp_path, capsys, labels, name, how):
    table = frame(labels=labels).astype(object)
    table.loc[40] = [*table.iloc[:, :-1].agg(how), name]
    table.to_csv(tmp_path / "set.csv", index=False)
    assert pairs(tmp_path / "set.csv") == expected(labels)
    assert "totals or means, as on line 42" in capsys.readouterr().err


@pytest.mark.parametrize("mark, delimiter", [(",", ","), (",", "\t"), (".", ";")])
def test_thousands_separators_are_no_decimal_marks(tmp_path, mark, delimiter):
    deep = frame(16 * ROWS.astype(int))
    deep.to_csv(tmp_path / "plain.csv", index=False)
    marked = deep.map(lambda number: f"{number:,}".replace(",", mark))
    marked.to_csv(tmp_path / "marked.csv", index=False, sep=delimiter)
    assert pairs(tmp_path / "marked.csv") == pairs(tmp_path / "plain.csv")


@pytest.mark.parametrize("mark", ",.")
def test_three_decimals_are_no_thousands(tmp_path, mark):
    table = frame(1 + ROWS / 4)
    table.to_csv(tmp_path / "set.csv", index=False, sep=";", decimal=mark, float_format="%.3f")
    assert sc.load_data(tmp_path / "set.csv").levels[1] < 300


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("rows", [range(40), range(500, 540), range(120, 0, -3)])
def test_row_numbers_are_neither_pixels_nor_labels(tmp_path, header, rows):
    table = frame(labels=NAMES[Y]).rename(columns={"label": "kind"}).set_axis(rows)
    table.to_csv(path := tmp_path / "set.csv", header=header, index_label="Nr")
    assert pairs(path) == expected(NAMES[Y])
    table.drop(columns="kind").to_csv(path, header=header, index_label="Nr")
    with pytest.raises(sc.BadInput, match="label"):
        sc.load_data(path)


@pytest.mark.parametrize("columns", [slice(None), slice(None, None, -1)])
def test_a_quoted_label_may_have_a_line_break(tmp_path, columns):
    labels = np.array(["big\ncat", "dog", "hen\n\nor cock", "émeu"])[Y]
    frame(labels=labels).iloc[:, columns].to_csv(tmp_path / "set.csv", index=False)
    assert pairs(tmp_path / "set.csv") == expected(labels)
    write_folders(tmp_path / "files", X, [0] * 40, ["images"])
    table = pd.DataFrame({"file": [f"{i}.png" for i in range(40)], "label": labels})
    table.iloc[:, columns].to_csv(tmp_path / "files/labels.csv", index=False)
    assert pairs(tmp_path / "files") == expected(labels)
