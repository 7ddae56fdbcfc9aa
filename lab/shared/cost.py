"""What a step would cost a GPU, counted on the `meta` device: no GPU and no arithmetic needed."""

import contextlib
import functools
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from lab.shared import stepper
from lab.shared.stepper import CIFAR10, Sizes, Stepper, meta_data, phases_of, script_settings
from speedy_cifar.presets import Hyp
from speedy_cifar.runs import loop
from speedy_cifar.scripts import Script
from speedy_cifar.speed import check, launch, tuned
from speedy_cifar.speed.graphs import GraphedNet, Pool

A100_FLOPS = 312e12  # a second, on its fp16 tensor cores

# The estimate's constants. None is fitted to the time of a run; docs/gpu.md has their sources.
HALF_PEAK_INTENSITY = 540  # FLOPs a byte at which a product reaches half of the peak
STREAMING_BYTES = 1.25e12  # a second, in every other operation
KERNELS_PER_OPERATION = 1.25  # some calls to PyTorch launch several
KERNEL_SECONDS = 3e-6  # of the GPU's time for a kernel, however small
LAUNCH_SECONDS = 20e-6  # of the host's time for each kernel or graph, where none was measured
DRIVER_SECONDS = 5e-6  # the part of that which a mock leaves out
PYTHON_SECONDS = {"speedy": 0.73e-3, "fast": 0.47e-3}  # of a tuned step, by `lab/bench.py --host`

NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh"}
OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_"}  # these do not read what they write to
KEEP_LAYOUT = ("convolution", "native_batch_norm", "max_pool2d")  # on a GPU, but not on `meta`
_IN_PLACE = ("velocities", "weights", "running_mean", "running_var")  # of the fused kernels


def tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def size(t: Tensor) -> int:
    return min(t.nbytes, t.untyped_storage().nbytes())  # a broadcast is read once


def channels_last(t: Tensor) -> bool:
    return t.ndim == 4 and t.stride(1) == 1


def efficiency(flops: float, moved: float) -> float:
    """The estimated share of an A100's peak that one product reaches.

    Few channels on a large map give little arithmetic for each byte, so the tensor cores wait.
    """
    intensity = flops / moved
    return intensity / (intensity + HALF_PEAK_INTENSITY)


def busy_seconds(moved: int, flops: int) -> float:
    """The estimated time of one operation on an A100."""
    work = flops / (A100_FLOPS * efficiency(flops, moved)) if flops else moved / STREAMING_BYTES
    return work + KERNELS_PER_OPERATION * KERNEL_SECONDS


class Meter(TorchDispatchMode):
    """Counts operations, their FLOPs and the bytes that they read and write, and live tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.known: weakref.WeakSet[Any] = weakref.WeakSet()
        self.totals: Any = Counter()  # operations, launches, flops, bytes and busy seconds

    def add(self, moved: int, flops: int = 0, streamed: int | None = None) -> None:
        """`moved` counts each operand once. Give `streamed` if the kernels read some again."""
        self.totals.update(operations=1, launches=KERNELS_PER_OPERATION, flops=flops, bytes=moved)
        self.totals["busy"] += busy_seconds(streamed or moved, flops)

    def add_kernel(self, kernel: Any, *arguments: Any) -> None:
        """One of ours reads or writes each tensor once, or else does both."""
        named, moved = inspect.signature(kernel).bind(*arguments).arguments, 0
        for name, argument in named.items():
            distinct = {id(tensor): tensor for tensor in tensors(argument)}.values()
            moved += sum(map(size, distinct)) * (2 if name in _IN_PLACE else 1)
        flops = 2 * named["y"].numel() * named["filters"][0].numel() if "filters" in named else 0
        self.add(moved, flops)

    def capture(self, work: Any) -> tuple[Any, Any]:
        """As `Pool.capture`. A replay costs the GPU the same, and the host a launch."""
        self.totals.clear()
        outputs = work()
        return functools.partial(self.totals.update, {**self.totals, "launches": 1}), outputs

    def watch(self, *trees: Any) -> None:
        for storage in (t.untyped_storage() for t in tensors(*trees)):
            if storage not in self.known:
                self.known.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def free(self, count: int) -> None:
        self.live -= count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, out = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        inputs = tensors(args, kwargs)
        if name.startswith(KEEP_LAYOUT) and inputs[0].is_meta and any(map(channels_last, inputs)):
            last = torch.channels_last
            out = tree_map_only(
                Tensor, lambda t: t.to(memory_format=last) if t.ndim == 4 else t, out
            )
        self.watch(inputs, out)
        if not func.is_view and name not in NO_LAUNCH and inputs + tensors(out):
            written = tensors(out) or tensors(args[0])
            if name == "index":  # a gather reads only what it takes
                inputs = inputs[1:] + written
            elif name in OVERWRITE or name.startswith("new_") or name.endswith("_like"):
                inputs = tensors(args[1:])
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=out) if count else 0
            streamed = None
            if name == "convolution_backward":  # each gradient is a product of the forward's shape
                streamed = sum(map(size, inputs)) * sum(args[-1][:2])
            self.add(sum(map(size, inputs + written)), flops, streamed)
        return out


class _Autocast(TorchFunctionMode):
    """`meta` has no autocast. All that it does in our net is cast the operands of products."""

    def __init__(self, _device: str, dtype: Any = None, enabled: bool = True) -> None:
        self.dtype = dtype if enabled else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.dtype and func in (F.conv2d, F.linear, Tensor.matmul):
            args = tree_map_only(Tensor, lambda t: t.to(self.dtype), args)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def meta_run(
    script: Script, h: Hyp, meter: Meter, sizes: Sizes = CIFAR10, on_launch: Any = None
) -> Iterator[Stepper]:
    """An fp16 run on tensors that hold nothing. It takes a GPU's paths, under the meter."""

    def jitted(kernel: Any) -> Any:  # it is indexed by a grid, and then called
        return defaultdict(lambda: functools.partial(on_launch or meter.add_kernel, kernel))

    def prepare(tuning: Any, call: Any, images: Tensor, logits_of: Any) -> None:
        """`meta` has no values to compare, so each path is taken unchecked."""
        net: Any = tuned.fused(tuning.net, [*filter(tuning.has, ("groups", "stem"))])
        if tuning.has("graphs"):
            logits_of((net := GraphedNet(net, tuning.pool)).record, images)
        tuning.paths[call] = tuned.NetPath(net)

    h = h | {"whiten": False}
    calls = phases_of(script, script_settings(script, h, "fp16"), sizes)
    autocast: Any = {"autocast": _Autocast, "get_autocast_dtype": lambda _: torch.float16}
    with (
        mock.patch.multiple(torch, is_autocast_enabled=lambda *_: True, **autocast),
        mock.patch.object(launch, "jitted", jitted),
        mock.patch.object(check, "is_close", lambda *_: True),
        mock.patch.object(Pool, "capture", meter.capture),
        mock.patch.object(tuned, "DEVICES", ("meta",)),
        mock.patch.object(tuned.Tuning, "_prepare", prepare),
        mock.patch.multiple(loop, now=lambda _: 0, rehearse=lambda *_: calls),
        mock.patch.object(stepper, "phases_of", lambda *_: calls),  # the meter would slow it down
        meter,
    ):
        yield Stepper(script, meta_data(script, sizes), h, "fp16")


def host_seconds(script: Script, h: Hyp, launches: float) -> float:
    """For one step."""
    if not (h["graphs"] and h["fused"]):
        return launches * LAUNCH_SECONDS
    return PYTHON_SECONDS[script.RECIPE] + launches * DRIVER_SECONDS


def count(script: Script, h: Hyp, sizes: Sizes = CIFAR10) -> Any:
    """Totals for a whole run, from the first step of each phase, and its peak of live bytes."""
    meter, totals = Meter(), Counter[str]()
    with meta_run(script, h, meter, sizes) as run:
        meter.watch(run.data[:4])
        meter.totals.clear()
        batches = min(run.steps, run.batches.per_epoch)
        images, loading = run.load(batches), meter.totals.copy()
        for call, steps in run.phases.items():
            for _ in range(2):  # the first makes the optimizer's state
                meter.totals.clear()
                run.take(steps[0])
            step = meter.totals
            for key, value in loading.items():  # its share: of the bytes by images, else by batches
                step[key] += value * (
                    call.shape[0] / images if key in ("bytes", "busy") else 1 / batches
                )
            # The host queues work while the GPU runs, so the slower of the two sets the pace.
            step["estimate"] = max(step["busy"], host_seconds(script, h, step["launches"]))
            totals.update({key: value * len(steps) for key, value in step.items()})
    return {**totals, "steps": run.steps, "shapes": len(run.phases), "peak": meter.peak}


def estimate(script: Script, h: Hyp, sizes: Sizes = CIFAR10) -> float:
    """An estimate of `train_seconds` on an A100, in fp16 and without `--compile`."""
    return count(script, h, sizes)["estimate"]
