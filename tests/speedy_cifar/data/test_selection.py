"""No score counts an image that the net has trained on."""

import json

import numpy as np
import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.sets import Data
from tests.datasets import arrays, write_folders
from tests.helpers import STILL, as_in, one_line, train

X, Y = arrays(200, (12, 12, 3), 4)


def images_in(*arrays):
    return {image.tobytes() for array in arrays for image in array}


@pytest.mark.parametrize("changes", [{}, {"subset": 0.5}, {"indices": range(50, 100)}])
def test_copies_of_training_images_are_left_out_and_counted(capsys, changes):
    mislabelled = (Y[90:130] + 1) % 4
    record = train((X[:100], Y[:100], X[90:130], mislabelled), **changes)[1]
    assert record["scored_ids"] == list(range(10, 40)) and record["test_examples"] == 30
    assert record["left_out"] == 10 and "10 test images are copies" in capsys.readouterr().err


def test_a_test_set_of_nothing_but_copies_is_refused():
    with pytest.raises(sc.BadInput, match="every image.*--validation"):
        train((X, Y, X[:20], Y[:20]))


@pytest.mark.parametrize(
    "first, copies, scored", [("apple", 10, 10_000), ("apple", 500, 9500), ("other", 10, 9990)]
)
def test_only_cifars_few_copies_are_scored_as_everyone_scores_them(first, copies, scored):
    names = [first, "aquarium_fish", "baby", *map(str, range(97))]
    images, labels = (
        torch.randint(256, (60_000, 1, 3, 3), dtype=torch.uint8),
        torch.arange(60_000) % 100,
    )
    images[-copies:] = images[:copies]
    data = Data(images[:50_000], labels[:50_000], images[50_000:], labels[50_000:], names)
    assert len(sc.identify(data, sc.settings()).scored) == scored


@pytest.fixture
def first(tmp_path):
    """A checkpoint of the first 120 images, and the rows that it trained on."""
    np.savez(tmp_path / "small.npz", x=X[:120], y=Y[:120])
    np.savez(tmp_path / "grown.npz", x=X, y=Y)
    net, record = train(tmp_path / "small.npz")
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    return tmp_path / "net.pt", set(range(120)) - set(record["scored_ids"])


@pytest.mark.parametrize("validation", [0, 0.2])
@pytest.mark.parametrize("size", [0, 16])
def test_fine_tuning_holds_out_only_new_images_at_any_size(first, tmp_path, validation, size):
    path, seen = first
    grown = sc.load_data(tmp_path / "grown.npz", size)
    in_file = torch.cat(grown.rows)  # each image's row in X
    record = train(grown, start_from=path, validation=validation)[1]
    assert len(record["scored_ids"]) == (36 if validation else 20)
    assert seen.isdisjoint(in_file[record["scored_ids"]].tolist())


def test_a_checkpoint_remembers_what_its_ancestors_trained_on(first, tmp_path, capsys):
    path, seen = first
    sc.save_checkpoint(path, *train((X[120:180], Y[120:180], X[190:], Y[190:]), start_from=path))
    load = ["--load", str(path), "--out", str(tmp_path), "--data"]
    assert main([*load, str(write_folders(tmp_path / "all", X, Y))]) == 0  # in another format
    scores = json.loads((tmp_path / "scores.jsonl").read_text())
    count = len(seen) + 60
    assert (scores["left_out"], scores["examples"], scores["checked"]) == (count, 200 - count, True)
    assert f"{count} more are left out" in capsys.readouterr().out
    assert main([*load, str(write_folders(tmp_path / "old", X[120:180], Y[120:180]))]) == 2
    one_line(capsys, "trained on all")


def test_validation_on_images_that_all_trained_the_checkpoint_is_refused(first, tmp_path):
    with pytest.raises(sc.BadInput, match="add new images"):
        train(tmp_path / "small.npz", start_from=first[0], validation=0.1)


def test_a_trained_net_inside_ones_own_model_is_not_scored_on_its_images(first, tmp_path):
    def around(*_):
        return torch.nn.Sequential(sc.load_checkpoint(first[0])[0])

    with pytest.raises(sc.BadInput, match="start_from"):
        train((X[120:], Y[120:], X[:40], Y[:40]), make_model=around)


def test_without_hashes_the_score_says_so_and_so_do_its_descendants(first, tmp_path, capsys):
    path, _ = first
    saved = torch.load(path, weights_only=True)
    del saved["trained_on"]
    torch.save(saved, path)
    for _ in range(2):
        assert main(["--load", str(path), "--data", str(tmp_path / "grown.npz")]) == 0
        assert "could not be checked" in capsys.readouterr().out
        sc.save_checkpoint(path, *train(tmp_path / "small.npz", start_from=path))


@pytest.mark.parametrize("copies", [5, 30, 400])
def test_about_a_tenth_is_held_out_wherever_a_group_of_copies_falls(copies):
    for level in range(12):
        blank = np.full((copies, 12, 12, 3), level, np.uint8)
        data = make_data(np.concatenate([X, blank]), np.concatenate([Y, np.zeros(copies, int)]))
        assert 0.1 * 200 <= len(data.test_labels) < 0.12 * (200 + copies)
        assert (data.train_labels == 0).sum() >= copies + 0.75 * 50  # the class keeps its others
        assert not images_in(data.test_images.numpy()) & images_in(data.train_images.numpy())


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("validation", [0, 0.25])
@pytest.mark.stock
def test_every_id_names_its_own_file(tmp_path, split, loaded, validation):
    write_folders(tmp_path / ("train" if split else ""), X[:60], Y[:60])
    if split:
        write_folders(tmp_path / "test", X[60:80], Y[60:80])
    data, shown = sc.load_data(tmp_path), []
    paths = sc.identify(data, sc.settings()).paths

    def pictures(ids):
        return torch.stack([sc.read_picture(paths[i], (3, 12, 12)) for i in ids])

    def check(run):
        torch.testing.assert_close(shown[-1], as_in(run, pictures(run.batch.ids)))

    own = {"augment": lambda x, y: shown.append(x) or (x, y), "callback": check}
    changes = STILL | {"validation": validation, "tta_share": 1.0}
    net, record = train(data if loaded else tmp_path, **own, **changes)
    logits = sc.predict(net, record, pictures(record["scored_ids"]), "cpu")
    torch.testing.assert_close(logits, record["logits"])


@pytest.mark.parametrize("sizes", [(0, 16), (16, 0), (10, 16)])
@pytest.mark.parametrize("first_as_folders", [False, True])
def test_an_image_is_known_in_another_format_at_another_size(tmp_path, sizes, first_as_folders):
    def saved(name, as_folders, trained, scored):
        if as_folders:
            write_folders(tmp_path / name / "train", X[trained], Y[trained])
            return write_folders(tmp_path / name / "test", X[scored], Y[scored]).parent
        images = X.transpose(0, 3, 1, 2)
        np.savez(tmp_path / name, images[trained], Y[trained], images[scored], Y[scored])
        return tmp_path / f"{name}.npz"

    old = saved("old", first_as_folders, slice(60), slice(180, 200))
    new = saved("new", not first_as_folders, slice(100, 160), slice(45, 85))
    sc.save_checkpoint(tmp_path / "net.pt", *train(sc.load_data(old, sizes[0]), epochs=0.5))
    record = train(sc.load_data(new, sizes[1]), start_from=tmp_path / "net.pt", epochs=0.5)[1]
    assert (record["left_out"], record["test_examples"]) == (15, 25)
