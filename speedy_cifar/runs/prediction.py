"""Using a trained net."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from speedy_cifar import migrations
from speedy_cifar.data.pictures import read_picture
from speedy_cifar.hyperparameters import check_values, defaults, package_settings, used_settings
from speedy_cifar.messages import BadInput, blame
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import choose_device, kept_random_state
from speedy_cifar.runs.scaling import scaled
from speedy_cifar.runs.speed import Speed
from speedy_cifar.scripts import Script, around, known_script, script_for

_MOST_VALUES = 2**25  # of pixels, and of logits, in memory at once: CIFAR's test set is one piece


def stored_settings(record: dict[str, Any], script: Script) -> Hyp:
    """A stored run's settings for this script. A key that the run lacks takes its default."""
    stored = used_settings(migrations.settings_of(record))
    return {key: stored.get(key, default) for key, default in defaults(script).items()}


def script_that_made(record: dict[str, Any], given: Any = None) -> Script:
    """Another script's `predict` could give other answers, so ours is no fallback."""
    given = known_script(record) if given is None else given
    _, script = script_for(migrations.recipe_of(record), given)
    if given is None and record.get("source_hash") != script.source_hash:
        way_out = "pass the one that trained it as script=, or get it from load_checkpoint"
        raise BadInput(f"this net was made by another script than our {script.file}; {way_out}")
    return script


def probe_images(record: dict[str, Any]) -> Tensor:
    """Two fixed images. The faint one shows another activation, and the bold one another view."""
    squares = torch.arange(math.prod(record["image_shape"])) ** 2
    pixels = torch.stack([120 + squares % 17, squares // 1000 % 256])
    return pixels.byte().view(2, *record["image_shape"])


def same_logits(ours: Tensor, theirs: Tensor) -> bool:
    """Row by row, but for rounding."""
    return bool(((ours - theirs).norm(dim=1) <= 1e-3 * theirs.norm(dim=1)).all())


def logits_of(
    net: nn.Module,
    record: dict[str, Any],
    images: Tensor,
    device: str,
    precision: str,
    script: Any = None,
    changes: Hyp | None = None,
) -> Iterator[Tensor]:
    """In pieces, by the script's `predict`, as the run itself evaluated but for these `changes`."""
    script = script_that_made(record, script)
    where, chosen = choose_device(device, precision, script)
    if precision == "auto" and record["precision"] == "fp32":
        chosen = "fp32"
    h: Hyp = stored_settings(record, script) | (changes or {}) | {"precision": chosen}
    # The net exists already, even if a new run with its settings would be refused.
    check_values({key: h[key] for key in ("batch_size", "tta", "tta_share") if key in h}, script)
    switches = package_settings(h, script)
    if any(p.dtype.itemsize == 2 for p in net.parameters()):  # BatchNorm's eps needs fp32
        net = copy.deepcopy(net).float()
    channels_last = switches["channels_last"] and where.type != "mps"
    net.to(where).to(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    size = max(1, _MOST_VALUES // max(math.prod(record["image_shape"]), 8 * len(record["classes"])))
    # On a GPU, a single evaluation would not repay the set-up.
    speed = Speed(script, switches | {"fused": False, "graphs": False})
    switched = around(script.names, speed, "accelerated")
    try:
        for piece in images.split(size):
            with script.set_to(h) as hyp, script.defining(**switched):
                logits = script.predict(net.eval(), scaled(piece, record["scale"], where), hyp)
            yield logits.cpu()
    finally:
        net.to(memory_format=torch.contiguous_format)


def _as_tensor(images: Any, record: dict[str, Any]) -> Tensor:
    if isinstance(images, list | tuple) and images:
        return torch.stack([_as_tensor(image, record) for image in images])
    if isinstance(images, str | os.PathLike | Image.Image):
        with blame(images):
            return read_picture(images, record["image_shape"], record.get("levels", ()))
    return torch.as_tensor(images)


def predict(
    net: nn.Module,
    record: dict[str, Any],
    images: Any,
    device: str = "auto",
    precision: str = "auto",
    tta: int | None = None,
    script: Any = None,
) -> Tensor:
    """Logits (N, classes) of uint8 images (N, C, H, W), or (classes,) of one image (C, H, W).

    An image may also be a file's path or a PIL image, and several a list of those.
    It uses the run's own scaling, and its number of views unless `tta` gives another. Every image
    gets them all, so that its answer does not depend on the others.
    """
    images = _as_tensor(images, record)
    batch = images[None] if images.ndim == 3 else images
    if list(batch.shape[1:]) != record["image_shape"] or batch.dtype != torch.uint8:
        raise BadInput(f"this model takes uint8 images of shape {record['image_shape']}")
    changes = {"tta_share": 1.0} | ({} if tta is None else {"tta": tta})
    pieces = logits_of(net, record, batch, device, precision, script, changes)
    logits = torch.cat(list(pieces))
    return logits[0] if images.ndim == 3 else logits


def plain_copy(net: nn.Module) -> nn.Module:
    while hasattr(net, "_orig_mod") or isinstance(net, nn.DataParallel):
        (net,) = net.children()
    return copy.deepcopy(net)


class _Exported(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, scale: Tensor) -> None:
        super().__init__()
        self.net, self.levels = net, list[float]()
        self.register_buffer("mean", scale[0, :, None, None].clone())
        self.register_buffer("std", scale[1, :, None, None].clone())

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:  # bytes are never stretched
            images = images / 255
        elif self.levels:  # as the set was stretched for training
            black, white = self.levels
            images = ((images.to(self.mean.dtype) - black) / (white - black)).clamp(0, 1)
        return self.net((images - self.mean) / self.std)


def export(
    net: nn.Module,
    record: dict[str, Any],
    levels: Sequence[float] | None = None,
    script: Any = None,
) -> nn.Module:
    """A copy of the net, in fp32 on the CPU, from images (N, C, H, W) to logits. No TTA.

    If the record has `levels`, the pixels are the 16-bit or float values that the set had.
    Otherwise, or with `levels=()`, they are floats from 0 to 1, or bytes.
    """
    exported: Any = _Exported(plain_copy(net), torch.tensor(record["scale"]) / 255)
    exported.to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()
    images, logits = probe_images(record), []
    with kept_random_state(), torch.no_grad():
        for way in (exported, lambda x: predict(exported.net, record, x, "cpu", "fp32", 1, script)):
            torch.manual_seed(0)  # for a net that is random in evaluation too
            logits.append(way(images))
    if not same_logits(*logits):
        problem = "the script's `predict` does more than call the net"
        raise BadInput(f"{problem}, and export cannot follow that; make that edit in the net")
    exported.levels = list(record.get("levels", ()) if levels is None else levels)
    return exported
