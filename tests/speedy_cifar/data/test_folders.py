"""Which folders are splits and which are classes; deep pixels; and the limits of listing."""

import gzip
import io
import os
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.arrays import make_data
from speedy_cifar.runs import labelling, scoring
from tests.datasets import arrays, write_cifar, write_folders
from tests.helpers import FLAGS, one_line


def write(root, layout):
    """`layout` is words such as train/cat:3, a folder and how many images it has."""
    rng = np.random.default_rng(0)
    for folder, count in (word.split(":") for word in layout.split()):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for i in range(int(count)):
            Image.fromarray(rng.integers(0, 256, (9, 9), np.uint8)).save(root / folder / f"{i}.png")
    return root


def split(name, count, classes="ab"):
    return "".join(f" {name}/{label}:{count}" for label in classes)


HELD_OUT = "a tenth"
LAYOUTS = {  # layout: classes, images to train on and to score, and what is said
    split("seg_train/seg_train", 3) + split("seg_test/seg_test", 2) + " seg_pred/seg_pred:1": (
        "ab",
        6,
        4,
        "seg_pred",
    ),
    split("x/TrainingSet/images", 3) + split("x/TestSet/images", 2) + " .:1": (
        "ab",
        6,
        4,
        "Skipped 1",
    ),
    split("one/train_set", 3) + split("two/more/dev", 2): ("ab", 6, 4, None),
    split("Training", 3) + split("eval", 2, "b"): ("ab", 6, 2, None),
    split("train", 3) + split("val", 1) + split("test", 2): ("ab", 6, 4, "not val"),
    split("train", 3) + split("train_extra", 1) + split("val", 2): ("ab", 6, 4, "not train_extra"),
    split("train", 3) + split("valid", 2) + " test:5": ("ab", 6, 4, "Skipped 5"),
    split("train", 3) + split("valid", 2) + " test/unknown:5": ("ab", 6, 4, "Skipped 5"),
    split("train", 3) + split("valid", 2) + split("test", 3, "12"): ("ab", 6, 4, "Skipped 6"),
    split("train", 3) + " test/test:5": ("ab", 4, 2, HELD_OUT),
    split("train_images", 3) + " test_images:5 pred:1": ("ab", 4, 2, HELD_OUT),
    split("train", 3) + split("holdout", 3) + " samples:1": ("ab", 4, 2, "Skipped 7"),
    split("train", 3, ["boat", "train"]) + split("test", 2, ["train"]): (
        ["boat", "train"],
        6,
        2,
        None,
    ),
    "boat:3 freight_train:3 test_tube:3": (["boat", "freight_train", "test_tube"], 6, 3, HELD_OUT),
    "boat:3 car:3 train/steam:2 train/diesel:2": (
        ["boat", "car", "train"],
        7,
        3,
        "not the level below",
    ),
    "constraints:3 contest:3": (["constraints", "contest"], 4, 2, HELD_OUT),
    "cat/train:3 cat/test:2 dog/train:3 dog/test:2": (["cat", "dog"], 6, 4, None),
    split("train/x", 2) + split("train/y", 2, "cd") + split("test/x", 1): (
        "xy",
        8,
        2,
        "not the level below",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_and_classes(tmp_path, capsys, layout):
    classes, trained, scored, words = LAYOUTS[layout]
    data, said = sc.load_data(write(tmp_path / "set", layout)), capsys.readouterr().err
    assert (data.classes, len(data.train_labels), len(data.test_labels)) == (
        list(classes),
        trained,
        scored,
    )
    assert words in said if words else not said


@pytest.mark.parametrize(
    "layout, words",
    [
        (split("monday", 3) + split("tuesday", 3), "--labels folders.*--data"),
        ("train_images:3 test_images:3", "no class folders"),
        (split("train_big", 2) + split("train_small", 2) + split("test", 1), "several training"),
        (split("train", 2) + split("test", 1, "12"), "label '1'"),
        (split("train", 2) + split("test", 1, "ac"), "label 'c'"),
    ],
)
def test_a_fault_in_the_layout_is_found_before_any_decoding(tmp_path, patch, layout, words):
    patch("_headers", lambda *_: pytest.fail("it opened the images"))
    with pytest.raises(sc.BadInput, match=words):
        sc.load_data(write(tmp_path, layout))


def test_the_classes_and_sizes_are_printed_before_training(tmp_path, capsys):
    write(tmp_path, split("train", 3, ["a\x1b[2J", *"bcdefghijkl"]) + split("test", 2, "b"))
    assert main(["--data", str(tmp_path), *FLAGS]) == 0
    sizes, classes, *_ = capsys.readouterr().out.splitlines()
    assert "36 training and 2 test" in sizes
    assert classes == r"12 classes: 'a\x1b[2J', b, c, d, e, f, g, h, i, j, ..."


def test_every_unreadable_image_is_named_at_once(tmp_path, capsys):
    write(tmp_path, "a:4 b:4")
    bad = [tmp_path / name for name in ("a/1.png", "b/0.png", "b/3.png")]
    bad[0].write_bytes(b"<html>")
    bad[1].write_bytes(bad[1].read_bytes()[:60])
    bad[2].unlink()
    bad[2].symlink_to("nowhere")
    assert main(["--data", str(tmp_path)]) == 2
    one_line(capsys, *bad)


def deep_set(dtype, low, high):
    """Class 0 spans the levels, and class 1 their lower half. A test pixel lies beyond them."""
    steps = np.random.default_rng(0).integers(0, 51, (24, 9, 9))
    y = np.arange(24) % 2
    steps[y == 1] //= 2
    steps[0, 0, :2], steps[-1, 0, 0] = (0, 51), 60
    return (low + steps * (high - low) / 51).astype(dtype), y, (5 * steps).clip(max=255)


def write_tiffs(folder, x, y):
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        path = folder / ("train" if i < 20 else "test") / str(label) / f"{i:02}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


@pytest.mark.parametrize(
    "dtype, low, high",
    [
        ("uint16", 0, 4080),
        ("uint16", 30_000, 30_102),
        ("int32", -1020, 1020),
        ("float32", 0, 0.01),
        ("float32", -2, 3),
    ],
)
def test_deep_pixels_keep_their_contrast_by_the_training_sets_scale(tmp_path, dtype, low, high):
    x, y, expected = deep_set(dtype, low, high)
    expected = make_data(expected[:20], y[:20], expected[20:], y[20:])
    for data in (
        make_data(x[:20], y[:20], x[20:], y[20:]),
        sc.load_data(write_tiffs(tmp_path, x, y)),
    ):
        assert sc.select(data, sc.settings())[1] == sc.select(expected, sc.settings())[1]


@pytest.mark.parametrize("dtype, wild", [("uint16", 65535), ("float32", 1e6)])
def test_one_wild_pixel_does_not_flatten_a_set(tmp_path, dtype, wild):
    x, y, _ = deep_set(dtype, 500, 1520)
    x[0, 0, 0] = wild
    for data in (make_data(x, y), sc.load_data(write_tiffs(tmp_path, x, y))):
        low, high = np.percentile(data.train_images, [1, 99])
        assert high - low > 80 and data.levels[1] < 3000


def planar_tiff(path):
    """9x9, with three 16-bit planes."""
    tags = {256: [9], 257: [9], 258: [16] * 3, 262: [2], 277: [3], 278: [9], 284: [2]}
    tags |= {273: [8, 170, 332], 279: [162] * 3}
    body, entries = bytes(range(162)) * 3, b""
    for tag, values in sorted(tags.items()):
        entries += struct.pack(
            "<HHII", tag, 4, len(values), 8 + len(body) if values[1:] else values[0]
        )
        body += struct.pack(f"<{len(values)}I", *values)
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory)


def test_what_pillow_would_misread_is_said(tmp_path, capsys):
    write(tmp_path, "a:3 b:3")
    (tmp_path / "a/deep.ppm").write_bytes(b"P6 9 9 4095\n" + bytes(9 * 9 * 6))
    page = Image.new("L", (9, 9))
    page.save(tmp_path / "a/pages.tif", save_all=True, append_images=[page])
    sc.load_data(tmp_path)
    low_byte, pages, _ = capsys.readouterr().err.splitlines()
    assert "low byte" in low_byte and "deep.ppm" in low_byte
    assert "first page" in pages and "pages.tif" in pages
    planar_tiff(path := tmp_path / "b/planes.tif")
    for read in (lambda: sc.load_data(tmp_path), lambda: sc.read_picture(path, (3, 9, 9))):
        with pytest.raises(sc.BadInput, match="planes.tif.*stored apart"):
            read()


def test_a_checkpoint_remembers_its_scale_and_an_old_one_keeps_the_old(tmp_path, monkeypatch):
    x, y, expected = deep_set("uint16", 0, 4080)
    folder, path = write_tiffs(tmp_path / "set", x, y), tmp_path / "net.pt"
    assert main(["--data", str(folder), *FLAGS, "--save", str(path)]) == 0
    net, record = sc.load_checkpoint(path)
    shown, real = [], scoring.logits_of
    for module in (labelling, scoring):
        monkeypatch.setattr(module, "logits_of", lambda *a: shown.append(a[2][:, 0]) or real(*a))
    dim = write_tiffs(tmp_path / "dim", x // 2, y)
    for levels, brightness in (([0, 4080], expected), (None, np.rint(x / 257))):
        assert record.pop("levels", None) == levels
        sc.save_checkpoint(path, net, record | ({"levels": levels} if levels else {}))
        assert main(["--load", str(path), "--predict", f"{folder}/train/1/01.tif"]) == 0
        np.testing.assert_array_equal(shown.pop()[0], brightness[1])
        assert main(["--load", str(path), "--data", str(dim)]) == 0
        np.testing.assert_allclose(shown.pop()[0], brightness[20] / 2, atol=1)


@pytest.mark.parametrize("labels", [[-1, 1], [-1, 0, 1], [-3, -2], [-1, 4]])
def test_labels_may_be_negative(labels):
    y = np.resize(labels, 12)
    data = make_data(arrays(12, (9, 9))[0], y, arrays(12, (9, 9))[0], y)
    assert [int(data.classes[i]) for i in data.train_labels] == y.tolist()


def test_arrays_without_labels_do_not_displace_those_with(tmp_path):
    x, y = arrays(20, (9, 9), 2)
    for secret in ({}, {"y_test": np.full(3, -1)}):
        labelled = {"x_train": x[:12], "y_train": y[:12], "x_dev": x[12:17], "y_dev": y[12:17]}
        labelled |= {"train": np.arange(12), "train_labels_coarse": y[:12] * 0}  # not used
        np.savez(tmp_path / "a.npz", x_test=x[17:], **labelled, **secret)
        assert sc.load_data(tmp_path / "a.npz").test_labels.tolist() == y[12:17].tolist()


def test_a_checkpoint_scores_a_set_of_numbers_or_of_fewer_classes(tmp_path, capsys):
    x, y = arrays(30, (9, 9), 3)
    names, path = np.array(["c", "a", "b"]), str(tmp_path / "net.pt")
    np.savez(tmp_path / "named", x=x, y=y, classes=names)
    as_predict = "--tta-share", "1"
    assert main(["--data", str(tmp_path / "named.npz"), *FLAGS, *as_predict, "--save", path]) == 0
    x = arrays(30, (9, 9), seed=1)[0]  # the net has not trained on these
    right = sc.predict(*sc.load_checkpoint(path), torch.tensor(x[:, None])).argmax(1).numpy() == y
    for rows, labels in ((y >= 0, y), (y > 0, y), (y < 2, names[y])):
        np.savez(tmp_path / "other", x=x[rows], y=labels[rows])
        assert main(["--load", path, "--data", str(tmp_path / "other.npz")]) == 0
        assert f"{right[rows].mean():.2%} on {rows.sum()} images" in capsys.readouterr().out


def test_a_pipe_is_passed_over_in_a_folder_and_refused_alone(tmp_path):
    os.mkfifo(pipe := write(tmp_path, "a:3 b:3") / "a/pipe.png")
    assert len(sc.load_data(tmp_path).train_labels) == 4
    with pytest.raises(sc.BadInput, match="pipe or a device"):
        sc.load_data(pipe)


def test_links_that_fork_at_every_level_are_refused(tmp_path):
    for level in range(40):
        (tmp_path / str(level)).mkdir()
        for name in "ab" if level else "":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level - 1))
    with pytest.raises(sc.BadInput, match="links lead"):
        sc.load_data(tmp_path / "39")


def test_a_tars_trailing_zeros_are_not_read_to_their_end(tmp_path):
    with tarfile.open(fileobj=(raw := io.BytesIO()), mode="w") as tar:
        tar.add(write_folders(tmp_path / "set", *arrays(6, (9, 9), 2)), "set")
    zeros = gzip.compress(bytes(2**24), 1)
    (path := tmp_path / "set.tar.gz").write_bytes(gzip.compress(raw.getvalue()) + zeros)
    assert len(sc.load_data(path).classes) == 2
    path.write_bytes(gzip.compress(raw.getvalue()) + zeros * 5 + b"whoever reads this fails")
    with pytest.raises(sc.BadInput, match="zeros") as caught:
        sc.load_data(path)
    assert "gzip" not in str(caught.value)


def test_a_huge_batch_is_refused_by_its_listed_size(tmp_path, patch):
    folder = write_cifar(tmp_path / "cifar", *arrays())
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
        archive.getinfo("data_batch_1.bin").file_size = 2**31
    os.truncate(folder / "data_batch_1.bin", 2**31)  # it takes no room
    patch("as_labels", lambda _: pytest.fail("it was read"))
    for huge in (path, folder):
        with pytest.raises(sc.BadInput, match="data_batch_1.bin is far too long"):
            sc.load_data(huge)


def test_listing_a_tar_stops_at_the_limit(tmp_path, patch):
    patch("MAX_IMAGES", 50)
    members = b"".join(tarfile.TarInfo(f"a/{i}.png").tobuf() for i in range(60))
    (path := tmp_path / "many.tar").write_bytes(members + b"whoever reads this fails")
    with pytest.raises(sc.BadInput, match="too many files"):
        sc.load_data(path)
