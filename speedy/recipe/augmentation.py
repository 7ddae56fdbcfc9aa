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
        among = count if hard else len(self.error)
        order = torch.randperm(among, device=self.device, generator=self.rng)
        return hard_examples(self.error, count, self.rng)[order] if hard else order[:count]

    def flips(self, ids: Tensor) -> Tensor:
        if not self.h["alternate_mirror"]:
            return self.integers(0, 1, len(ids)).bool()
        self.flipped[ids] = ~self.flipped[ids]  # [fast] two showings are sure to cover both sides
        return self.flipped[ids]

    def batches(self, ids: Tensor, batch: int, cutmix: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield ids (B,), scaled fp32 images (B, C, H, W) and soft labels (B, classes)."""
        h, n, (height, width) = self.h, len(ids), self.data.train_images.shape[2:]
        reach, side = (min(pixels, height - 1, width - 1) for pixels in (h["translate"], cutmix))
        rows = crop_coordinates(self.integers(-reach, reach, n), height)  # (n, H)
        cols = crop_coordinates(self.integers(-reach, reach, n), width)  # (n, W)
        if h["mirror"]:
            cols = torch.where(self.flips(ids)[:, None], cols.flip(1), cols)
        rows = (ids[:, None] * height + rows) * width  # where each row starts in `self.pixels`
        cut_rows = span(self.integers(0, height - side, n), side, height)
        cut_cols = span(self.integers(0, width - side, n), side, width)
        # Scaling, brightness and contrast are together one multiply-add: (n, 1, 1, C) each.
        gain = (1 + self.uniform(h["contrast"], n)) / self.scale.std
        offset = (self.uniform(h["brightness"], n) * self.scale.std - self.scale.mean) * gain
        labels = self.data.train_labels[ids]

        for b in (slice(start, start + batch) for start in range(0, n, batch)):
            source = rows[b, :, None] + cols[b, None, :]  # (B, H, W)
            targets = F.one_hot(labels[b], len(self.data.classes)).float()
            if side:  # CutMix: the square, and its share of the label, come from the image before
                square = cut_rows[b, :, None] & cut_cols[b, None, :]
                source = torch.where(square, source.roll(1, 0), source)
                targets = targets.lerp(targets.roll(1, 0), side**2 / (height * width))
            images = torch.addcmul(offset[b], self.pixels[source], gain[b])  # (B, H, W, C)
            yield ids[b], images.permute(0, 3, 1, 2), targets


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """[fast] Progressive resizing: coarse shapes come first, and small images show them."""
    if images.shape[2:] == size:
        return images
    # CUDA resizes in parallel only from 16 channels up, so treat the batch as one deep image.
    deep = images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    small = F.interpolate(deep, size, mode="bilinear")  # (1, B * C, h, w)
    return small.view(*images.shape[:2], *size).contiguous(memory_format=torch.channels_last)
