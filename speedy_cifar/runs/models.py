"""The caller's own model: building it, and fitting any script's whitening inside it."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from speedy_cifar.messages import BadInput
from speedy_cifar.presets import Hyp
from speedy_cifar.scripts import Script


def checked_logits(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        problem = f"your model returns a {type(output).__name__}"
        raise BadInput(f"{problem}; wrap it, so that it returns one tensor of logits")
    return output


def whitening_layers(net: nn.Module) -> list[nn.Conv2d]:
    """Those of the scripts' nets. They go by name, since every copy has a class of its own."""
    named = (layer for name, layer in net.named_modules() if name.split(".")[-1] == "whiten")
    return [layer for layer in named if isinstance(layer, nn.Conv2d)]


def is_fitted(layer: nn.Conv2d) -> bool:
    """Until then, its first filters are the identity."""
    filters = layer.weight.flatten(1)[: layer.weight[0].numel()].cpu()
    return not filters.equal(torch.eye(*filters.shape, dtype=filters.dtype))


def fit_whitening(net: nn.Module, script: Script, images: Tensor, h: Hyp) -> None:
    """For a script's net inside the caller's. Only once, as trained weights depend on it."""
    for layer in whitening_layers(net) if h["whiten"] else ():
        if not is_fitted(layer) and layer.weight.shape[1:] == (images.shape[1], 2, 2):
            filters = layer.weight.flatten(1) @ script.whitening(images, h).flatten(1).to(images)
            layer.weight.data.copy_(filters.view(layer.weight.shape))


@torch.no_grad()
def own_model(make_model: Any, data: Any, seed: int, h: Hyp) -> tuple[nn.Module, Hyp]:
    """The caller's model on the device, and the changes to `h` that it needs."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    images = data.train_images[:2].clone()
    net = make_model(images.shape[1], data.classes).to(images.device).eval()
    checked_logits(net(images))  # lazy layers take their shapes from this pass
    changes = {}
    try:
        net(images[:, :, : max(1, round(h["start_scale"] * images.shape[2]))].contiguous())
    except Exception:  # it takes images of one size only
        changes["start_scale"] = 1.0
    if h.get("pnorm") and not hasattr(net, "project"):
        raise BadInput("pnorm acts on the script's own net, and not on make_model's; leave it out")
    layout = torch.contiguous_format if images.is_mps else torch.channels_last
    return net.to(memory_format=layout), changes
