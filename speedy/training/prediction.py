# ---- Using a trained net -------------------------------------------------------------------------

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speedy.data.errors import BadInput, Diverged
from speedy.recipe.data import Scale
from speedy.recipe.evaluation import evaluate
from speedy.recipe.network import memory_format
from speedy.training.checks import _checked
from speedy.training.device import PRECISIONS, choose_device
from speedy.training.records import stored_settings


def score(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """The mean loss, unsmoothed, and the accuracy."""
    loss = finite(F.cross_entropy(logits, labels).item())
    return loss, int((logits.argmax(1) == labels).sum()) / len(labels)


def finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise Diverged(f"the loss became {loss}; lower --lr, or try --precision fp32")
    return loss


def _logits(
    net: nn.Module, record: dict[str, Any], images: Tensor, device: str, precision: str, **h: Any
) -> Tensor:
    """As the run itself evaluated, but for the settings `h`."""
    where, chosen = choose_device(device, precision)
    if precision == "auto" and record["precision"] == "fp32":
        chosen = "fp32"
    h = stored_settings(record["hyp"]) | h
    scale = Scale(*torch.tensor(record["scale"], device=where))
    if any(p.dtype.itemsize == 2 for p in net.parameters()):  # BatchNorm's eps needs fp32
        net = copy.deepcopy(net).float()
    net = net.to(where, memory_format=memory_format(h))  # type: ignore[call-overload]
    return evaluate(net, images.to(where), scale, h, PRECISIONS[chosen])[0].cpu()


def predict(
    net: nn.Module,
    record: dict[str, Any],
    images: Tensor,
    device: str = "auto",
    precision: str = "auto",
    tta: int | None = None,
) -> Tensor:
    """Logits (N, classes) of uint8 images (N, C, H, W), or (classes,) of one image (C, H, W).

    It uses the run's own scaling, and its number of views unless `tta` gives another. Every image
    gets them all, so that its answer does not depend on the others.
    """
    batch = images[None] if images.ndim == 3 else images
    if list(batch.shape[1:]) != record["image_shape"] or batch.dtype != torch.uint8:
        raise BadInput(f"this model takes uint8 images of shape {record['image_shape']}")
    views = {} if tta is None else {"tta": _checked("tta", tta)}
    logits = _logits(net, record, batch, device, precision, tta_share=1.0, **views)
    return logits[0] if images.ndim == 3 else logits


class _Exported(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, scale: Tensor, levels: Sequence[float]) -> None:
        super().__init__()
        self.net, self.levels = net, list(levels)
        self.register_buffer("mean", scale[0, :, None, None].clone())
        self.register_buffer("std", scale[1, :, None, None].clone())

    def forward(self, images: Tensor) -> Tensor:
        if self.levels:  # as the set was stretched for training
            black, white = self.levels
            images = ((images.to(self.mean.dtype) - black) / (white - black)).clamp(0, 1)
        return self.net((images - self.mean) / self.std)


def export(
    net: nn.Module, record: dict[str, Any], levels: Sequence[float] | None = None
) -> nn.Module:
    """A copy of the net, in fp32 on the CPU, from images (N, C, H, W) to logits. No TTA.

    If the record has `levels`, the pixels are the 16-bit or float values that the set had.
    Otherwise, or with `levels=()`, they are from 0 to 1.
    """
    while hasattr(net, "_orig_mod") or isinstance(net, nn.DataParallel):
        (net,) = net.children()
    levels = record.get("levels", ()) if levels is None else levels
    exported: Any = _Exported(copy.deepcopy(net), torch.tensor(record["scale"]) / 255, levels)
    return exported.to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()
