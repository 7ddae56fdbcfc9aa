"""Using a trained net."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.data.sets import Data
from speedy_cifar.messages import BadInput
from speedy_cifar.recipes.settings import checked_setting, stored_settings
from speedy_cifar.runs.assembly import new_run
from speedy_cifar.runs.device import PRECISIONS, choose_device
from speedy_cifar.scripts import Script, script_of, script_that_made


def run_for(
    record: dict[str, Any],
    script: Script,
    make_model: Any = None,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    **changes: Any,
) -> Any:
    """A run like the record's that has no images: it only builds the net, or predicts with it."""
    h = stored_settings(record["hyp"], script) | changes
    blank = torch.zeros((), dtype=torch.uint8, device=device)
    images = blank.expand(h["batch_size"], *record["image_shape"])
    own: dict[str, Any] = {"make_optimizer": lambda net: []}
    own |= {"make_model": make_model} if make_model else {}
    run = new_run(script, Data(images, blank, images, blank, record["classes"]), h, dtype, own)
    run.mean, run.std = torch.tensor(record["scale"], device=device)[:, :, None, None]
    return run


def logits_of(
    net: nn.Module,
    record: dict[str, Any],
    images: Tensor,
    device: str,
    precision: str,
    script: Any = None,
    **changes: Any,
) -> Iterator[Tensor]:
    """In pieces, as the run itself evaluated, but for the `changes` to its settings."""
    script = script_of(script) if script else script_that_made(record)
    where, chosen = choose_device(device, precision, script)
    if precision == "auto" and record["precision"] == "fp32":
        chosen = "fp32"
    if any(p.dtype.itemsize == 2 for p in net.parameters()):  # BatchNorm's eps needs fp32
        net = copy.deepcopy(net).float()
    run = run_for(record, script, lambda *_: net, where, PRECISIONS[chosen], **changes)
    try:
        for logits in run.logits_in_pieces(images, run.h["tta"]):
            yield logits.cpu()
    finally:
        net.to(memory_format=torch.contiguous_format)


def predict(
    net: nn.Module,
    record: dict[str, Any],
    images: Tensor,
    device: str = "auto",
    precision: str = "auto",
    tta: int | None = None,
    script: Any = None,
) -> Tensor:
    """Logits (N, classes) of uint8 images (N, C, H, W), or (classes,) of one image (C, H, W).

    It uses the run's own scaling, and its number of views unless `tta` gives another. Every image
    gets them all, so that its answer does not depend on the others.
    """
    batch = images[None] if images.ndim == 3 else images
    if list(batch.shape[1:]) != record["image_shape"] or batch.dtype != torch.uint8:
        raise BadInput(f"this model takes uint8 images of shape {record['image_shape']}")
    views = {} if tta is None else {"tta": checked_setting("tta", tta)}
    pieces = logits_of(net, record, batch, device, precision, script, tta_share=1.0, **views)
    logits = torch.cat(list(pieces))
    return logits[0] if images.ndim == 3 else logits


def plain_copy(net: nn.Module) -> nn.Module:
    while hasattr(net, "_orig_mod") or isinstance(net, nn.DataParallel):
        (net,) = net.children()
    return copy.deepcopy(net)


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
    levels = record.get("levels", ()) if levels is None else levels
    run = run_for(record, script_that_made(record), lambda *_: nn.Identity())
    pixels = torch.arange(256, dtype=torch.uint8).expand(2, len(run.mean), 2, 256)
    if not run.normalise(pixels).equal((pixels - run.mean) / run.std):
        raise BadInput("export cannot follow an edit of `Run.normalise`; make that edit in the net")
    exported: Any = _Exported(plain_copy(net), torch.tensor(record["scale"]) / 255, levels)
    return exported.to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()
