"""Other people's speedruns on our clock: airbench's nets, and its own training."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import full_settings
from speedy_cifar.lab.timing import Training
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import now, prepare
from speedy_cifar.scripts import script_for

STOCK_KERNELS = {"fused": False, "winograd": False, "packing": False}
STOCK_EAGER = STOCK_KERNELS | {"graphs": False}

# What makes the loop of fast.py take the steps that airbench's takes. Rates cost no time.
_AS_AIRBENCH: Hyp = {
    **STOCK_EAGER,
    **dict(sample_share=1.0, start_scale=1.0, brightness=0.0, contrast=0.0, cutmix=0),
    **dict(muon=False, ema_from=0.0, ema_every=5),
}


def airbench_training(name: str, data: Any, precision: str) -> Training:
    """The package's net for "94" or "95", on its schedule. Its loop needs CUDA, so ours runs it.

    Both loops use Nesterov SGD, crops, mirroring and a Lookahead on every fifth step.
    """
    import airbench

    with mock.patch.object(nn.Module, "cuda", lambda net: net):  # the data chooses the device
        whiten, *rest = getattr(airbench, f"make_net{name}")().float()
    net = nn.Sequential(OrderedDict(whiten=whiten, rest=nn.Sequential(*rest)))
    net.to(data.train_images.device).to(memory_format=torch.channels_last)
    theirs, (_, script) = getattr(airbench, f"lib_airbench{name}").hyp["opt"], script_for("fast")
    per_epoch = max(1, len(data.train_images) // theirs["batch_size"])
    changes = dict(epochs=theirs["train_epochs"], batch_size=theirs["batch_size"])
    changes["stem_bias_steps"] = theirs["whiten_bias_epochs"] * per_epoch
    h = full_settings("fast", script, _AS_AIRBENCH | changes) | {"precision": precision}
    return Training(script, data._replace(classes=10), h, net=net)


def write_airbench_cache(data: Data, folder: Path) -> None:
    """Its loader takes these files in the place of a download."""
    folder.mkdir(exist_ok=True)
    for name, images, labels in (("train", *data[:2]), ("test", *data[2:4])):
        pixels = images.permute(0, 2, 3, 1).contiguous()
        torch.save(dict(images=pixels, labels=labels, classes=data.classes), folder / f"{name}.pt")


def airbench_runner(data: Data, device: torch.device) -> Callable[[int], dict[str, Any]]:
    """airbench94 from PyPI on our clock: whitening, training and TTA, with its data preloaded."""
    import airbench

    with tempfile.TemporaryDirectory() as folder:
        write_airbench_cache(data, Path(folder))
        recipe = airbench.lib_airbench94.hyp
        how = {"batch_size": recipe["opt"]["batch_size"], "aug": recipe["aug"], "altflip": True}
        loader = airbench.CifarLoader(folder, train=True, gpu=device, **how)
        tester = airbench.CifarLoader(folder, train=False, batch_size=2000, gpu=device)

    def run(seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        loader.epoch, loader.proc_images, net = 0, {}, airbench.make_net94()
        with mock.patch.object(airbench.utils, "CifarLoader", lambda *_, **__: tester):
            started = now(device)
            net = airbench.train94(loader, make_net=lambda: net, verbose=False)
            accuracy = airbench.evaluate(net, tester, tta_level=2)
        figures = {"seed": seed, "seconds": now(device) - started, "accuracy": accuracy}
        return figures | {"data": data.name, "device": prepare(device), "precision": "fp16"}

    run(0)  # its warm-up
    return run
