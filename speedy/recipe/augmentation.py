# ---- Augmentation. An epoch is planned as small tables of coordinates; a batch is one gather -----

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy.recipe.data import Data, Scale
from speedy.recipe.settings import Hyp


def crop_coordinates(shifts: Tensor, size: int) -> Tensor:
    """(n,) shifts -> (n, size) source coordinates. Reflecting them saves padding the set."""
    wanted = shifts[:, None] + torch.arange(size, device=shifts.device)
    return size - 1 - (size - 1 - wanted.abs()).abs()


def span(starts: Tensor, length: int, size: int) -> Tensor:
    """(n,) starts -> (n, size), true for `length` places from each start: one side of a square."""
    offset = torch.arange(size, device=starts.device) - starts[:, None]
    return (offset >= 0) & (offset < length)


def _cutmix(source: Tensor, targets: Tensor, square: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The square, and its share of the label, come from the image before."""
    return torch.where(square, source.roll(1, 0), source), targets.lerp(targets.roll(1, 0), share)


def hard_examples(error: Tensor, count: int, rng: torch.Generator | None) -> Tensor:
    """[fast] Draw `count` images without replacement, each in proportion to its last error.

    Every image waits an exponential time at its own rate, and the first to arrive are taken. The
    0.02 brings the easiest back now and then, in case the net has forgotten them.
    """
    arrival = torch.empty_like(error).exponential_(generator=rng) / (error + 0.02)
    return arrival.topk(count, largest=False).indices


class Loader:
    """Augmented batches from uint8 images that stay on the device."""

    def __init__(self, data: Data, h: Hyp, scale: Scale, rng: torch.Generator | None) -> None:
        self.data, self.h, self.scale, self.rng = data, h, scale, rng
        self.device, count = data.train_labels.device, len(data.train_labels)
        self.pixels = data.train_images.permute(0, 2, 3, 1).flatten(0, 2)  # (N * H * W, C), a view
        self.flipped = self.integers(0, 1, count).bool()  # how each image was last shown
        self.error = torch.ones(count, device=self.device)  # how wrong the net last was about it

    def integers(self, low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high + 1, (count,), device=self.device, generator=self.rng)

    def uniform(self, reach: float, count: int) -> Tensor:
        values = torch.empty(count, 1, 1, 1, device=self.device)
        return values.uniform_(-reach, reach, generator=self.rng)

    def draw(self, count: int, hard: bool) -> Tensor:
        """Which images an epoch sees, in a random order."""
        if hard:
            order = torch.randperm(count, device=self.device, generator=self.rng)
            return hard_examples(self.error, count, self.rng)[order]
        return torch.randperm(len(self.error), device=self.device, generator=self.rng)[:count]

    def flips(self, ids: Tensor) -> Tensor:
        if not self.h["alternate_mirror"]:
            return self.integers(0, 1, len(ids)).bool()
        self.flipped[ids] = ~self.flipped[ids]  # [fast] two showings are sure to cover both sides
        return self.flipped[ids]

    def _crop(self, count: int, size: int) -> Tensor:
        """A random shift along one side: (count, size) places to take that side's pixels from."""
        reach = min(self.h["translate"], min(self.data.train_images.shape[2:]) - 1)
        return crop_coordinates(self.integers(-reach, reach, count), size)

    def _mirror(self, ids: Tensor, cols: Tensor) -> Tensor:
        """An image is flipped by reading its columns backwards."""
        return torch.where(self.flips(ids)[:, None], cols.flip(1), cols)

    def _square(self, count: int, side: int, size: int) -> Tensor:
        """Where CutMix's squares lie along one side: (count, size), true inside them."""
        return span(self.integers(0, size - side, count), side, size)

    def _colour(self, count: int) -> tuple[Tensor, Tensor]:
        """Scaling, [fast] contrast and brightness, as one gain and one offset: (count, 1, 1, C)."""
        gain = (1 + self.uniform(self.h["contrast"], count)) / self.scale.std
        brighter = self.uniform(self.h["brightness"], count) * self.scale.std
        return gain, (brighter - self.scale.mean) * gain

    def batches(self, ids: Tensor, batch: int, cutmix: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield ids (B,), scaled fp32 images (B, C, H, W) and soft labels (B, classes)."""
        n = len(ids)
        height, width = self.data.train_images.shape[2:]
        rows, cols = self._crop(n, height), self._crop(n, width)
        if self.h["mirror"]:
            cols = self._mirror(ids, cols)
        rows = (ids[:, None] * height + rows) * width  # where each row starts in `self.pixels`
        side = min(cutmix, height - 1, width - 1)
        cut_rows, cut_cols = self._square(n, side, height), self._square(n, side, width)
        gain, offset = self._colour(n)
        labels = self.data.train_labels[ids]

        for start in range(0, n, batch):
            b = slice(start, start + batch)
            source = rows[b, :, None] + cols[b, None, :]  # (B, H, W) places in `self.pixels`
            targets = F.one_hot(labels[b], len(self.data.classes)).float()
            if side:
                square = cut_rows[b, :, None] & cut_cols[b, None, :]
                source, targets = _cutmix(source, targets, square, side**2 / (height * width))
            images = torch.addcmul(offset[b], self.pixels[source], gain[b])  # (B, H, W, C)
            yield ids[b], images.permute(0, 3, 1, 2), targets


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """[fast] Progressive resizing: coarse shapes come first, and small images show them."""
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear")
