"""From a set of bytes to the scaled floats on a device that a script trains on."""

from typing import Any

import torch
from torch import Tensor

from speedy_cifar.data.sets import Data
from speedy_cifar.scripts import Script

Scale = list[list[float]]  # each channel's mean, and each one's standard deviation


def scaled(images: Tensor, scale: Scale, device: Any) -> Tensor:
    mean, std = torch.tensor(scale, device=device)[:, :, None, None]
    return images.to(device).contiguous().float().sub_(mean).div_(std)


def for_script(script: Script, data: Data, device: Any, scale: Any = None) -> tuple[Any, Scale]:
    """The script's `Data`, and its scale, which is by default that of the training images."""
    if not scale:  # in the script's layout, since another would sum the pixels in another order
        std, mean = torch.std_mean(data.train_images.to(device).contiguous().float(), (0, 2, 3))
        scale = [mean.tolist(), std.clamp(min=1).tolist()]
    images, test_images = (scaled(x, scale, device) for x in (data.train_images, data.test_images))
    labels, test_labels = data.train_labels.to(device), data.test_labels.to(device)
    as_tensors = tuple(torch.tensor(scale, device=device)[:, None, :, None, None])
    classes = len(data.classes)
    return script.Data(images, labels, test_images, test_labels, classes, as_tensors), scale
