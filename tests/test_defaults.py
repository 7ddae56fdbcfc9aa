"""The defaults that suit themselves to the data, and who is said to have set each."""

import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import speedy_cifar as sc
from lab.shared import cost
from speedy_cifar.command import main
from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.sets import Data
from speedy_cifar.recipes.suiting import mirror_keeps_the_class, plan
from tests.datasets import arrays
from tests.helpers import FLAGS, written


def glyphs(characters, count=240):
    rng, images = np.random.default_rng(0), []
    for i in range(count):
        picture, font = Image.new("L", (16, 16)), ImageFont.load_default(int(rng.integers(12, 15)))
        place = tuple(8 + rng.integers(-1, 2, 2))
        ImageDraw.Draw(picture).text(place, characters[i % len(characters)], 200, font, "mm")
        images.append(np.asarray(picture) + rng.integers(0, 50, (16, 16), np.uint8))
    return make_data(np.stack(images), np.arange(count) % len(characters))


def suited(data, recipe="speedy", **overrides):
    return plan(data, recipe, overrides).h


@pytest.mark.parametrize("characters, mirror", [("bdpq", False), ("2359", False), ("AOTX", True)])
def test_it_mirrors_only_where_that_keeps_the_class(characters, mirror):
    data = glyphs(characters)
    assert suited(data)["mirror"] == mirror
    assert suited(data, mirror=not mirror)["mirror"] != mirror  # the user's choice wins


def test_images_that_show_nothing_either_way_are_not_mirrored():
    assert not suited(make_data(*arrays(200, (12, 12), 2)))["mirror"]


@pytest.mark.cifar
@pytest.mark.parametrize("count", [300, 50_000])
def test_photos_are_mirrored(cifar, count):
    assert mirror_keeps_the_class(cifar.train_images[:count], cifar.train_labels[:count])


@pytest.mark.cifar
@pytest.mark.parametrize("changes", [{}, {"validation": 0.1, "subset": 0.1}])
def test_cifar_keeps_its_numbers(cifar, changes):
    assert suited(cifar, "fast", **changes) == sc.settings("fast", **changes)


def test_the_test_images_have_no_say_in_the_mirror():
    symmetric, letters = glyphs("AOTX"), glyphs("bdpq", 2000)
    assert suited(Data(*symmetric[:2], *letters[:2], symmetric.classes))["mirror"]


@pytest.mark.parametrize("count", [50, 500, 5000, 45_000])
def test_the_batch_shrinks_until_there_are_enough_steps_but_not_too_far(recipe, count):
    images = torch.randint(256, (count + 1, 1, 3, 3), dtype=torch.uint8)
    data = Data(images[1:], torch.arange(count) % 2, images[:1], torch.tensor([0]), ["a", "b"])
    batch, usual = (
        suited(data, recipe, mirror=True)["batch_size"],
        sc.settings(recipe)["batch_size"],
    )
    assert batch == 32 if count < 1000 else count // batch >= 24
    assert batch == usual or count // (2 * batch) < 24
    assert suited(data, recipe, mirror=True, batch_size=usual)["batch_size"] == usual


def test_a_run_says_who_set_what(tmp_path, capsys):
    script = written(tmp_path / "mine.py", more='hyp["batch_size"] = 100')
    sc.train(glyphs("bdpq"), "fast", width=4, epochs=1)
    sc.train(glyphs("bdpq"), width=4, epochs=1, script=script)  # its own batch stays
    recipe, *others = re.findall("Set by (.*)", capsys.readouterr().out)
    assert recipe.startswith("the recipe: ") and "muon=True" in recipe and " epochs" not in recipe
    yours = "you: epochs=1 width=4"
    assert others == [
        "the data: batch_size=32 mirror=False",
        yours,
        "the data: mirror=False",
        yours,
    ]


@pytest.mark.slow
def test_with_no_flags_a_small_set_of_mirrored_letters_is_learnt(recipe):
    assert sc.train(glyphs("bdpq", 400), recipe, width=16, verbose=False)[1]["accuracy"] > 0.9


def test_with_many_classes_no_table_of_images_by_classes_is_made(tmp_path):
    x, y = arrays(4064, (9, 9))
    np.savez(path := tmp_path / "set.npz", x[:64], y[:64], x[64:], y[64:], classes=range(10_000))
    data, saved = ["--data", str(path)], f"{tmp_path}/net.pt"
    with cost.Meter() as meter:
        assert main([*data, *FLAGS, "--width", "2", "--epochs", "1", "--save", saved]) == 0
        assert main([*data, "--load", saved]) == 0
    assert meter.peak < 4000 * 10_000 * 4  # the bytes of one such table
