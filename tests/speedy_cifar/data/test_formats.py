"""The same images give the same run in every format."""

import gzip
import shutil
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets, transforms

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.sets import Request
from tests.datasets import arrays, write_folders, write_parquet
from tests.helpers import one_line, train

X, Y = arrays(50, (12, 12, 3))
PARTS = {"train": slice(0, 40), "test": slice(40, 50)}


def parquet(root):
    for shard, rows in enumerate((slice(0, 25), slice(25, 40))):
        write_parquet(root / f"plain_text/train-0000{shard}-of-00002.parquet", X[rows], Y[rows])
    write_parquet(root / "plain_text/validation-00000-of-00001.parquet", X[40:], Y[40:])
    write_parquet(root / "plain_text/test-00000-of-00001.parquet", X[:5], [-1] * 5)


def parquet_in_split_folders(root):
    for split, rows in PARTS.items():
        write_parquet(root / f"default/{split}/0000.parquet", X[rows], Y[rows])


def write_idx(path, array):
    head = [{1: 0x800, 4: 0xC00}[array.itemsize] + array.ndim, *array.shape]
    raw = np.array(head, ">u4").tobytes() + array.tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


def idx(root):
    for split, rows in zip(("train", "t10k"), PARTS.values(), strict=True):
        for name, array in (("images-idx4", X[rows]), ("labels-idx1", Y[rows].astype(np.uint8))):
            write_idx(root / f"{split}-{name}-ubyte.gz", array)
            if split == "train":
                write_idx(root / f"{split}-{name}.ubyte", array)


def npy_pairs(root):
    for split, rows in PARTS.items():
        np.save(root / f"X_{split}.npy", X[rows])
        np.save(root / f"mine_{split}_labels.npy", Y[rows])


def npy_in_split_folders(root):
    for split, rows in PARTS.items():
        (root / split).mkdir()
        np.save(root / split / "images.npy", X[rows] / 255)
        np.save(root / split / "labels.npy", Y[rows])


def npz_for_each_split(root):
    for split, rows in PARTS.items():
        np.savez(root / f"set_{split}.npz", images=X[rows], labels=Y[rows])


def npz_for_each_array(root):
    for split, rows in PARTS.items():
        np.savez(root / f"k-{split}-imgs.npz", X[rows])
        np.savez(root / f"k-{split}-labels.npz", Y[rows])


def svhn(root):
    for split, rows in (PARTS | {"extra": slice(0, 7)}).items():
        labels = np.where(Y[rows] == 0, 10, Y[rows])[:, None]
        scipy.io.savemat(
            root / f"{split}_32x32.mat", {"X": np.moveaxis(X[rows], 0, -1), "y": labels}
        )


def loose(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{i}.png")


def table_for_each_split(root):
    for split, rows in PARTS.items():
        loose(root / f"{split}_images", X[rows])  # the names repeat from split to split
        lines = [f"{i},{label}\n" for i, label in enumerate(Y[rows])]
        (root / f"{split}Labels.csv").write_text("id,label\n" + "".join(lines))
    (root / "sampleSubmission.csv").write_text("id,label\n0,7\n1,7\n")


def table_with_splits(root):
    loose(root / "images", X)
    lines = [
        f"{i},images/{i}.png,12,{'train' if i < 40 else 'test'},{y}\n" for i, y in enumerate(Y)
    ]
    (root / "labels.csv").write_text(",file,side,split,class\n" + "".join(lines[::-1]))


def table_over_several_folders(root):
    for i, image in enumerate(X):
        (folder := root / f"images_part_{i % 2}").mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"scan{i}.png")
    lines = [f"scan{i};{y};{'Training' if i < 40 else 'val'}\n" for i, y in enumerate(Y)]
    (root / "metadata.csv").write_text("image_id;dx;set\n" + "".join(lines))


def tiny_imagenet(root):
    for label in range(10):
        loose(root / f"train/{label}/images", X[:40][Y[:40] == label])
    loose(root / "val/images", X[40:])
    loose(root / "test/images", X[:3])
    lines = [f"{i}.png\t{label}\t0\t1\t9\t9\n" for i, label in enumerate(Y[40:])]
    (root / "val/val_annotations.txt").write_text("".join(lines))
    (root / "words.txt").write_text("n01\tgoldfish, Carassius auratus\n")


def zip_for_each_split(root):
    for split, rows in PARTS.items():
        shutil.make_archive(root / split, "zip", write_folders(root / split, X[rows], Y[rows]))
        shutil.rmtree(root / split)


def hdf5(root):
    for split, rows in PARTS.items():
        with h5py.File(root / f"{split}_things.h5", "w") as file:
            file[f"{split}_set_x"], file[f"{split}_set_y"] = X[rows], Y[rows]
            file["list_classes"], file["year"] = list("0123456789"), 2020


def hdf5_in_groups(root):
    with h5py.File(root / "set.hdf5", "w") as file:
        for split, rows in PARTS.items():
            file[f"{split}/images"], file[f"{split}/labels"] = X[rows], Y[rows]


def qmnist(root):
    for split, rows in PARTS.items():
        write_idx(root / f"qmnist-{split}-images-idx4-ubyte.gz", X[rows])
        facts = np.column_stack([Y[rows], X[rows, :7, 0, 0]]).astype(">i4")
        write_idx(root / f"qmnist-{split}-labels-idx2-int.gz", facts)


WRITERS = [
    hdf5,
    hdf5_in_groups,
    qmnist,
    parquet,
    parquet_in_split_folders,
    idx,
    npy_pairs,
    npy_in_split_folders,
    npz_for_each_split,
    npz_for_each_array,
    svhn,
    table_for_each_split,
    table_with_splits,
    table_over_several_folders,
    tiny_imagenet,
    zip_for_each_split,
]


def facts(data):
    """A run depends on nothing else."""
    return sc.identify(data, sc.settings()).id


EXPECTED = make_data(X[:40], Y[:40], X[40:], Y[40:])


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_gives_the_same_set_loose_or_zipped(tmp_path, write):
    (root := tmp_path / "set").mkdir()
    write(root)
    assert facts(sc.load_data(root)) == facts(EXPECTED)
    if write is not zip_for_each_split:
        assert facts(sc.load_data(shutil.make_archive(root, "zip", root))) == facts(EXPECTED)


@pytest.mark.parametrize("write", [parquet, svhn, table_with_splits])
def test_and_so_the_same_run_resized_too(tmp_path, write):
    write(tmp_path)
    expected = make_data(X[:40], Y[:40], X[40:], Y[40:], request=Request((10, 10)))
    ours, theirs = (train(data)[0].state_dict() for data in (sc.load_data(tmp_path, 10), expected))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_one_parquet_file_with_its_class_names(tmp_path):
    names = list("jihgfedcba")
    write_parquet(path := tmp_path / "test-0.parquet", X, Y, names, column="fine_label")
    data = sc.load_data(path)
    assert data.classes == names and len(data.train_labels) == 40
    assert train(path)[1]["scored_ids"] == train((X, Y))[1]["scored_ids"]


def pixel_rows(form, x, y, split):
    flat = x.reshape(len(x), -1).tolist()
    names = [f"px{i}" for i in range(len(flat[0]))]
    if form == "one cell":
        rows = [[n, " ".join(map(str, row)), split] for n, row in zip(y, flat, strict=True)]
        return [["emotion", "pixels", "Usage"], *rows]
    rows = [[*row, n] if "last" in form else [n, *row] for n, row in zip(y, flat, strict=True)]
    return [[*names, "label"] if "last" in form else ["label", *names]] * ("headed" in form) + rows


@pytest.mark.parametrize("form", ["headed", "headed last", "first", "last", "one cell"])
@pytest.mark.parametrize("colours", ["grey", "mixed", "planes"])
def test_a_table_of_pixels(tmp_path, form, colours):
    x = (X // 16).cumsum(1).astype(np.uint8) + np.uint8([0, 30, 60])  # smoother than noise
    x = x[..., 0] if colours == "grey" else x
    for split, rows in PARTS.items():
        saved = x[rows].transpose(0, 3, 1, 2) if colours == "planes" else x[rows]
        saved = saved.copy()
        saved.reshape(len(saved), -1)[:, [0, -1]] = 0  # the corners are black
        lines = [",".join(map(str, row)) for row in pixel_rows(form, saved, Y[rows], split)]
        (tmp_path / f"signs_{split}.csv").write_text("\n".join(lines))
    (tmp_path / "sample_submission.csv").write_text("id,label\n1,0\n2,0\n")
    x.reshape(50, -1)[:, [0, -1]] = 0
    assert facts(sc.load_data(tmp_path)) == facts(make_data(x[:40], Y[:40], x[40:], Y[40:]))


def test_stl10_and_emnist_are_stored_by_columns(tmp_path):
    (tmp_path / "stl").mkdir()
    x, y = arrays(4, (96, 96, 3), 2)
    x.transpose(0, 3, 2, 1).tofile(tmp_path / "stl/train_X.bin")
    np.uint8(y + 1).tofile(tmp_path / "stl/train_y.bin")
    (tmp_path / "stl/unlabeled_X.bin").write_bytes(b"never read")
    assert facts(sc.load_data(tmp_path / "stl")) == facts(make_data(x, y + 1))
    x = x[:, :28, :28, 0]
    write_idx(tmp_path / "emnist-digits-train-images-idx3-ubyte.gz", x.swapaxes(1, 2))
    write_idx(tmp_path / "emnist-digits-train-labels-idx1-ubyte.gz", np.uint8(y))
    shutil.rmtree(tmp_path / "stl")
    assert facts(sc.load_data(tmp_path)) == facts(make_data(x, y))


@pytest.mark.parametrize("first, count", [(0, 15), (1, 14), (0, 11)])
def test_ten_is_zero_only_in_svhn(tmp_path, first, count):
    y = first + np.arange(40) % count
    for split, labels in (("train", y), ("test", np.array([10, 1]))):
        content = {"X": np.moveaxis(X[: len(labels)], 0, -1), "y": labels[:, None]}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", content)
    data = sc.load_data(tmp_path)
    assert len(data.classes) == count and data.classes[data.test_labels[0]] == "10"


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def no_bytes(path):
    table = pq.read_table(path).to_pylist()
    for row in (1, 3):
        table[row]["img"]["bytes"] = None
    pq.write_table(pa.Table.from_pylist(table), path)


@pytest.mark.parametrize(
    "write, file, damage, words",
    [
        (parquet_in_split_folders, "default/test/0000.parquet", cut, []),
        (parquet_in_split_folders, "default/test/0000.parquet", no_bytes, ["row 1", "row 3"]),
        (idx, "t10k-images-idx4-ubyte.gz", cut, []),
        (npy_pairs, "X_test.npy", cut, []),
        (npz_for_each_split, "set_test.npz", cut, []),
        (svhn, "test_32x32.mat", cut, []),
    ],
)
def test_a_damaged_file_is_named(tmp_path, capsys, write, file, damage, words):
    write(tmp_path)
    damage(tmp_path / file)
    assert main(["--data", str(tmp_path)]) == 2
    one_line(capsys, file, *words)


@pytest.mark.parametrize("write", [parquet, idx, npz_for_each_split, svhn])
def test_too_many_images_are_refused_from_the_headers(tmp_path, patch, write):
    write(tmp_path)
    patch("MAX_IMAGES", 45)
    patch("assembled", lambda *_: pytest.fail("it was read"))
    with pytest.raises(sc.BadInput, match="at most 45"):
        sc.load_data(tmp_path)


def test_a_missing_library_is_named(tmp_path, monkeypatch, capsys):
    parquet(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert main(["--data", str(tmp_path)]) == 2
    assert "mend" not in one_line(capsys, "pip install pyarrow")


CLEAN = "id,label\n0,café\n1,dog\n2,dog\n3,café\n"


@pytest.mark.parametrize(
    "text, encoding",
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("sep=;\r" + CLEAN.replace(",", ";").replace("\n", ";;\r"), "cp1252"),
        (
            'My pets,\n,\n"ID" , Label\n000, "café"\n\n1.0,dog \n2.png,dog\n'
            "3,cafe\u0301\0\nTotal,\n",
            "utf-8",
        ),
        ("café 0.PNG\ndog 1.png\ndog 2.png\ncafé 3.png", "utf-8"),
        (",id,label\n0,3,café\n1,2,dog\n2,0,café\n3,1,dog\n", "utf-8"),
        ("path,café,dog\ntrain\\0.png,1,0\ntrain\\1.png,0,1\n2,0,1\n3,1.0,0\n", "utf-8"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    loose(tmp_path / "train", X[:4])
    loose(tmp_path / "test", X[4:9])
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    expected = make_data(X[:4], ["café", "dog", "dog", "café"])
    assert facts(sc.load_data(tmp_path)) == facts(expected)


@pytest.mark.parametrize(
    "text, words",
    [
        (CLEAN + "1,café\n", "line 6"),
        (CLEAN.replace("2,dog", "2,Dog"), "only by case"),
        ("id,age,kind\n0,4,a\n1,5,b\n", "age, kind"),
        ("id,label\n", "labels none of its images"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, capsys, text, words):
    loose(tmp_path / "train", X[:4])
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    assert main(["--data", str(tmp_path)]) == 2
    one_line(capsys, words)


def test_a_missing_training_image_is_not_replaced_by_a_test_image_of_its_name(tmp_path, capsys):
    loose(tmp_path / "train", X[:4])
    loose(tmp_path / "test", X[4:9])
    (tmp_path / "labels.csv").write_text(CLEAN + "4,dog\n", encoding="utf-8")
    (tmp_path / "test.csv").write_text("id,seen with\n0,dog\n1,dog\n")  # these are no labels
    data = sc.load_data(tmp_path)
    assert len(data.train_labels) + len(data.test_labels) == 4
    assert "as line 6" in capsys.readouterr().err


class Pairs(torch.utils.data.Dataset):
    def __init__(self, rows, convert):
        self.x, self.y, self.convert = X[rows], Y[rows], convert

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.convert(self.x[row]), torch.tensor(self.y[row])


@pytest.mark.parametrize("convert", [np.array, Image.fromarray, transforms.ToTensor()])
def test_a_dataset_or_a_pair_of_them(convert):
    pair = [Pairs(rows, convert) for rows in PARTS.values()]
    assert facts(sc.load_data(pair)) == facts(EXPECTED)
    ours, theirs = (train(data)[1] for data in (Pairs(slice(50), convert), (X, Y)))
    assert ours["logits"].equal(theirs["logits"]) and ours["scored_ids"] == theirs["scored_ids"]


@pytest.mark.parametrize("convert", [np.array, Image.fromarray])
@pytest.mark.parametrize("size", [0, 10])
def test_a_dataset_that_samples_keeps_each_image_with_its_label(convert, size):
    class Sampling(Pairs):
        rows = iter(np.random.default_rng(0).permutation(50))  # a second pass would find it empty

        def __getitem__(self, _):
            return super().__getitem__(next(self.rows))

    expected = make_data(X, Y, request=Request((size, size) if size else None))
    assert facts(sc.load_data(Sampling(slice(50), convert), size)) == facts(expected)


def test_torchvisions_dataset_brings_its_class_names(tmp_path):
    names = list("abcdefghij")
    folder = datasets.ImageFolder(write_folders(tmp_path, X, Y, names))
    assert facts(sc.load_data(folder)) == facts(sc.load_data(tmp_path))
    assert sc.load_data(torch.utils.data.Subset(folder, range(12))).classes == names


@pytest.mark.parametrize("data", [torch.utils.data.TensorDataset(torch.tensor(X)), 3, {"x": X}])
def test_what_is_no_dataset_of_pairs_is_one_line(data):
    with pytest.raises(sc.BadInput, match="Dataset"):
        sc.train(data)


@pytest.mark.parametrize("kind", ["link", "virtual"])
def test_an_hdf5_array_that_is_in_another_file_is_named_as_the_cause(tmp_path, kind):
    with h5py.File(path := tmp_path / "set.h5", "w") as file:
        file["labels"] = Y
        if kind == "link":
            file["images"] = h5py.ExternalLink("other.h5", "/images")
        else:  # this would be read as zeros
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource("other.h5", "images", X.shape)
            file.create_virtual_dataset("images", layout)
    with pytest.raises(sc.BadInput, match="'images' is an external link.*copy that array"):
        sc.load_data(path)


@pytest.mark.parametrize("form", ["demo", "arrays", "folders", "dataset"])
def test_a_size_that_cannot_fit_is_refused_before_any_image_is_converted(tmp_path, patch, form):
    sets = {"demo": "demo", "folders": write_folders(tmp_path, X, Y)}
    sets["dataset"] = Pairs(slice(50), Image.fromarray)
    patch("ram", lambda: 2**27)
    for reader in ("rescaled", "_headers"):
        patch(reader, lambda *_: pytest.fail("it was read"))
    with pytest.raises(sc.BadInput, match="smaller --image-size"):
        if form == "arrays":
            make_data(X, Y, request=Request((1024, 1024)))
        sc.load_data(sets[form], 1024)


def test_advice_suits_the_error(tmp_path):
    np.savez(tmp_path / "one.npz", x=X, y=0 * Y)
    (tmp_path / "cut.pt").write_bytes(b"PK")
    for action, name, advice in (
        (sc.load_data, "one.npz", "add another$"),
        (sc.load_checkpoint, "absent.pt", "check the path"),
        (sc.load_checkpoint, "cut.pt", "check that it is whole, and the right kind of file$"),
    ):
        with pytest.raises(sc.BadInput, match=advice):
            action(tmp_path / name)
