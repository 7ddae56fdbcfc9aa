# ---- Data ----------------------------------------------------------------------------------------

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Data(NamedTuple):
    train_images: Tensor  # (N, C, H, W) uint8, stored channels-last
    train_labels: Tensor  # (N,) int64
    test_images: Tensor
    test_labels: Tensor
    classes: list[str]
    name: str

    def to(self, device: torch.device) -> Data:
        x, y, x_test, y_test = (tensor.to(device) for tensor in self[:4])
        return Data(x, y, x_test, y_test, self.classes, self.name)


class Scale(NamedTuple):
    """Each channel's mean and deviation over the training set, (C,) in units of 0-255."""

    mean: Tensor
    std: Tensor

    @staticmethod
    def of(images: Tensor) -> Scale:
        parts = images.split(max(1, 2**23 // images[0].numel()))  # never the whole set as floats
        pixels = images.numel() // images.shape[1]
        mean = torch.stack([p.float().sum((0, 2, 3)) for p in parts]).sum(0) / pixels
        squares = [(p - mean[:, None, None]).square().sum((0, 2, 3)) for p in parts]
        return Scale(mean, (torch.stack(squares).sum(0) / pixels).sqrt().clamp(min=1))

    def __call__(self, images: Tensor) -> Tensor:
        return (images - self.mean[:, None, None]) / self.std[:, None, None]
