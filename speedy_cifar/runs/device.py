"""The device, its clocks and its memory."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from speedy_cifar.messages import BadInput, brief, say
from speedy_cifar.scripts import script_of

PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def now(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def choose_device(
    name: str = "auto", precision: str = "auto", script: Any = None
) -> tuple[torch.device, str]:
    """The device asked for, or the best there is, and its precision."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.ones(1, device=name).device  # also turns "cuda" into "cuda:0"
        torch.ones(1, device=device).item()
    except Exception as error:
        raise BadInput(f"--device {name} cannot be used ({brief(error)}); try cpu") from error
    if precision == "auto":
        best = script_of(script).best_dtype(device)
        precision = next((name for name in PRECISIONS if PRECISIONS[name] == best), str(best))
    if precision not in PRECISIONS:
        raise BadInput(f"--precision must be auto, {', '.join(PRECISIONS)}, not {precision!r}")
    return device, precision


def prepare(device: torch.device) -> str:
    """Get a device ready to train, and return its name."""
    if device.type != "cuda":
        return device.type
    torch.cuda.set_device(device)  # Triton and CUDA graphs use the current device
    return torch.cuda.get_device_name(device)


@functools.cache
def warn_of_idle_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # on purpose
    cuda = torch.version.cuda
    cause = f"needs a driver for CUDA {cuda}" if cuda else "has no CUDA"
    way_out = "install a build that suits the driver, from pytorch.org"
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # then there is no driver
        cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
        if re.search(b"GPU 0|mismatch", cards) and not hidden:
            say(f"Training on the CPU, not on the NVIDIA card: this PyTorch {cause}; {way_out}.")


class Clocks(dict[str, float]):
    """Seconds by name: `with clocks.on("train")` adds to one, and waits for the device."""

    def __init__(self, device: torch.device, **seconds: float) -> None:
        super().__init__(seconds)
        self.device = device

    @contextlib.contextmanager
    def on(self, name: str) -> Iterator[None]:
        started = now(self.device)
        yield
        self[name] = self.get(name, 0) + now(self.device) - started


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the run's tensors on CUDA, the driver's on an Apple GPU, else the whole process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
