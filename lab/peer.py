"""Time another speedrun's own code on CUDA, real or simulated, with our copy of CIFAR-10.

python lab/peer.py airbench94                                  # from `pip install airbench`
python lab/simulate.py clock lab/peer.py airbench94_muon.py    # any script of airbench's family
"""

import contextlib
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torchvision.transforms import Normalize

from speedy_cifar import load_data
from speedy_cifar.command import Parser
from speedy_cifar.data.sets import Data
from speedy_cifar.lab import common, peers
from speedy_cifar.messages import blame
from speedy_cifar.runs.device import choose_device


def _normalize(self: Normalize, images: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.as_tensor(part).to(images)[:, None, None] for part in (self.mean, self.std))
    return (images - mean) / std


def _suit_the_simulator() -> None:
    from torch._inductor.decomposition import decompositions

    Normalize.forward = _normalize  # its own refuses a deviation of 0, as every float reads there
    # Inductor gets back the max-pool backward pass that it had when those scripts were timed.
    # Torch 2.14's scatter moves more bytes.
    decompositions.pop(torch.ops.aten.max_pool2d_with_indices_backward.default, None)


def _write_caches(data: Data) -> None:
    """What the scripts would have left in their folder after their own downloads."""
    peers.write_airbench_cache(data, Path("cifar10"))
    of_hlb: dict[str, Any] = {}
    for split, images, labels in (("train", *data[:2]), ("eval", *data[2:4])):
        std, mean = torch.std_mean(data.train_images.float(), (0, 2, 3), keepdim=True)
        scaled, targets = (images - mean) / std, F.one_hot(labels)
        of_hlb[split] = {"images": scaled.half().cuda(), "targets": targets.half().cuda()}
    torch.save(of_hlb, "data.pt")


def _run_script(file: Path, data: Data, runs: int) -> None:
    """It changes only the number of runs, and in the simulator Inductor's timed search."""
    with blame(file):
        text = file.read_text(encoding="utf-8")
    text = re.sub(r"(for run\w* in range)\(\d+\)", rf"\1({runs})", text)
    if os.environ.get("SIM"):
        text = text.replace("max-autotune", "reduce-overhead")
    sys.path.insert(0, str(file.resolve().parent))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_caches(data)
        Path(file.name).write_text(text, encoding="utf-8")
        sys.argv = [file.name]
        runpy.run_path(file.name, run_name="__main__")


def peer(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("script", help="airbench94, or a file, which is run as it is")
    parser.add_argument("--data", metavar="PATH", help="as for main.py")
    parser.add_argument("--runs", type=common.at_least(1), default=1)
    parser.add_argument("--seed", type=common.at_least(0), default=0, help="for airbench94")
    args = parser.parse_args(argv)
    device, _ = choose_device("cuda")
    data = load_data(args.data)
    if os.environ.get("SIM"):
        _suit_the_simulator()
    if args.script != "airbench94":
        return _run_script(Path(args.script), data, args.runs)
    with blame("airbench94"):
        run = peers.airbench_runner(data, device)
    for seed in range(args.seed, args.seed + args.runs):
        figures = run(seed)
        print(f"Accuracy {figures['accuracy']:.2%}, in {figures['seconds']:.2f} s with TTA")


if __name__ == "__main__":
    common.run_command(peer)
