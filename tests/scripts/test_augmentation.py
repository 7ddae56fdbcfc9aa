import copy
import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from tests.helpers import FAST, SCRIPT, STILL, module_of

pytestmark = pytest.mark.stock


Batch = namedtuple("Batch", "ids images targets")


def set_of(images, recipe, **changes):
    script, labels = module_of(recipe), torch.arange(len(images)) % 10
    h = script.hyp | STILL | {"batch_size": len(images), "epochs": 1} | changes
    return script.Data(images, labels, images, labels, 10), h


def loader_of(images, recipe="speedy", **changes):
    label_probs = [torch.zeros(len(images))] * (recipe == "fast")
    batches = module_of(recipe).batches(*set_of(images, recipe, **changes), *label_probs)
    return itertools.starmap(Batch, batches)


def noise(count, height=12, width=12):
    return torch.randn(count, 3, height, width)


def which_crops(images, batch, reach):
    """For each image of the batch, by its row of the set: its shift and its side."""
    found = {}
    for row, seen in zip(batch.ids.tolist(), batch.images, strict=True):
        (found[row],) = [k for k, c in oracles.crops(images[row], reach).items() if c.equal(seen)]
    return found


@given(
    st.sampled_from(["speedy", "fast"]), st.integers(9, 20), st.integers(9, 20), st.integers(0, 4)
)
def test_a_batch_holds_crops_of_the_padded_images(recipe, height, width, reach):
    (batch,) = loader_of(images := noise(4, height, width), recipe, translate=reach, mirror=True)
    assert len(which_crops(images, batch, reach)) == 4


@pytest.mark.parametrize("alternate", [False, True])
def test_every_crop_and_side_occurs(recipe, alternate):
    how = {"translate": 2, "mirror": True, "alternate_mirror": alternate}
    (batch,) = loader_of(images := noise(600), recipe, **how)
    found = which_crops(images, batch, 2).values()
    assert len(set(found)) == 50
    assert 0.42 < np.mean([mirrored for *_, mirrored in found]) < 0.58
    (batch,) = loader_of(images[:30], recipe, translate=2)
    assert not any(key[2] for key in which_crops(images, batch, 2).values())


def test_an_epoch_shows_each_image_once_with_its_label(recipe):
    batches = list(loader_of(noise(103), recipe, batch_size=5))
    ids = torch.cat([batch.ids for batch in batches]).tolist()
    assert len(set(ids)) == 100 and ids != sorted(ids)
    assert len(batches) == 20
    assert all(batch.targets.argmax(1).equal(batch.ids % 10) for batch in batches)


def test_alternate_mirror_shows_the_other_side_next_time(recipe):
    images, sides = noise(40), [[] for _ in range(40)]
    for batch in loader_of(images, recipe, mirror=True, alternate_mirror=True, epochs=5):
        for row, (*_, mirrored) in which_crops(images, batch, 0).items():
            sides[row].append(mirrored)
    assert 10 < sum(shown[0] for shown in sides) < 30
    assert all(a != b for shown in sides for a, b in itertools.pairwise(shown))


def test_cutmix_pastes_a_whole_square_and_shares_the_label_by_area(recipe):
    flat = torch.arange(200.0).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    targets = F.one_hot(torch.arange(200) % 10).float()
    oracles.check_cutmix(*module_of(recipe).cutmix(flat, targets, 3))


@pytest.mark.parametrize("epochs", [5, 20])
def test_cutmix_starts_at_its_fraction_of_any_run(epochs):
    batches = loader_of(noise(10), cutmix=3, cutmix_from=0.6, epochs=epochs)
    mixed = [bool((batch.targets.amax(1) < 1).any()) for batch in batches]
    assert mixed == [step >= 0.6 * epochs for step in range(epochs)]


@pytest.mark.parametrize("recipe", ["speedy", "fast"])
def test_brightness_and_then_contrast(recipe):
    (batch,) = loader_of(images := noise(400), recipe, brightness=0.14, contrast=0.13)
    oracles.check_jitter(batch.images, images[batch.ids])


def test_the_loop_notes_each_images_last_belief_for_its_batches(monkeypatch):
    def batches(data, h, label_probs, real=FAST.batches):
        shared.append(label_probs)
        for batch in real(data, h, label_probs):
            yield shared.append(batch) or batch

    data, h = set_of(noise(50), "fast", batch_size=20, start_scale=1, precision="fp32")
    net, shared = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 10)), []
    before = copy.deepcopy(net)
    monkeypatch.setattr(FAST, "batches", batches)
    next(FAST.train_steps(net, data, h))
    label_probs, (ids, images, _) = shared
    torch.testing.assert_close(label_probs[ids], before(images).softmax(1)[range(20), ids % 10])
    assert label_probs.count_nonzero() == 20


HARD = {"full_epochs": 2, "sample_share": 0.5, "label_smoothing": 0.1}


def test_hard_examples_are_drawn_as_numpy_draws_without_replacement():
    error, rng = torch.tensor([0, 0, 0.05, 0.1, 0.3, 1]), np.random.default_rng(0)
    given, weights = set_of(noise(6), "fast", **HARD), (error.double() + 0.02).numpy()
    label_probs = 0.91 * (1 - error)  # the smoothed label asks for 0.91
    ours = torch.cat([FAST.choose(label_probs, 2, *given) for _ in range(4000)])
    theirs = [rng.choice(6, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)]
    assert all(len(set(draw)) == 3 for draw in ours.tolist())
    assert np.abs(np.bincount(ours.flatten()) - np.bincount(np.ravel(theirs))).max() < 140
    first, last = (ours[:, place].bincount() for place in (0, -1))
    assert (first - last).abs().max() < 140  # the hardest do not come first


@pytest.mark.parametrize("hard, epoch, drawn", [(True, 2, 300), (False, 2, 150), (True, 1, 300)])
def test_only_later_epochs_prefer_hard_examples(hard, epoch, drawn):
    given = set_of(noise(1000), "fast", **HARD, hard_examples=hard)
    ids = FAST.choose((torch.arange(1000) >= 300).float(), epoch, *given)
    assert ids.numel() == (500 if epoch == 2 else 1000)
    assert int((ids < 300).sum()) == pytest.approx(drawn, abs=25)


def test_a_fraction_of_an_epoch_is_no_harder_than_a_whole_one(monkeypatch):
    sizes, real = [], FAST.choose
    monkeypatch.setattr(FAST, "choose", lambda *a, **k: sizes.append(real(*a, **k)) or sizes[-1])
    assert len(list(loader_of(noise(128), "fast", **HARD, batch_size=32, epochs=3.25))) == 13
    assert [plan.numel() for plan in sizes] == [128, 128, 64, 64]


def test_resizing_is_bilinear_without_antialiasing():
    images = torch.randn(2, 3, 48, 48)
    rows = torch.lerp(images[:, :, 1::4], images[:, :, 2::4], 0.5)
    expected = torch.lerp(rows[..., 1::4], rows[..., 2::4], 0.5)
    torch.testing.assert_close(
        SCRIPT.shrink(images, 0, SCRIPT.hyp | {"start_scale": 0.25}), expected
    )
