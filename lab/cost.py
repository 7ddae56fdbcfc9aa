"""What a step would cost a GPU, counted on the `meta` device: no GPU and no arithmetic needed."""

import contextlib
import inspect
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import main

A100_FLOPS, A100_BYTES = 312e12, 2039e9  # a second: fp16 tensor cores, and the 80 GB SXM's memory

# The estimate's constants. None is fitted to the time of a run; docs/gpu.md has their sources.
HALF_PEAK_INTENSITY = 540  # FLOPs a byte at which a product reaches half of the peak
STREAMING_BYTES = 1.25e12  # a second, in every other operation
KERNELS_PER_OPERATION = 1.25  # some calls to PyTorch launch several
KERNEL_SECONDS = 3e-6  # of the GPU's time for a kernel, however small
LAUNCH_SECONDS = 20e-6  # of the host's time for a kernel that no graph replays

NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh"}
OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_"}  # these do not read what they write to
KEEP_LAYOUT = ("convolution", "native_batch_norm", "max_pool2d")  # on a GPU, but not on `meta`
_IN_PLACE = ("velocities", "weights", "running_mean", "running_var")  # of the fused kernels


class Sizes(NamedTuple):
    """All that a count needs to know of the data."""

    train_examples: int
    test_examples: int
    image: Sequence[int]  # channels, height, width
    classes: int


CIFAR10 = Sizes(50_000, 10_000, (3, 32, 32), 10)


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
        self.reset()

    def reset(self) -> None:
        self.operations, self.flops, self.seconds = 0, 0, 0.0
        self.bytes: Counter[str] = Counter()
        self.busy = 0.0  # the estimate, where `seconds` is the bound

    def add(self, name: str, moved: int, flops: int = 0, streamed: int | None = None) -> None:
        """`moved` counts each operand once. Give `streamed` if the kernels read some again."""
        self.operations += 1
        self.flops += flops
        self.bytes[name] += moved
        self.seconds += max(flops / A100_FLOPS, moved / A100_BYTES)
        self.busy += busy_seconds(streamed or moved, flops)

    def estimate(self, graphed: bool) -> float:
        """The host queues work while the GPU runs, so the slower of the two sets the pace."""
        launches = 0 if graphed else self.operations * KERNELS_PER_OPERATION
        return max(self.busy, launches * LAUNCH_SECONDS)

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
            self.add(name, sum(map(size, inputs + written)), flops, streamed)
        return out


class _Autocast(TorchFunctionMode):
    """`meta` has no autocast. All that it does in our net is give weights their input's type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.conv2d, F.linear):
            args = tree_map_only(Tensor, lambda t: t.to(args[0].dtype), args)
        return func(*args, **(kwargs or {}))


def meta_run(
    h: main.Hyp,
    dtype: torch.dtype = torch.float16,
    script: ModuleType = main,
    sizes: Sizes = CIFAR10,
) -> main.Run:
    """A run on tensors that hold nothing, ready for `epoch`."""

    class Net(script.SpeedyResNet):  # type: ignore[name-defined]
        def forward(self, x: Tensor) -> Tensor:
            with _Autocast():
                return super().forward(x)

    channels, *sides = sizes.image
    with torch.device("meta"):
        images = [torch.empty(n, *sides, channels, dtype=torch.uint8) for n in sizes[:2]]
        x, x_test = (i.permute(0, 3, 1, 2) for i in images)
        y, y_test = (torch.empty(len(i), dtype=torch.int64) for i in images)
    data = script.Data(x, y, x_test, y_test, [str(i) for i in range(sizes.classes)], "meta")
    run = script.Run(Net(h, channels, sizes.classes), data, h, dtype)
    run.scale = script.Scale.of(x)
    run.loader = script.Loader(data, h, run.scale, None)
    return run


def _kernel_cost(kernel: Any, arguments: Sequence[Any]) -> tuple[int, int]:
    """A fused kernel's bytes and FLOPs. It reads or writes each tensor once, or else does both."""
    named = inspect.signature(kernel).bind(*arguments).arguments
    moved = 0
    for name, argument in named.items():
        distinct = {id(tensor): tensor for tensor in tensors(argument)}.values()
        moved += sum(map(size, distinct)) * (2 if name in _IN_PLACE else 1)
    flops = 2 * named["y"].numel() * named["filters"][0].numel() if "filters" in named else 0
    return moved, flops


@contextlib.contextmanager
def as_on_cuda(
    meter: Meter, dtype: torch.dtype = torch.float16, script: ModuleType = main
) -> Iterator[None]:
    """Take the Triton kernels' paths on `meta`, with their launches counted."""

    def launch(big: Tensor, small: Tensor, mask: Tensor, backward: bool) -> None:
        meter.add("pool_kernel", big.nbytes + small.nbytes + mask.nbytes)

    def launch_fused(kernel: Any, grid: Any, *arguments: Any) -> None:
        meter.add(kernel.__name__.lstrip("_"), *_kernel_cost(kernel, arguments))

    passed = {(torch.device("meta"), dtype)}
    counted: Any = {"launch_pool": launch, "launch_kernel": launch_fused, "KERNEL_PASSED": passed}
    with mock.patch.multiple(script, create=True, **counted), meter:  # older scripts have fewer
        yield


def first_steps(run: main.Run) -> dict[main.Phase, int]:
    return {run.schedule.phase(step): step for step in reversed(range(run.schedule.steps))}


def _two_batches_at_least(loader: Any) -> None:
    """An epoch's first step also plans it, so a step can be counted alone only as a second."""
    batches = loader.batches

    def padded(ids: Tensor, batch: int, cutmix: int) -> Iterator[tuple[Tensor, ...]]:
        return batches(ids if len(ids) > batch else ids.repeat(2), batch, cutmix)

    loader.batches = padded


def count(
    h: main.Hyp,
    dtype: torch.dtype = torch.float16,
    kernel: bool = True,
    script: ModuleType = main,
    sizes: Sizes = CIFAR10,
) -> dict[str, Any]:
    """Totals for a whole run, from one step of each phase, and the peak of its live tensors.

    It trims if `h["trim"]` says so. `script` may be another version of main.py.
    """
    run, meter, moved = meta_run(h, dtype, script, sizes), Meter(), Counter[str]()
    totals = {"steps": run.schedule.steps, "flops": 0, "operations": 0, "seconds": 0.0}
    totals["estimate"] = 0.0
    if kernel and hasattr(run, "fuse"):
        run.fuse()
    _two_batches_at_least(run.loader)
    meter.watch(run.data[:4], run.net.state_dict())
    run.ema.blend(0.0)
    meter.watch(run.ema.average)
    for phase, step in first_steps(run).items():
        run.step = step
        with as_on_cuda(meter, dtype, script) if kernel else meter:
            steps = run.epoch()
            next(steps)  # this one also plans the epoch, and makes the optimizer's state
            run.step = step
            meter.reset()
            next(steps)
        for key in ("flops", "operations", "seconds"):
            totals[key] += getattr(meter, key) * run.phases[phase]
        totals["estimate"] += meter.estimate(h.get("graphs", False)) * run.phases[phase]
        moved.update({name: n * run.phases[phase] for name, n in meter.bytes.items()})
    with meter:
        script.evaluate(run.net, run.data.test_images[: h["batch_size"]], run.scale, h, dtype)
    return totals | {"bytes": moved, "peak": meter.peak}


def on_a_gpu(h: main.Hyp) -> main.Hyp:
    return h | {"trim": h["trim"] and main.stored_settings(h)["trim_on_gpu"]}


def estimate(h: main.Hyp, sizes: Sizes = CIFAR10) -> float:
    """An estimate of `train_seconds` on an A100, in fp16 and without `--compile`."""
    return count(on_a_gpu(h), sizes=sizes)["estimate"]
