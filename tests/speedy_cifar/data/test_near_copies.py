"""Test images that are training images saved again are left out; those that look alike are not."""

import numpy as np
import pytest
import torch
from PIL import Image

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.near_copies import near_copies
from tests.datasets import encoded, glyphs
from tests.helpers import train


def as_jpegs(images, quality):
    pictures = (Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images)
    again = [np.array(Image.open(encoded(p, "JPEG", quality=quality))) for p in pictures]
    return torch.from_numpy(np.stack(again)).permute(0, 3, 1, 2)


def photos(count, seed=0):
    """Smooth, as photos are."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return (255 * torch.nn.functional.interpolate(coarse, 32, mode="bilinear")).byte()


CHANGES = {
    "a fine JPEG": lambda images: as_jpegs(images, 98),
    "a usual JPEG": lambda images: as_jpegs(images, 75),
    "darker": lambda images: (images * 0.85).byte(),
    "lighter": lambda images: (images.int() + 12).clamp(max=255).byte(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_left_out_and_the_others_are_scored(change, capsys):
    images, labels = photos(300), torch.arange(300) % 2
    test = torch.cat([CHANGES[change](images[:30]), photos(20, seed=1)])
    record = train((images, labels, test, labels[:50]), epochs=0.2)[1]
    assert record["scored_ids"] == list(range(30, 50)) and record["left_out"] == 30
    assert "30 test images are copies or near copies" in capsys.readouterr().err


@pytest.mark.parametrize("validation", [0, 0.2])
def test_a_held_out_image_has_no_near_copy_that_trains(validation):
    images = photos(100)
    data = sc.load_data(
        (torch.cat([images, as_jpegs(images, 90), photos(100, 1)]), torch.arange(300) % 2)
    )
    found = sc.identify(data, sc.settings(validation=validation))
    assert found.left_out and len(found.scored)
    trained = {image.numpy().tobytes() for image in found.data.train_images}
    twins = zip(images, as_jpegs(images, 90), strict=True)
    seen = [pair for pair in twins if {x.numpy().tobytes() for x in pair} & trained]
    assert not any(torch.equal(x, y) for x in found.data.test_images for p in seen for y in p)


def test_a_checkpoint_is_scored_on_the_images_that_its_run_was(tmp_path, capsys):
    images, labels = photos(100), np.arange(100) % 2
    test = torch.cat([as_jpegs(images[:10], 90), photos(20, seed=1)])
    np.savez(path := tmp_path / "set.npz", images, labels, test, labels[:30])
    sc.save_checkpoint(tmp_path / "net.pt", train(path, epochs=0.5))
    assert main(["--load", str(tmp_path / "net.pt"), "--data", str(path)]) == 0
    said = capsys.readouterr().out
    assert "on 20 test images" in said and "10 more are left out" in said


def test_images_that_only_look_alike_are_kept():
    """A part with a small scratch, the same shape in another colour, and plain colours."""
    parts = photos(1).repeat(200, 1, 1, 1)
    for place, part in enumerate(parts):
        y, x = divmod(place, 15)
        part[:, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2] = 255
    plain = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    for images in (parts, plain):
        assert not near_copies(images[::4], images[torch.arange(200) % 4 > 0]).any()
    assert not near_copies(photos(50).flip(1), photos(50)).any()


def test_noisy_digits_are_kept():
    images = glyphs("0123456789", 1200).train_images
    noise = torch.randint(20, images.shape, generator=torch.Generator().manual_seed(0))
    images = (images // 2 + noise).byte()
    assert not near_copies(images[:200], images[200:]).any()


@pytest.mark.cifar
@pytest.mark.slow
def test_cifars_test_set_stays_whole_though_it_has_near_copies(cifar):
    print(count := near_copies(cifar.test_images, cifar.train_images).sum())
    assert 10 < count < 100
    assert len(sc.identify(cifar, sc.settings()).scored) == 10_000


@pytest.mark.cifar
@pytest.mark.slow
def test_nearly_all_copies_of_real_photos_are_found(cifar):
    """With -s, it prints the figures of docs/results.md."""
    some = cifar.train_images[:500]
    copies = {quality: as_jpegs(some, quality) for quality in (98, 75, 50, 30)}
    copies["darker"] = (some * 0.8).round().byte()
    found = near_copies(torch.cat([*copies.values()]), cifar.train_images).view(-1, 500)
    print(shares := dict(zip(copies, found.float().mean(1).tolist(), strict=True)))
    assert min(shares[98], shares[75], shares["darker"]) > 0.98 and shares[50] > 0.9
