"""A table of pixels, as people save it, gives the images of a clean one or names its fault."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

import speedy_cifar as sc
from tests.datasets import arrays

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
