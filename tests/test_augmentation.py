import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from speedy_cifar.data.sets import Data
from speedy_cifar.recipes.examples import hard_examples
from speedy_cifar.recipes.images import resize
from tests import pieces
from tests.helpers import SCRIPT, started

STILL = {"translate": 0, "mirror": False, "cutmix": 0}


def run_on(images, **overrides):
    labels = torch.arange(len(images)) % 10
    data = Data(images, labels, images, labels, list("0123456789"))
    return started(data, batch_size=len(images), whiten=False, **STILL | overrides)


def noise(n, height=12, width=12):
    return torch.randint(256, (n, 3, height, width), dtype=torch.uint8)


def whole_set(run):
    return run.augment(torch.arange(len(run.data.train_labels)))


def which_crops(run):
    found = []
    for image, seen in zip(run.normalise(run.data.train_images), whole_set(run)[0], strict=True):
        (key,) = [k for k, c in pieces.crops(image, run.h["translate"]).items() if c.equal(seen)]
        found.append(key)
    return found


@given(st.integers(9, 20), st.integers(9, 20), st.integers(0, 4))
def test_a_batch_holds_crops_of_the_padded_images(height, width, reach):
    assert len(which_crops(run_on(noise(4, height, width), translate=reach, mirror=True))) == 4


def test_every_crop_and_side_occurs():
    found = which_crops(run_on(noise(600), translate=2, mirror=True))
    assert len(set(found)) == 50
    assert 0.42 < np.mean([mirrored for *_, mirrored in found]) < 0.58
    assert not any(key[2] for key in which_crops(run_on(noise(30), translate=2)))


def test_alternate_mirror_shows_the_other_side_next_time():
    run = run_on(noise(40), mirror=True, alternate_mirror=True)
    first, second = ([key[2] for key in which_crops(run)] for _ in range(2))
    assert 10 < sum(first) < 30 and second == [not side for side in first]


def test_cutmix_pastes_a_whole_square_and_shares_the_label_by_area():
    flat = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    pieces.check_cutmix(*SCRIPT.cutmix(flat, F.one_hot(torch.arange(200) % 10).float(), 3))


def test_scaling_then_brightness_then_contrast():
    run = run_on(images := noise(400), brightness=0.14, contrast=0.13)
    std, mean = torch.std_mean(images.double(), (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close([run.mean, run.std], [mean[0].float(), std[0].float()])
    pieces.check_jitter(whole_set(run)[0], ((images - mean) / std).float())


def test_hard_examples_are_drawn_as_numpy_draws_without_replacement():
    error, rng = torch.tensor([0, 0, 0.05, 0.1, 0.3, 1]), np.random.default_rng(0)
    weights = (error.double() + 0.02).numpy()
    ours = torch.stack([hard_examples(error, 3) for _ in range(4000)])
    theirs = [rng.choice(6, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)]
    assert all(len(set(draw)) == 3 for draw in ours.tolist())
    assert np.abs(np.bincount(ours.flatten()) - np.bincount(np.ravel(theirs))).max() < 140


def test_an_epoch_of_hard_examples_is_shuffled():
    def errors_drawn(hard):
        run = run_on(noise(1000), sample_share=0.6, full_epochs=0, hard_examples=hard)
        run.beliefs[300:] = 1
        return run.errors()[run.shuffle().flatten()]

    hard = errors_drawn(True)
    assert hard.sum() > 295 and abs(hard[:300].mean() - hard[300:].mean()) < 0.15
    assert errors_drawn(False).sum() < 210


def test_resizing_is_bilinear_without_antialiasing():
    images = torch.randn(2, 3, 32, 32)
    rows = torch.lerp(images[:, :, 1::4], images[:, :, 2::4], 0.5)
    expected = torch.lerp(rows[..., 1::4], rows[..., 2::4], 0.5)
    torch.testing.assert_close(resize(images, (8, 8)), expected)
