"""Other people's speedruns, on our clock."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import main


def airbench_runner(data: main.Data, device: torch.device) -> Callable[[int], tuple[float, float]]:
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

    def run(seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        loader.epoch, loader.proc_images, net = 0, {}, airbench.make_net94()
        with main._swapped([(vars(airbench.utils), "CifarLoader", lambda *_, **__: tester)]):
            started = main.now(device)
            net = airbench.train94(loader, make_net=lambda: net, verbose=False)
            accuracy = airbench.evaluate(net, tester, tta_level=2)
        return main.now(device) - started, accuracy

    return run
