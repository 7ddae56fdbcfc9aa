"""What the net is shown beyond the script's own images: other colours, sizes, views and layouts."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.recipes.phases import phase_of
from speedy_cifar.scripts import Mixin


class Jitter(Mixin):
    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Give each image its own brightness and then contrast, in one pass over the batch."""
        images, targets = super().augment(ids)
        brightness, contrast = self.h["brightness"], self.h["contrast"]
        shift = images.new_empty(len(ids), 1, 1, 1).uniform_(-brightness, brightness)
        gain = torch.empty_like(shift).uniform_(1 - contrast, 1 + contrast)
        return torch.addcmul(shift * gain, images, gain), targets


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """As one deep image, since CUDA resizes in parallel only from 16 channels up."""
    deep = images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    small = F.interpolate(deep, size, mode="bilinear")  # (1, B * C, h, w)
    return small.view(*images.shape[:2], *size)


class Resizing(Mixin):
    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Coarse shapes are learnt first, and small images show them for less."""
        images, targets = super().augment(ids)
        size = phase_of(self, self.step).size
        is_full = size == self.data.train_images.shape[2:]
        return images if is_full else resize(images, size), targets


class MoreViews(Mixin):
    def predict(self, images: Tensor, tta: int = 1) -> Tensor:
        """More views seldom change a confident answer, so they go to the closest calls."""
        if tta == 1:
            return super().predict(images)
        if self.h["tta_share"] == 1:
            return self.views(images, tta)
        logits = super().predict(images)
        best, second = logits.topk(2).values.T
        unsure = (best - second).argsort()[: math.ceil(self.h["tta_share"] * len(images))]
        return logits.index_copy(0, unsure, self.views(images[unsure], tta))

    def views(self, images: Tensor, tta: int) -> Tensor:
        """Six are the script's two, of the image and of its two one-pixel diagonal shifts."""
        centred = super().predict(images, 2)
        if tta == 2:
            return centred
        padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
        up_left = super().predict(padded[:, :, :-2, :-2], 2)
        down_right = super().predict(padded[:, :, 2:, 2:], 2)
        return centred / 2 + up_left / 4 + down_right / 4


class ChannelsFirst(Mixin):
    """For a model that calls `.view` on its maps."""

    def make_optimizers(self) -> list[Any]:
        self.net.to(memory_format=torch.contiguous_format)  # before any state copies the layout
        return super().make_optimizers()

    def forward(self, net: Any, images: Tensor) -> Tensor:
        return super().forward(lambda x: net(x.contiguous()), images)
