# ---- The batch as one deep image: CUDA resizes in parallel only from 16 channels up --------------

from __future__ import annotations

import torch
from torch import Tensor

from speedy.recipe.augmentation import resize
from speedy.speed.basics import _close

_STOCK_RESIZE = resize  # a notebook or a program may put another under that name


def _deep_resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    deep = images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    small = resize(deep, size)  # (1, B * C, h, w)
    return small.view(*images.shape[:2], *size).contiguous(memory_format=torch.channels_last)


def _check_deep_resize(images: Tensor, size: tuple[int, ...]) -> None:
    """An edit that treats each image or channel in its own way must see them apart."""
    if not _close([_deep_resize(images, size)], [resize(images, size)], 1e-9):
        raise ValueError("its images differ from those of your edit")
