"""Where labels and splits come from: one right reading, or a refusal that names each."""

import contextlib
import cProfile
import json
import pstats
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import speedy_cifar as sc
from speedy_cifar.command import main
from tests.datasets import arrays, write_folders, write_parquet
from tests.helpers import FLAGS, one_line

PETS = ["cat", "dog"] * 6
X, Y = arrays(12, (9, 9, 3), 2)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        seed = [*str(name).encode()]
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 9), np.uint8)).save(
            root / name
        )
    return root


def folders(root, *names, count=4):
    return put(root, *(f"{n}/{n.replace('/', '_')}{i}.png" for n in names for i in range(count)))


def table(path, heading, row, count=12):
    """`row` may use i, and pet, who and half, which each cut the rows in two in their own way."""
    words = [dict(i=i, pet=PETS[i], who="ab"[i // 6], half=i // 2 % 2) for i in range(count)]
    lines = [heading] * bool(heading) + [row.format(**w, not_half=1 - w["half"]) for w in words]
    path.write_text("\n".join(lines), encoding="utf-8")


def loose(root):
    return put(root, *(f"img/{i}.png" for i in range(12)))


def read(root, **options):
    """Each file's class, for the two splits."""
    data = sc.load_data(root, **options)
    parts = (data.train_paths, data.train_labels), (data.test_paths, data.test_labels)
    return [
        {path.removeprefix(f"{root}/"): data.classes[n] for path, n in zip(*part, strict=True)}
        for part in parts
    ]


def labels_of(root, **options):
    train, test = read(root, **options)
    return [(train | test)[f"img/{i}.png"] for i in range(12)]


def refusal(root, **options):
    with pytest.raises(sc.BadInput) as caught:
        sc.load_data(root, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "heading, row",
    [
        ("file,Label (2019),label", "{i}.png,{who},{pet}"),
        ("file,class_1,species", "{i}.png,{who},{pet}"),
        ("file,class,label", "{i}.png,{who},{pet}"),
        ("file,diagnosis,target", "{i}.png,{who},{pet}"),
        ("file,x,y,class", "{i}.png,{i},{half},{pet}"),
        ("id,y,width", "{i},{pet},3{half}"),
        ("file,class_id,class_name", "{i}.png,{pet}1,{pet}"),
        ("画像,種類", "{i}.png,{pet}"),
        ("αριθμός;είδος;αρχείο", "{i};{pet};img/{i}.png"),
        ("mask,image,label", "{half}.png,{i}.png,{pet}"),
        ("", "{i},{pet}"),
        ("", "{i}.png {pet} 1 {half} 3 4"),
        ("file label author", "{i}.png {pet} {who}"),
        ("file,label,note", '{i}.png,{pet},"one\nor two"'),
    ],
)
def test_the_one_column_of_labels(tmp_path, heading, row):
    table(loose(tmp_path) / "t.csv", heading, row)
    assert labels_of(tmp_path) == PETS


@pytest.mark.parametrize(
    "heading, row, names",
    [
        ("file,breed,species", "{i}.png,{who},{pet}", ["breed", "species"]),
        ("file,class,category", "{i}.png,{who},{pet}", ["class", "category"]),
        ("file,y,species", "{i}.png,{half},{pet}", ["y", "species"]),
        ("file,x,y,animal", "{i}.png,{i}5,{half},{pet}", ["y", "animal"]),
        ("file,label_1,label_2", "{i}.png,{who},{pet}", ["label_1", "label_2"]),
        ("файл,автор,вид", "{i}.png,{who},{pet}", ["автор", "вид"]),
        ("", "{i}.png,{who},{pet}", ["2", "3"]),
    ],
)
def test_two_columns_are_both_named_and_the_flag_chooses(tmp_path, heading, row, names):
    table(loose(tmp_path) / "t.csv", heading, row)
    assert ", ".join(names) in (said := refusal(tmp_path)) and "--labels" in said
    assert labels_of(tmp_path, labels=names[1].upper()) == PETS
    assert labels_of(tmp_path, labels=names[0]) != PETS
    assert names[1] in refusal(tmp_path, labels="absent")


@pytest.mark.parametrize(
    "row, classes",
    [
        ("{i}.png old {pet}", ["old cat", "old dog"]),
        ("old {pet} {i}.png", ["old cat", "old dog"]),
        ("{i}.png, {pet}'s  toy ", ["cat's  toy", "dog's  toy"]),
        ("{i}.png {pet} train", ["cat train", "dog train"]),
        ("{i}.png,{pet}s'", ["cats'", "dogs'"]),
        ("{i}.png,00{half}", ["000", "001"]),
        ("{i}.png,1.1{half}", ["1.10", "1.11"]),
        ("{i}.png,{half}.0", ["0", "1"]),
    ],
)
def test_a_labels_text_is_kept_whole(tmp_path, row, classes):
    table(loose(tmp_path) / "t.txt", "", row)
    assert sc.load_data(tmp_path).classes == classes


def test_labels_of_one_word_and_of_three(tmp_path):
    names = ["ox", "route 66 sign", "route 1 sign"] * 4
    (loose(tmp_path) / "t.txt").write_text("".join(f"{i}.png {n}\n" for i, n in enumerate(names)))
    assert labels_of(tmp_path) == names


def test_numbered_one_hot_columns(tmp_path):
    table(loose(tmp_path) / "t.csv", "file,age,Label 1,Label 2", "{i}.png,{i},{not_half},{half}")
    assert labels_of(tmp_path) == ["Label 1", "Label 1", "Label 2", "Label 2"] * 3


@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize("absent", [0, 1, 3])
@pytest.mark.parametrize("first, second", [("cat", "dog"), ("0", "1")])
def test_rows_of_absent_pictures_are_not_the_headings(tmp_path, first, second, absent, suffix):
    above = ["Pets,,", f"file,{first},{second}", *[f"gone{suffix},0,1"] * absent]
    table(loose(tmp_path) / "t.csv", "\n".join(above), f"{{i}}{suffix},{{not_half}},{{half}}")
    assert labels_of(tmp_path) == [first, first, second, second] * 3


def test_one_hot_columns_among_others(tmp_path, capsys):
    path, halves = loose(tmp_path) / "t.csv", ["cat", "cat", "dog", "dog"] * 3
    table(path, "file,cat,dog,note", "{i}.png,{not_half:.2E},{half:.2E},seen {i} times")
    assert labels_of(tmp_path) == halves
    table(path, "file,cat,dog,by", "{i}.png,{not_half},{half},{who}")
    assert "cat to dog, one-hot, by" in refusal(tmp_path)
    assert labels_of(tmp_path, labels="cat to dog, one-hot") == halves
    table(path, "file,cat,dog", "{i}.png,{not_half},{half}")
    path.write_text(path.read_text().replace("3.png,0,1", "3.png,0,#REF!"))
    assert sum(map(len, read(tmp_path))) == 11
    assert "lack an image or label, as line 5" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ["#DIV/0!", "about 1", "\uff11"])
def test_a_stray_label_among_numbers_is_a_doubt(tmp_path, odd):
    table(path := loose(tmp_path) / "t.csv", "file,label", "{i}.png,{half}")
    read(tmp_path)
    path.write_text(path.read_text().replace("3.png,1", f"3.png,{odd}"), encoding="utf-8")
    assert f"{odd!r} stands among numbers" in refusal(tmp_path)
    assert labels_of(tmp_path, labels="label")[3] == odd


def test_columns_of_pixels_go_by_their_numbers(tmp_path):
    order = sorted(range(81), key=str)
    rows = np.column_stack([X[..., 0].reshape(12, 81)[:, order], Y])
    heading = ",".join([*(f"pixel{n}" for n in order), "label"])
    for split in ("train", "test"):
        np.savetxt(tmp_path / f"{split}.csv", rows, "%d", ",", header=heading, comments="")
    assert (sc.load_data(tmp_path).train_images[:, 0].numpy() == X[..., 0]).all()


def test_a_lone_column_is_the_labels_even_if_it_looks_like_splits(tmp_path):
    table(loose(tmp_path) / "t.csv", "file,is_valid", "{i}.png,{half}")
    assert labels_of(tmp_path) == list("0011" * 3)


def test_two_tables_and_namesakes_among_masks(tmp_path):
    put(loose(tmp_path), *(f"notes/masks/{i}.png" for i in range(12)))
    table(tmp_path / "notes/a.csv", "file,label (old)", "{i},{who}")
    table(tmp_path / "notes/b.csv", "file,label", "{i},{pet}")
    assert labels_of(tmp_path) == PETS
    table(tmp_path / "notes/a.csv", "file,label", "{i},{who}")
    assert "a.csv" in (said := refusal(tmp_path)) and "b.csv" in said


def test_one_corrected_label_is_a_doubt_but_a_table_of_other_facts_is_not(tmp_path, capsys):
    put(folders(tmp_path, "train/x", "train/y", count=30), "test/p.png", "test/q.png")
    lines = [f"train_{c}{i}.png,{c if i else 'x'}" for c in "xy" for i in range(30)]
    (tmp_path / "train.csv").write_text("\n".join(["file,label", *lines]))
    assert "--labels folders" in refusal(tmp_path)  # though only one label in sixty differs
    (tmp_path / "train.csv").unlink()
    (tmp_path / "test.csv").write_text("file,width\np.png,30\nq.png,40")
    assert len(read(tmp_path)[1]) == 6 and "not used" in capsys.readouterr().err


def test_captions_are_no_labels(tmp_path):
    table(loose(tmp_path) / "t.csv", "file,text", "{i}.png,a {pet} number {i}")
    assert "captions" in refusal(tmp_path)
    write_parquet(tmp_path / "p/a.parquet", X, [f"photo {i}" for i in range(12)], column="text")
    assert "captions" in refusal(tmp_path / "p")


def test_json_lines(tmp_path):
    rows = [{"file_name": f"{i}.png", "boxes": [[i]], "label": PETS[i]} for i in range(12)]
    (path := loose(tmp_path) / "img/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert labels_of(tmp_path) == PETS
    path.write_text(path.read_text()[:-5])
    assert "line 12" in refusal(tmp_path)


@pytest.mark.parametrize("rows, closed", [(12, False), (12, True), (20_000, False)])
def test_a_stray_quote_is_named_by_its_line(tmp_path, rows, closed):
    lines = ["file,label", *(f"{i % 12}.png,{PETS[i % 12]}" for i in range(rows))]
    lines[3] = '2.png,"cat'
    lines[7] += '"' * closed
    (loose(tmp_path) / "t.csv").write_text("\n".join(lines))
    assert "line 4 opens a quote" in refusal(tmp_path)


@pytest.mark.parametrize("labels", [None, "label"])
@pytest.mark.parametrize("cell", ["{i}/{side}.png", "{side}.png"])
def test_the_work_on_namesakes_is_linear(tmp_path, labels, cell):
    def calls(count):
        root, pairs = tmp_path / str(count), [(i, side) for i in range(count) for side in "ab"]
        put(root, *(f"{i}/{side}.png" for i, side in pairs))
        lines = [f"{cell.format(i=i, side=side)},{side}" for i, side in pairs]
        (root / "t.csv").write_text("\n".join(["file,label", *lines]))
        with cProfile.Profile() as profile, contextlib.suppress(sc.BadInput):
            sc.load_data(root, labels=labels)
        return pstats.Stats(profile).total_calls

    calls(2)  # for the imports
    assert 2 < calls(160) / calls(40) < 4.5  # each against each would give up to 16


def beside(root, names, heading):
    """Class folders, and a table that cuts across them."""
    files = sorted(folders(root, *names).glob("*/*.png"))
    lines = [f"{file.name},{PETS[i]}" for i, file in enumerate(files)]
    (root / "t.csv").write_text("\n".join([f"file,{heading}", *lines]))
    return root


@pytest.mark.parametrize(
    "names, heading, classes",
    [
        ("batch nut washer", "author", "batch nut washer"),
        ("image text video", "author", "image text video"),
        ("ox test", "author", "ox test"),
        ("images_part_1 images_part_2", "kind", "cat dog"),
        ("Skin_images_1 Skin_images_2", "dx", "cat dog"),
        ("batch1 batch2", "dx", "cat dog"),
        ("images more", "label", "cat dog"),
    ],
)
def test_folders_are_the_classes_unless_they_only_store(tmp_path, names, heading, classes):
    assert sc.load_data(beside(tmp_path, names.split(), heading)).classes == classes.split()
    assert sc.load_data(tmp_path, labels="folders").classes == names.split()
    assert sc.load_data(tmp_path, labels=heading).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "names, heading", [("north south", "label"), ("ox test", "breed"), ("part1 part2", "kind")]
)
def test_folders_against_a_table_of_labels(tmp_path, capsys, names, heading):
    assert main(["--data", str(beside(tmp_path, names.split(), heading))]) == 2
    one_line(capsys, "--labels folders", f"--labels '{heading}'")
    for choice, source in (("folders", "the class folders"), (heading, f"the column '{heading}'")):
        assert main(["--data", str(tmp_path), "--labels", choice, *FLAGS]) == 0
        assert f"Labels from {source}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "names, classes, scored",
    [
        (
            "mug/p mug/q test_card/x test_card/y train_horn/x train_horn/y",
            "mug test_card train_horn",
            3,
        ),
        ("test_card train_horn", "test_card train_horn", 2),
        ("test_card/p test_card/q train_horn/x train_horn/y", "test_card train_horn", 2),
        ("pets_train/x pets_train/y pets_test/x pets_test/y junk", "x y", 8),
        ("train/x train/y figures examples", "x y", 2),
        ("cat dog/pug dog/lab", "cat dog", 2),
    ],
)
def test_split_words_and_deeper_folders(tmp_path, names, classes, scored):
    data = sc.load_data(folders(tmp_path, *names.split()))
    assert (data.classes, len(data.test_labels)) == (classes.split(), scored)


def test_a_set_beside_its_samples(tmp_path):
    folders(tmp_path, "Signs/x", "Signs/y", "samples")
    assert f"--data {tmp_path / 'Signs'}" in (said := refusal(tmp_path))
    assert "--labels folders" in said
    assert sc.load_data(tmp_path, labels="folders").classes == ["Signs", "samples"]


FILES = [f"{name}/{i}.png" for name in ("old cat", "dog") for i in range(4)]
HELD = [file for file in FILES if file[-5] in "01"]
KEPT = [file for file in FILES if file not in HELD]


def column(heading, yes, no):
    return {"t.csv": [f"file,{heading}", *(f"{f},{yes if f in HELD else no}" for f in FILES)]}


@pytest.mark.parametrize(
    "tables",
    [
        {"train.txt": KEPT, "test.txt": HELD},
        {"meta/val.txt": [file[:-4] for file in HELD]},
        {"train.csv": [f"{f},{len(f)}" for f in KEPT], "test.csv": [f"{f},{len(f)}" for f in HELD]},
        column("split", "test", "train"),
        column("is_valid", "True", "False"),
        column("is_train", "0", "1"),
        column("этап", "val", "train"),
    ],
)
def test_a_split_that_tables_give_is_honoured(tmp_path, tables):
    (put(tmp_path, *FILES) / "meta").mkdir()
    for name, lines in tables.items():
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    assert read(tmp_path) == [{f: f[:-6] for f in files} for files in (KEPT, HELD)]


def test_a_column_splits_loose_pictures_and_parquet(tmp_path):
    table(loose(tmp_path / "a") / "t.csv", "file,kind,is_valid", "{i}.png,{pet},{half}")
    assert sorted(read(tmp_path / "a")[1]) == sorted(f"img/{i}.png" for i in (2, 3, 6, 7, 10, 11))
    write_parquet(path := tmp_path / "b.parquet", X, Y)
    pq.write_table(pq.read_table(path).append_column("split", [["train"] * 7 + ["test"] * 5]), path)
    assert sc.load_data(path).test_labels.tolist() == Y[7:].tolist()


def test_folds_are_not_mixed_and_a_clash_is_refused(tmp_path, capsys):
    put(tmp_path / "a", *FILES)
    for name, files in {"train1": KEPT, "test1": HELD, "train2": HELD, "test2": KEPT}.items():
        (tmp_path / f"a/{name}.txt").write_text("\n".join(files))
    assert len(read(tmp_path / "a")[0]) == 6 and "differently" in capsys.readouterr().err
    root = folders(tmp_path / "b", "train/x", "train/y", "test/x")
    (root / "t.csv").write_text("file,split\ntrain_x0.png,test\ntrain_x1.png,train")
    assert "two ways" in refusal(root) and len(read(root, labels="folders")[1]) == 4


def test_a_tables_number_finds_its_folder(tmp_path):
    put(folders(tmp_path, "train/007", "train/016"), "test/p.png", "test/q.png")
    (tmp_path / "truth.csv").write_text("Filename;Width;ClassId\np.png;7;16\nq.png;7;7")
    assert read(tmp_path)[1] == {"test/p.png": "016", "test/q.png": "007"}


@pytest.mark.parametrize("name, answers", [("test.csv", "cat cat"), ("my_preds.csv", "cat dog")])
def test_dummy_answers_are_not_scored_on(tmp_path, capsys, name, answers):
    table(put(loose(tmp_path), "test/p.png", "test/q.png") / "train.csv", "id,label", "{i},{pet}")
    (tmp_path / name).write_text("id,label\np,{}\nq,{}".format(*answers.split()))
    assert all(file.startswith("img/") for file in read(tmp_path)[1])
    assert "a tenth" in capsys.readouterr().err


def test_parquet_beside_folders(tmp_path):
    write_parquet(tmp_path / "data/train.parquet", X, Y, ["cat", "dog"])
    assert sc.load_data(folders(tmp_path, "docs", "figures", count=9)).classes == ["cat", "dog"]
    for old, new in (("docs", "ant"), ("figures", "bee")):
        shutil.rmtree(tmp_path / old)
        folders(tmp_path, new)
    assert "data/train.parquet" in (said := refusal(tmp_path)) and "--labels folders" in said
    assert sc.load_data(tmp_path, labels="label").classes == ["cat", "dog"]
    assert sc.load_data(folders(tmp_path, "ant", "bee", count=6)).classes == ["ant", "bee"]


@pytest.mark.parametrize("other, refused", [("category", False), ("class", True)])
def test_parquets_column_with_class_names(tmp_path, other, refused):
    write_parquet(path := tmp_path / "a.parquet", X, Y, ["cat", "dog"], column="animal")
    pq.write_table(pq.read_table(path).append_column(other, pa.array(list("xyz" * 4))), path)
    assert not refused or "class, animal" in refusal(path)
    assert sc.load_data(path, labels="animal" if refused else None).classes == ["cat", "dog"]
    assert sc.load_data(path, labels=other).classes == list("xyz")


def test_shards(tmp_path):
    for name in ("train/part-00000-9f-c000.zstd", "train/part-00001-e2-c000.zstd", "test/part-0"):
        write_parquet(tmp_path / f"spark/{name}.parquet", X, Y)
    assert len(sc.load_data(tmp_path / "spark").train_labels) == 24
    write_parquet(lone := tmp_path / "hub/train-00001-of-00003.parquet", X, Y)
    assert "train-00000-of-00003, train-00002-of-00003" in refusal(lone.parent)
    assert len(sc.load_data(lone).train_labels) == 10


def test_labels_chooses_among_arrays(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, labels=Y, targets=np.arange(12) % 3)
    assert "--labels" in refusal(path) and "targets" in refusal(path, labels="answers")
    assert len(sc.load_data(path, labels="targets").classes) == 3


def first_column(root):
    table(loose(root) / "t.csv", "file,breed,species", "{i}.png,{who},{pet}")


def test_a_checkpoint_remembers_its_column(tmp_path, capsys):
    first_column(root := tmp_path / "set")
    data, path = ["--data", str(root)], str(tmp_path / "net.pt")
    assert main([*data, *FLAGS, "--labels", "species", "--save", path]) == 0
    assert main([*data, "--load", path]) == 0
    assert "not the run's own" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "heading, names, agrees",
    [
        ("file,label", "owl ant bee", False),
        ("", "bee owl ant", False),
        ("file,species", "Ant Bee Bee", False),
        ("file,label", "Ant Bee Owl", True),
        ("", "7 8 9", True),
    ],
)
def test_a_table_may_rename_the_classes_but_not_swap_them(tmp_path, heading, names, agrees):
    folders(tmp_path, *(classes := ["ant", "bee", "owl"]))
    lines = [
        f"{c}{i}.png,{n}" for c, n in zip(classes, names.split(), strict=True) for i in range(4)
    ]
    (tmp_path / "t.csv").write_text("\n".join([heading, *lines]))
    assert agrees or "--labels folders" in refusal(tmp_path)
    assert sc.load_data(tmp_path, labels=None if agrees else "folders").classes == classes


@pytest.mark.parametrize("with_table", [False, True])
def test_the_folders_of_a_repository_are_no_classes(tmp_path, with_table):
    put(tmp_path, "docs/plot.png", "docs/logo.png")
    loose(tmp_path / "code/data")
    if with_table:
        table(tmp_path / "code/data/t.txt", "", "img/{i}.png {pet}")
    assert "--labels folders" in refusal(tmp_path)
    assert not with_table or sc.load_data(tmp_path, labels="2").classes == ["cat", "dog"]


def test_photos_with_masks_beside_them(tmp_path):
    names = [f"{pet}/{i}" for i, pet in enumerate(PETS)]
    put(tmp_path / "a", *(name + end for name in names for end in (".bmp", ".tif")))
    assert f"--data '{tmp_path}/a/*.bmp'" in refusal(tmp_path / "a")
    put(tmp_path / "b", *(name + end for name in names for end in (".png", "_mask.png")))
    for path, end in (("a/*.bmp", ".bmp"), ("b", ".png")):
        found = sc.identify(sc.load_data(tmp_path / path), sc.settings()).paths
        assert sorted(found) == sorted(f"{tmp_path}/{path[0]}/{name}{end}" for name in names)


def test_a_folder_inside_an_archive_that_is_offered_can_be_given(tmp_path):
    folders(tmp_path / "set", "Signs/x", "Signs/y", "samples")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    offered = re.search(r"--data (\S+)", refusal(archive))[1]
    assert sc.load_data(offered).classes == ["x", "y"]
    assert "no such folder" in refusal(f"{archive}/absent")


def test_classes_may_be_called_what_a_repositorys_folders_are(tmp_path):
    names = ["documents", "notebooks", "pens"]
    write_folders(tmp_path, *arrays(30, (9, 9), 3), names)
    assert sc.load_data(tmp_path).classes == names


@pytest.mark.parametrize("form", ["folders", "npz", "cifar", "demo"])
def test_labels_is_never_ignored(tmp_path, like_cifar, form):
    x, y = arrays(30, (9, 9), 3)
    np.savez(tmp_path / "set.npz", x=x, y=y)
    paths = {"folders": write_folders(tmp_path / "set", x, y), "npz": tmp_path / "set.npz"}
    with pytest.raises(sc.BadInput, match="labels"):
        sc.load_data((paths | {"cifar": like_cifar, "demo": "demo"})[form], labels="breed")
