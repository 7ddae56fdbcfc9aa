"""The defaults that suit themselves to the data, and who is said to have set each."""

import re
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.sets import Data
from speedy_cifar.runs.plan import plan
from speedy_cifar.scripts import script_for
from tests.datasets import arrays, glyphs
from tests.helpers import FLAGS, one_line, stock, tensors, train, written


def suited(data, recipe="speedy", **overrides):
    return plan(data, *script_for(recipe), overrides).h


@pytest.mark.parametrize("characters", ["bdpq", "AOTX"])
def test_another_set_is_mirrored_only_if_asked_and_the_heading_says_so(capsys, characters):
    assert not sc.train(glyphs(characters), width=4, epochs=0.2)[1]["hyp"]["mirror"]
    assert "Pass --mirror if" in capsys.readouterr().out
    assert sc.train(glyphs(characters), width=4, epochs=0.2, mirror=True)[1]["hyp"]["mirror"]
    assert "--mirror" not in capsys.readouterr().out


def test_cifar_is_known_by_its_content_and_not_by_its_format(like_cifar):
    assert not suited(sc.load_data(like_cifar))["mirror"]


@pytest.mark.cifar
def test_cifar_is_mirrored_in_any_format_and_size(cifar):
    x, y = cifar.train_images[:300].permute(0, 2, 3, 1).numpy(), cifar.train_labels[:300]
    assert all(suited(sc.load_data((x, y), size))["mirror"] for size in (0, 16))
    part, _ = sc.select(cifar, sc.settings(validation=0.1, subset=0.001))
    assert suited(part._replace(train_labels=part.train_labels.flip(0)))["mirror"]


@pytest.mark.cifar
@pytest.mark.parametrize("changes", [{}, {"validation": 0.1}, {"batch_size": 256}])
def test_cifar_keeps_its_numbers(cifar, changes):
    assert suited(cifar, "fast", **changes) == sc.settings("fast", **changes)


@pytest.mark.cifar
def test_a_hundredth_of_cifar_gets_the_batch_of_any_500_images(cifar):
    assert suited(cifar, subset=0.01)["batch_size"] == 32


def test_the_rates_follow_a_smaller_batch_unless_they_are_given(recipe):
    usual, h = sc.settings(recipe), suited(glyphs("AOTX"), recipe, lr=0.5)
    assert h["bias_lr"] == pytest.approx(usual["bias_lr"] * (32 / usual["batch_size"]) ** 0.5)
    assert (h["batch_size"], h["lr"]) == (32, 0.5)


def test_a_model_that_takes_one_size_gets_no_smaller_images(tiny, capsys):
    def linear(channels, classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, classes))

    assert sc.train(tiny, make_model=linear, epochs=1)[1]["hyp"]["start_scale"] == 1
    assert "Set by your model: start_scale=1" in capsys.readouterr().out
    assert train(tiny, make_model=stock())[1]["hyp"]["start_scale"] < 1


@pytest.mark.parametrize("count", [50, 500, 5000, 45_000])
def test_the_batch_shrinks_until_there_are_enough_steps_but_not_too_far(recipe, count):
    images = torch.randint(256, (count + 1, 1, 9, 9), dtype=torch.uint8)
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
    sc.train(glyphs("bdpq"), "95", width=4, epochs=1, lr=0.1, bias_lr=1)
    sc.train(glyphs("bdpq"), width=4, epochs=1, script=script)  # its own batch stays
    recipe, *others = re.findall("Set by (.*)", capsys.readouterr().out)
    assert recipe.startswith("the recipe: ") and "cutmix=" in recipe and "epochs" not in recipe
    assert others == [
        "the data: batch_size=32 mirror=False",
        "you: epochs=1 width=4 lr=0.1 bias_lr=1",
        "the data: mirror=False",
        "you: epochs=1 width=4",
    ]


@pytest.mark.slow
def test_with_no_flags_a_small_set_of_mirrored_letters_is_learnt(recipe):
    assert sc.train(glyphs("bdpq", 400), recipe, width=16, verbose=False)[1]["accuracy"] > 0.9


class Largest(TorchDispatchMode):
    """The most bytes that were alive at once, in the results of operations."""

    def __init__(self):
        super().__init__()
        self.bytes, self.alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.alive.update(tensor.untyped_storage() for tensor in tensors(out))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return out


def test_with_many_classes_a_run_needs_room_for_its_logits_and_load_does_not(
    tmp_path, patch, capsys
):
    x, y = arrays(4064, (9, 9))
    np.savez(path := tmp_path / "set.npz", x[:64], y[:64], x[64:], y[64:], classes=range(10_000))
    data, saved = ["--data", str(path)], f"{tmp_path}/net.pt"
    training = [*data, *FLAGS, "--width", "2", "--epochs", "1", "--save", saved]
    assert main([*training, "--validation", "0.2"]) == 0
    patch("ram", lambda: 4000 * 10_000 * 4)  # the bytes of one table of images by classes
    assert main(training) == 2
    one_line(capsys, "4,000 images in 10,000 classes")
    with Largest() as largest:
        assert main([*data, "--load", saved]) == 0
    assert 0 < largest.bytes < 4000 * 10_000 * 4
