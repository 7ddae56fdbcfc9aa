import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import main
from tests import pieces

RAW = main.Scale(torch.zeros(3), torch.ones(3))


def loader(images, scale=RAW, **overrides):
    labels = torch.arange(len(images)) % 10
    data = main.Data(images, labels, images, labels, list("0123456789"), "made up")
    return main.Loader(data, main.settings(**overrides), scale, torch.Generator().manual_seed(0))


def noise(n, height=12, width=12):
    return torch.randint(256, (n, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def epoch(source, cutmix=0):
    count = len(source.error)
    return next(source.batches(torch.arange(count), count, cutmix))[1:]


def which_crops(source, reach):
    found = []
    for image, seen in zip(source.data.train_images, epoch(source)[0], strict=True):
        (key,) = [k for k, c in pieces.crops(image.float(), reach).items() if c.equal(seen)]
        found.append(key)
    return found


@given(st.integers(9, 20), st.integers(9, 20), st.integers(0, 4))
def test_the_gather_gives_a_crop_of_the_padded_image(height, width, reach):
    assert len(which_crops(loader(noise(4, height, width), translate=reach), reach)) == 4


def test_every_crop_and_side_occurs():
    found = which_crops(loader(noise(600)), 2)
    assert len(set(found)) == 50
    assert 0.42 < np.mean([mirrored for *_, mirrored in found]) < 0.58
    assert not any(key[2] for key in which_crops(loader(noise(30), mirror=False), 2))


def test_alternate_mirror_shows_the_other_side_next_time():
    source = loader(noise(40), alternate_mirror=True)
    first, second = ([key[2] for key in which_crops(source, 2)] for _ in range(2))
    assert 10 < sum(first) < 30 and second == [not side for side in first]


def test_cutmix_pastes_a_whole_square_and_shares_the_label_by_area():
    flat = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    pieces.check_cutmix(*epoch(loader(flat), cutmix=3))


def test_scaling_then_brightness_then_contrast():
    images = noise(400)
    scale = main.Scale.of(images)
    std, mean = torch.std_mean(images.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(torch.stack(list(scale)), torch.stack([mean, std]).float())
    still = {"translate": 0, "mirror": False, "brightness": 0.14, "contrast": 0.13}
    plain = (images - mean[:, None, None]) / std[:, None, None]
    pieces.check_jitter(epoch(loader(images, scale, **still))[0], plain.float())


def test_hard_examples_are_drawn_as_numpy_draws_without_replacement():
    error, rng = torch.tensor([0, 0, 0.05, 0.1, 0.3, 1]), np.random.default_rng(0)
    weights = (error.double() + 0.02).numpy()
    ours = torch.stack([main.hard_examples(error, 3, None) for _ in range(4000)])
    theirs = [rng.choice(6, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)]
    assert all(len(set(draw)) == 3 for draw in ours.tolist())
    assert np.abs(np.bincount(ours.flatten()) - np.bincount(np.ravel(theirs))).max() < 140


def test_an_epoch_of_hard_examples_is_shuffled():
    source = loader(noise(1000))
    source.error = (torch.arange(1000) < 300).float()
    hard = source.error[source.draw(600, hard=True)]
    assert hard.sum() > 295 and abs(hard[:300].mean() - hard[300:].mean()) < 0.15
    assert source.error[source.draw(600, hard=False)].sum() < 210


def test_resizing_is_bilinear_without_antialiasing():
    images = torch.randn(2, 3, 32, 32)
    rows = torch.lerp(images[:, :, 1::4], images[:, :, 2::4], 0.5)
    expected = torch.lerp(rows[..., 1::4], rows[..., 2::4], 0.5)
    torch.testing.assert_close(main.resize(images, (8, 8)), expected)
