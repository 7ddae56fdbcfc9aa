"""Other people's speedruns: in our settings, and on our clock."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from speedy_cifar.data.sets import Data
from speedy_cifar.recipes.phases import phase_of
from speedy_cifar.runs.device import now, prepare
from speedy_cifar.scripts import Hyp, script_of
from speedy_cifar.speed.cpu import OnCpu


class Published(NamedTuple):
    seconds: float  # on an A100, as its authors measured it
    recipe: str
    changes: Hyp  # those that give its steps their shapes; rates cost no time, so ours stay


STOCK_KERNELS = {"fused": False, "winograd": False, "packing": False}
STOCK_EAGER = STOCK_KERNELS | {"graphs": False}
PUBLISHED = {
    "hlb-CIFAR10": Published(6.98, "speedy", STOCK_EAGER | {"epochs": 12.6}),
    "airbench95": Published(
        10.4,
        "speedy",
        {
            **STOCK_EAGER,
            "epochs": 15.0,
            "width": 128,
            "widen_second": 3.0,
            "widen_third": 3.0,
            "residual": False,
            "both_signs": True,
            "stem_bias_steps": 3 * 48,  # three epochs
            "cutmix": 0,
            "ema_epochs": 15.0,
        },
    ),
    "Fulcrum (compiled)": Published(
        1.83,
        "fast",
        {
            **STOCK_KERNELS,
            "epochs": 284 / 32,  # 284 steps, 32 an epoch
            "sample_share": 1.0,
            "hard_examples": False,
            "grow_until": 6 * 32 / 284,  # three epochs at each smaller size
        },
    ),
}

# By their names in the README: our `fast`, changed to each one's net and schedule.
IN_OUR_SETTINGS = {
    "Fulcrum, the record": PUBLISHED["Fulcrum (compiled)"].changes,
    "airbench94_muon": {
        **STOCK_EAGER,
        "epochs": 8.0,
        "batch_size": 2000,
        "activation": "gelu",
        "stem_bias_steps": 3 * 25,  # three epochs
        "sample_share": 1.0,
        "start_scale": 1.0,
        "brightness": 0.0,
        "contrast": 0.0,
        "ema_epochs": 0.0,
    },
}


def airbench_run(name: str, data: Data, dtype: torch.dtype) -> Any:
    """The package's net for "94" or "95", on its schedule. Its loop needs CUDA, so ours runs it.

    Both loops use Nesterov SGD, crops, mirroring and a Lookahead on every fifth step.
    """
    import airbench

    theirs, script = getattr(airbench, f"lib_airbench{name}").hyp["opt"], script_of(None)

    class Run(script.Run):  # type: ignore[name-defined]
        def make_net(self) -> nn.Module:
            with mock.patch.object(nn.Module, "cuda", lambda net: net):  # `Run` chooses the device
                return getattr(airbench, f"make_net{name}")().float()

        def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
            self.net[0].bias.requires_grad = phase_of(self, self.step).bias_learns
            return super().augment(ids)

    epochs, batch_size = theirs["train_epochs"], theirs["batch_size"]
    per_epoch = max(1, len(data.train_images) // batch_size)
    h = script.hyp | {"epochs": epochs, "ema_epochs": epochs, "batch_size": batch_size}
    h |= {"both_signs": True, "stem_bias_steps": theirs["whiten_bias_epochs"] * per_epoch}
    h |= {"cutmix": 0, "whiten": False}  # whitening is not one of the steps
    mixins = [OnCpu] if data.train_images.is_cpu else []  # for the allocator that ours have
    run = type("Run", (*mixins, Run), {})(data, h | STOCK_EAGER, dtype)
    run.start(0)
    return run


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
