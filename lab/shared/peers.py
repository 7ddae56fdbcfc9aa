"""Other people's speedruns: in our settings, and on our clock."""

import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from lab.shared.stepper import Stepper
from speedy_cifar.data.sets import Data
from speedy_cifar.hyperparameters import full_settings
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import now, prepare
from speedy_cifar.scripts import script_for


class Published(NamedTuple):
    seconds: float  # on an A100, as its authors measured it
    recipe: str
    changes: Hyp  # those that give its steps their shapes; rates cost no time, so ours stay


STOCK_KERNELS = {"fused": False, "winograd": False, "packing": False}
STOCK_EAGER = STOCK_KERNELS | {"graphs": False}

# Every peer but hlb-CIFAR10 has fast.py's stem, so each is given as changes to that script.
_RECORD: Hyp = {
    **STOCK_KERNELS,
    **dict(epochs=284 / 32, batch_size=1536, sample_share=1.0),  # 284 steps, 32 an epoch
    **dict(width=64, widen_second=4.0, widen_third=4.0),
    **dict(start_scale=0.75, grow_until=6 * 32 / 284),  # three epochs at each smaller size
}
_AIRBENCH: Hyp = {
    **_RECORD | STOCK_EAGER,
    **dict(activation="gelu", start_scale=1.0, brightness=0.0, contrast=0.0),
}
_AIRBENCH_SGD = _AIRBENCH | dict(muon=False, batch_size=1024, stem_bias_steps=3 * 48)
_AIRBENCH_SGD |= dict(ema_from=0.0, ema_every=5)
_WIDTHS_OF_95 = dict(width=128, widen_second=3.0, widen_third=3.0)

PUBLISHED = {
    "hlb-CIFAR10": Published(6.98, "hlb", STOCK_EAGER),
    "airbench95": Published(10.4, "fast", _AIRBENCH_SGD | _WIDTHS_OF_95 | {"epochs": 15.0}),
    "Fulcrum (compiled)": Published(1.83, "fast", _RECORD),
}

IN_OUR_SETTINGS: dict[str, Hyp] = {  # by their names in the README
    "Fulcrum, the record": _RECORD,
    "airbench94_muon": _AIRBENCH
    | dict(epochs=8.0, batch_size=2000, stem_bias_steps=75, ema_from=1),
}


def airbench_stepper(name: str, data: Any, precision: str) -> Stepper:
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
    h = full_settings("fast", script, _AIRBENCH_SGD | changes)
    return Stepper(script, data._replace(classes=10), h, precision, net=net)


def airbench_runner(data: Data, device: torch.device) -> Callable[[int], dict[str, Any]]:
    """airbench94 from PyPI on our clock: whitening, training and TTA, with its data preloaded."""
    import airbench

    with tempfile.TemporaryDirectory() as folder:  # its loader takes these in place of a download
        for name, images, labels in (("train", *data[:2]), ("test", *data[2:4])):
            saved = {
                "images": images.permute(0, 2, 3, 1),
                "labels": labels,
                "classes": data.classes,
            }
            torch.save(saved, Path(folder, f"{name}.pt"))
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
