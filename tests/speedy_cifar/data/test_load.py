import os
import pickle
import shutil
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data import sets
from speedy_cifar.runs.scaling import for_script
from tests.datasets import arrays, encoded, write_cifar, write_folders
from tests.helpers import SCRIPT, one_line, same_weights, train

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 30730000\n"
PAGE = b"<!doctype html><title>403 Forbidden</title>"


def holds(data, x, y):
    images = torch.cat([data.train_images, data.test_images]).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(images, x.reshape(*x.shape[:3], -1))
    np.testing.assert_array_equal(torch.cat([data.train_labels, data.test_labels]), y)


def refused(capsys, path, *words):
    assert main(["--data", str(path)]) == 2
    one_line(capsys, *words)


@pytest.mark.cifar
def test_the_real_cifar_has_its_known_values(cifar):
    assert cifar.train_labels[:4].tolist() == [6, 9, 9, 4]
    assert cifar.test_labels[:4].tolist() == [3, 8, 8, 0]
    assert cifar.train_labels.bincount().tolist() == [5000] * 10
    known = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]])
    assert (torch.tensor(for_script(SCRIPT, cifar, "cpu")[1]) / 255 - known).abs().max() < 1e-4


@pytest.mark.parametrize("form", ["bin", "py2", 2, 4, 5])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_version_of_cifar(tmp_path, classes, form):
    x, y = arrays(classes=classes)
    data = sc.load_data(write_cifar(tmp_path / "any name", x, y, classes, form))
    holds(data, x, y)
    assert (data.name, len(data.classes)) == (f"CIFAR-{classes}", classes)


def test_class_names_come_from_the_meta_file(tmp_path):
    folder, names = write_cifar(tmp_path / "c", *arrays(), 100, 4), [f"n{i}" for i in range(100)]
    (folder / "meta").write_bytes(pickle.dumps({b"fine_label_names": [n.encode() for n in names]}))
    assert sc.load_data(folder).classes == names


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_parent_an_archive_or_an_archives_parent(tmp_path, kind):
    x, y = arrays()
    write_cifar(tmp_path / "parent/cifar-10-batches-py", x, y, form="py2")
    archive = Path(shutil.make_archive(tmp_path / "downloads/set", kind, tmp_path / "parent"))
    nameless = shutil.copy(archive, tmp_path / "download (1)")
    before = {p: p.stat().st_mtime_ns for p in tmp_path.rglob("*")}
    for path in (tmp_path / "parent", archive, archive.parent, nameless):
        holds(sc.load_data(path), x, y)
    assert before == {p: p.stat().st_mtime_ns for p in tmp_path.rglob("*")}


def test_a_pickle_cannot_run_code(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    folder = write_cifar(tmp_path / "c", *arrays(), form=4)
    (folder / "data_batch_2").write_bytes(pickle.dumps({"data": Trap()}))
    refused(capsys, folder, "data_batch_2", "not allowed")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("damage", [LFS, PAGE, b"", "cut", "label", "missing"])
@pytest.mark.parametrize("form", ["bin", "py2"])
def test_a_damaged_batch_is_named(tmp_path, capsys, form, damage):
    x, y = arrays()
    y[11] = 77 if damage == "label" else y[11]
    (path,) = write_cifar(tmp_path / "c", x, y, form=form).glob("data_batch_3*")
    if damage == "missing":
        path.unlink()
    elif damage != "label":
        path.write_bytes(path.read_bytes()[:-100] if damage == "cut" else damage)
    refused(capsys, path.parent, path)


@given(st.sampled_from(["zip", "tar", "gztar"]), st.floats(0, 0.8), st.booleans())
def test_an_archive_cut_anywhere_is_refused(kind, share, on_a_block):
    with tempfile.TemporaryDirectory() as tmp:
        folder = write_folders(Path(tmp, "set"), *arrays(24, (24, 24, 3), 2))
        path = Path(shutil.make_archive(folder, kind, folder))
        length = int(share * path.stat().st_size)
        os.truncate(path, length // 512 * 512 if on_a_block else length)
        with pytest.raises(sc.BadInput, match=path.name):
            sc.load_data(path)


@given(
    keys=st.sampled_from([
        "x_train y_train x_test y_test", "X_Train Y_Train X_Val Y_Val", "arr_0 arr_1 arr_2 arr_3",
        "train_images train_labels test_images test_labels", "trainX trainY testX testY",
        "data target valid_data valid_target",
    ]),
    size=st.tuples(st.integers(9, 14), st.integers(9, 14)),
    layout=st.sampled_from(["last", "first", "grey", "grey last", "grey first"]),
    dtype=st.sampled_from(["uint8", "int64", "float16", "float32", ">f8"]),
    labels=st.sampled_from(["flat", "column", "one-hot", "float", "from one", "names"]),
    fortran=st.booleans(),
)  # fmt: skip
def test_npz_as_people_save_it(keys, size, layout, dtype, labels, fortran):
    x, y = arrays(18, (*size, 1 if "grey" in layout else 3), 3)
    saved = x[..., 0] if layout == "grey" else x.transpose(0, 3, 1, 2) if "first" in layout else x
    saved = (saved / 255 if "f" in dtype else saved).astype(dtype, order="F" if fortran else "C")
    forms = {"flat": y, "column": y[:, None], "one-hot": np.eye(3)[y], "float": y.astype(float)}
    said = (forms | {"from one": y + 1, "names": np.array(["a", "b", "c"])[y]})[labels]
    with tempfile.TemporaryDirectory() as tmp:
        parts = saved[:15], said[:15], saved[15:], said[15:]
        np.savez_compressed(
            path := Path(tmp, "a.npz"), **dict(zip(keys.split(), parts, strict=True))
        )
        holds(sc.load_data(path), x, y)


@pytest.mark.parametrize(
    "change, words",
    [
        ({"y_test": np.array([0, 7])}, "label 7"),
        ({"y_train": np.array([0, 1, 0, 1, 0, 255])}, "label 255"),
        ({"y_train": np.array([0, 1, 0, 1, 0, -1])}, "label -1"),
        ({"y_train": np.array([0, 1, 0, 1, 0, 0.5])}, "label 0.5"),
        ({"y_train": np.arange(5) % 2}, "pair up"),
        ({"y_train": np.ones((6, 2))}, "one-hot"),
        ({"y_train": np.array([None] * 6)}, "allow_pickle"),
        ({"x_test": np.full((2, 9, 9), -0.5)}, "pixels"),
        ({"x_test": np.full((2, 9, 9), np.nan)}, "pixels"),
        ({"x_test": np.zeros((2, 10, 10))}, "differ"),
        ({"x_train": np.zeros((6, 80))}, "shape"),
        ({"x_train": np.zeros((6, 8, 8))}, "--image-size"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(tmp_path, capsys, change, words):
    x, y = arrays(8, (9, 9))[0], np.arange(8) % 2
    good = {"x_train": x[:6], "y_train": y[:6], "x_test": x[6:], "y_test": y[6:]}
    np.savez(tmp_path / "bad.npz", **good | change)
    refused(capsys, tmp_path / "bad.npz", "bad.npz", words)


@pytest.mark.parametrize(
    "shape, words", [((6_000_000, 9, 9), "at most"), ((4_000_000, 1000, 1000, 3), "GiB")]
)
def test_too_much_is_refused_from_the_headers(tmp_path, capsys, shape, words):
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        for name, dims in (("x", shape), ("y", shape[:1])):
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": dims}
                np.lib.format.write_array_header_1_0(file, header)
    refused(capsys, tmp_path / "big.npz", "big.npz", words)


@given(
    st.lists(st.text("aZ9 _é猫Ж&$'", min_size=1, max_size=5), min_size=2, max_size=4, unique=True)
)
def test_classes_are_matched_by_name(names):
    x, y = arrays(12, (9, 9, 3), len(names))
    names = [f"{name}{i}" for i, name in enumerate(names)]
    with tempfile.TemporaryDirectory() as tmp:
        write_folders(Path(tmp, "set/Train"), x, y, names)
        last = y == len(names) - 1  # the other split has only one class, as macOS spells it
        mac = [unicodedata.normalize("NFD", name) for name in names]
        write_folders(Path(tmp, "set/val"), x[last], y[last], mac)
        data = sc.load_data(shutil.make_archive(Path(tmp, "a"), "zip", tmp, "set"))
    truth = {image.tobytes(): names[label] for image, label in zip(x, y, strict=True)}
    for images, labels in (data[:2], data[2:4]):
        seen = [truth[image.permute(1, 2, 0).numpy().tobytes()] for image in images]
        assert seen == [data.classes[label] for label in labels]
    assert (len(data.train_labels), len(data.test_labels)) == (12, last.sum())


def test_a_folder_as_a_desktop_leaves_it(tmp_path, capsys):
    folder = write_folders(tmp_path / "things", *arrays(40, (12, 16, 3), 2), ["boat", "train"])
    for name in (".DS_Store", "boat/._0.png", "boat/Thumbs.db", "__MACOSX/a/b.png", "notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"litter")
    for name, mode in (("a.JPG", "CMYK"), ("b.gif", "P"), ("c.bmp", "1"), ("d.webp", "RGBA")):
        picture = Image.fromarray(arrays(1, (20, 30, 3), seed=ord(name[0]))[0][0])
        picture.convert(mode).save(folder / "boat" / name)
    (folder / "boat/loop").symlink_to(folder)
    data, said = sc.load_data(tmp_path), capsys.readouterr().err
    assert data.classes == ["boat", "train"] and data.train_images.shape == (40, 3, 12, 16)
    assert data.test_labels.bincount().tolist() == [2, 2]
    assert all(words in said for words in ("Skipped 1 ", "notes.txt", "mixes sizes", "a tenth"))


@pytest.mark.parametrize("content", [LFS, PAGE, b"", "cut"])
def test_a_damaged_image_is_named(tmp_path, capsys, content):
    path = next(write_folders(tmp_path, *arrays(6, classes=2)).glob("1/*"))
    path.write_bytes(path.read_bytes()[:500] if content == "cut" else content)
    refused(capsys, tmp_path, path)


def test_a_test_class_that_training_lacks(tmp_path, capsys):
    write_folders(tmp_path / "train", *arrays(6, classes=2), ["cat", "dog"])
    write_folders(tmp_path / "test", *arrays(6, classes=2), ["cat", "Dog"])
    refused(capsys, tmp_path, "'Dog'")


def test_pictures_look_as_a_viewer_shows_them():
    deep = Image.fromarray(np.full((9, 9), 257 * 100, np.uint16))
    assert (sc.read_picture(encoded(deep), (3, 9, 9)) == 100).all()
    assert (sc.read_picture(encoded(Image.new("RGBA", (9, 9))), (3, 9, 9)) == 255).all()
    (x,), exif = arrays(1, (9, 12, 3))[0], Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    seen = sc.read_picture(encoded(Image.fromarray(x), exif=exif), (3, 12, 9))
    np.testing.assert_array_equal(seen.permute(1, 2, 0), np.rot90(x, -1))


@pytest.mark.parametrize("size", [0, 20])
def test_the_same_images_give_the_same_run_in_every_form(tmp_path, size):
    x, y = arrays(120)
    np.savez(tmp_path / "a.npz", x=x[99::-1] / 255, y=y[99::-1], x_test=x[100:], y_test=y[100:])
    write_folders(tmp_path / "folders/train", x[:100], y[:100])
    write_folders(tmp_path / "folders/test", x[100:], y[100:])
    paths = tmp_path / "a.npz", tmp_path / "folders", write_cifar(tmp_path / "cifar", x, y)
    (net, record), (other_net, other), cifar = (train(sc.load_data(path, size)) for path in paths)
    same_weights(other_net, net)
    assert (other["accuracy"], other["data_hash"]) == (record["accuracy"], record["data_hash"])
    assert cifar[1]["data_hash"] == record["data_hash"]  # but its images keep their files' order


def test_the_held_out_tenth_does_not_depend_on_the_form(tmp_path):
    x, y = arrays(120, (9, 9), 12)
    np.savez(tmp_path / "a.npz", images=x, labels=y)
    a, b = map(sc.load_data, (tmp_path / "a.npz", write_folders(tmp_path / "f", x, y)))
    assert a.test_images.equal(b.test_images) and a.test_labels.bincount().tolist() == [1] * 12


@pytest.mark.parametrize(
    "line, file",
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("7:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_memory_is_that_of_the_processs_own_cgroup(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    for name, text in {"memory.max": "max", "other/memory.max": "1", file: "123456"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(sets, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(sets, "_CGROUP_ROOT", tmp_path)
    assert sets.ram() == 123456


def as_matlab(path, contents):
    columns = {key: np.reshape(value, (len(value), -1)) for key, value in contents.items()}
    scipy.io.savemat(f"{path}.mat", columns)


def pickled_again(path, contents):
    """Python 3 and NumPy 2 have other names, and a list of an array's items keeps their type."""
    lists = {key: value if key == "data" else list(value) for key, value in contents.items()}
    path.write_bytes(pickle.dumps(lists))


@pytest.mark.parametrize("write", [as_matlab, pickled_again])
@pytest.mark.parametrize("count", [10, 100])
def test_cifars_other_versions_are_read(tmp_path, write, count):
    x, y = arrays(120, classes=count)
    wanted = sc.load_data(write_cifar(tmp_path / "bin", x, y, count))
    fine, names = "fine_" * (count == 100), np.array([f"kind {i}" for i in range(count)], object)
    for path in write_cifar(tmp_path / "other", x, y, count, 4).glob("*"):
        contents = {key: np.array(value) for key, value in pickle.loads(path.read_bytes()).items()}
        path.unlink()
        write(path, contents)
    write(tmp_path / "other" / ("meta" if fine else "batches.meta"), {f"{fine}label_names": names})
    found = sc.load_data(tmp_path / "other")
    assert all(map(torch.equal, found[:4], wanted[:4])) and found.classes == list(names)


def test_a_folder_in_cifars_layout_has_its_own_class_names(tmp_path):
    folder, names = write_cifar(tmp_path / "own", *arrays()), [f"kind {i}" for i in range(10)]
    (folder / "batches.meta.txt").write_text("\r\n".join([*names, "", ""]), "utf-8-sig")
    archive = shutil.make_archive(tmp_path / "own", "tar", folder)
    assert sc.load_data(folder).classes == sc.load_data(archive).classes == names


@pytest.mark.parametrize("beside", ["notes/plan.md", "notes/plan.txt", "notes/screenshot.png"])
def test_an_archive_is_found_beside_an_unrelated_folder(tmp_path, beside):
    loose = write_folders(tmp_path / "loose", *arrays(classes=3))
    shutil.make_archive(tmp_path / "set/all", "zip", loose)
    (tmp_path / "set/notes").mkdir()
    picture = next(loose.rglob("*.png")).read_bytes()
    (tmp_path / "set" / beside).write_bytes(picture if beside.endswith("png") else b"A plan.\n")
    assert sc.load_data(tmp_path / "set").classes == ["0", "1", "2"]


@pytest.mark.parametrize("count", [2, 4])
def test_load_data_takes_the_tuples_that_train_takes(tiny, count):
    given = tuple(map(np.asarray, tiny[:count]))
    assert train(sc.load_data(given))[1]["logits"].equal(train(given)[1]["logits"])
