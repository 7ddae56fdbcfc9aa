# ---- Evaluation, with test-time augmentation (TTA) -----------------------------------------------

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speedy.recipe.data import Scale
from speedy.recipe.network import forward, memory_format
from speedy.recipe.settings import Hyp


def views(h: Hyp) -> list[tuple[int, bool, float]]:
    """Each view's diagonal shift, whether it is mirrored, and its weight. The image is first."""
    shifts = {0: 0.5, -1: 0.25, 1: 0.25} if h["tta"] == 6 else {0: 1.0}
    flips = (False, True) if h["mirror"] and h["tta"] > 1 else (False,)
    return [(shift, flip, share / len(flips)) for shift, share in shifts.items() for flip in flips]


@torch.no_grad()
def evaluate(
    net: nn.Module, images: Tensor, scale: Scale, h: Hyp, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Logits (N, classes) of uint8 images, with TTA and without."""

    def look(images: Tensor, shift: int, flip: bool) -> Tensor:
        logits = []
        for part in images.split(h["batch_size"]):
            x = scale(part)
            x = F.pad(x, (-shift, shift, -shift, shift), mode="reflect") if shift else x
            x = x.flip(3) if flip else x
            logits.append(forward(net, x.to(dtype, memory_format=memory_format(h))))
        return torch.cat(logits)

    net.eval()
    (_, _, own_weight), *others = views(h)
    plain = look(images, 0, False)
    # [fast] More views seldom change a confident answer, so spend them on the closest calls.
    first, second = plain.topk(2).values.T
    unsure = (first - second).topk(math.ceil(h["tta_share"] * len(plain)), largest=False).indices
    blend, images = plain[unsure] * own_weight, images[unsure]
    for shift, flip, weight in others:
        blend += weight * look(images, shift, flip)
    return plain.index_copy(0, unsure, blend), plain
