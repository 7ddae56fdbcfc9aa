"""Finding test images that are training images saved again: as JPEGs, say, or a little darker."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 12  # of a thumbnail; a JPEG's noise is mostly finer than that
_TABLES, _BITS, _NEIGHBOURS = 12, 48, 2  # of the search: orders, their keys, and rows each way
_STRANGERS = 2000  # training images that show how near unrelated ones come
_NEAR = 0.2  # the largest distance between a copy's pattern and its source's, each of length 1
_STANDS_OUT = 0.2  # and the largest share of the distance to the third nearest stranger
_FAINTEST = 2.0  # levels of contrast, under which an image has no pattern


def _patterns(images: Tensor) -> tuple[Tensor, Tensor]:
    """Thumbnails less their brightness and contrast, (N, values), and those two, (N, 2)."""
    size = tuple(min(_SIDE, side // 2) for side in images.shape[2:])
    parts = images.split(max(1, 2**22 // images[0].numel()))
    patterns = torch.cat([F.interpolate(p.float(), size, mode="area").flatten(1) for p in parts])
    contrast, brightness = torch.std_mean(patterns, 1, correction=0, keepdim=True)
    patterns = F.normalize(patterns.sub_(brightness), out=patterns)
    return patterns, torch.cat([brightness, contrast], 1)


def _nearest(test: Tensor, train: Tensor) -> tuple[Tensor, Tensor]:
    """For each test pattern, the distance and row of the nearest training one that is found.

    A key has a bit for each of some random planes, which says on which side a pattern lies. Near
    patterns share the first bits, so in the keys' order they are neighbours: no pair is tried
    that is not. That is locality-sensitive hashing.
    """
    generator, centre = torch.Generator().manual_seed(0), train.mean(0)
    distances, rows = torch.full((len(test),), torch.inf), torch.zeros(len(test), dtype=torch.int64)
    for planes in torch.randn(_TABLES, train.shape[1], _BITS, generator=generator):
        sides = (patterns @ planes > centre @ planes for patterns in (train, test))
        keys, test_keys = ((bits * 2 ** torch.arange(_BITS)).sum(1) for bits in sides)
        keys, order = keys.sort()
        places = torch.searchsorted(keys, test_keys)
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
            tried = order[(places + offset).clamp(0, len(train) - 1)]
            gaps = (train[tried] - test).norm(dim=1)
            rows, distances = tried.where(gaps < distances, rows), gaps.minimum(distances)
    return distances, rows


def near_copies(test_images: Tensor, train_images: Tensor) -> Tensor:
    """A mask of the test images. Both are uint8 (N, C, H, W).

    Distinct digits can be nearer than a photo is to its JPEG. But then many others are about as
    near, so a copy must be far nearer to its source than to any stranger.
    """
    if not len(test_images) or not len(train_images):
        return torch.zeros(len(test_images), dtype=torch.bool)
    (test, tones), (train, train_tones) = _patterns(test_images), _patterns(train_images)
    distances, rows = _nearest(test, train)
    alike = ((tones + 8) / (train_tones[rows] + 8)).log().abs().amax(1) < 0.35  # within 40%
    found = (distances < _NEAR) & alike & (tones[:, 1] > _FAINTEST)
    generator = torch.Generator().manual_seed(0)
    strangers = train[torch.randperm(len(train), generator=generator)[:_STRANGERS]]
    third = min(3, len(strangers))  # the source and another copy may be among them
    for suspects in found.nonzero()[:, 0].split(1000):
        usual = torch.cdist(test[suspects], strangers).kthvalue(third).values
        found[suspects] = distances[suspects] < _STANDS_OUT * usual
    return found
