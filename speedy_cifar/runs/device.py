"""The device, its clock, its random state and its memory."""

import contextlib
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from speedy_cifar.messages import BadInput, brief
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
    script = script_of(script)
    asked = script.hyp | ({} if precision == "auto" else {"precision": precision})
    if (precision := script.precision(device, asked)) not in PRECISIONS:
        raise BadInput(f"--precision must be auto, {', '.join(PRECISIONS)}, not {precision!r}")
    return device, precision


def prepare(device: torch.device) -> str:
    """Get a device ready to train, and return its name."""
    if device.type != "cuda":
        return device.type
    torch.cuda.set_device(device)  # Triton and CUDA graphs use the current device
    return torch.cuda.get_device_name(device)


@contextlib.contextmanager
def kept_random_state() -> Iterator[None]:
    """Whatever seeds the global generators in here, or draws from them, leaves no trace."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if gpu else 0)
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=gpu.type if gpu else "cpu"):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the run's tensors on CUDA, the driver's on an Apple GPU, else the whole process's."""
    if device.type == "cuda":
        # A replay allocates nothing: its activations lie in the free part of its graph's pool.
        segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == device.index]
        pooled = [segment for segment in segments if any(segment["segment_pool_id"])]
        for_graphs = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
        return torch.cuda.max_memory_allocated(device) + for_graphs
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
