"""What a step would cost a GPU, counted on the `meta` device: no GPU and no arithmetic needed."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import main

A100_FLOPS, A100_BYTES = 312e12, 2039e9  # a second: fp16 tensor cores, and the 80 GB SXM's memory
NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh"}
OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_"}  # these do not read what they write to
KEEP_LAYOUT = ("convolution", "native_batch_norm", "max_pool2d")  # on a GPU, but not on `meta`


def tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def size(t: Tensor) -> int:
    return min(t.nbytes, t.untyped_storage().nbytes())  # a broadcast is read once


def channels_last(t: Tensor) -> bool:
    return t.ndim == 4 and t.stride(1) == 1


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

    def add(self, name: str, moved: int, flops: int = 0) -> None:
        self.operations += 1
        self.flops += flops
        self.bytes[name] += moved
        self.seconds += max(flops / A100_FLOPS, moved / A100_BYTES)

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
            self.add(name, sum(map(size, inputs + written)), flops)
        return out


class _Autocast(TorchFunctionMode):
    """`meta` has no autocast. All that it does in our net is give weights their input's type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.conv2d, F.linear):
            args = tree_map_only(Tensor, lambda t: t.to(args[0].dtype), args)
        return func(*args, **(kwargs or {}))


def meta_run(
    h: main.Hyp, dtype: torch.dtype = torch.float16, script: ModuleType = main
) -> main.Run:
    """A run on tensors of CIFAR-10's size that hold nothing, ready for `epoch`."""

    class Net(script.SpeedyResNet):  # type: ignore[name-defined]
        def forward(self, x: Tensor) -> Tensor:
            with _Autocast():
                return super().forward(x)

    with torch.device("meta"):
        images = [torch.empty(n, 32, 32, 3, dtype=torch.uint8) for n in (50_000, 10_000)]
        x, x_test = (i.permute(0, 3, 1, 2) for i in images)
        y, y_test = (torch.empty(len(i), dtype=torch.int64) for i in images)
    data = script.Data(x, y, x_test, y_test, main.CIFAR10_CLASSES, "meta")
    run = script.Run(Net(h), data, h, dtype)
    run.scale = script.Scale.of(x)
    run.loader = script.Loader(data, h, run.scale, None)
    return run


@contextlib.contextmanager
def as_on_cuda(
    meter: Meter, dtype: torch.dtype = torch.float16, script: ModuleType = main
) -> Iterator[None]:
    """Take the Triton pool's path on `meta`, with its launches counted."""

    def launch(big: Tensor, small: Tensor, mask: Tensor, backward: bool) -> None:
        meter.add("pool_kernel", big.nbytes + small.nbytes + mask.nbytes)

    names, passed = vars(script), {(torch.device("meta"), dtype)}
    with main._swapped([(names, "launch_pool", launch), (names, "KERNEL_PASSED", passed)]), meter:
        yield


def first_steps(run: main.Run) -> dict[main.Phase, int]:
    return {run.schedule.phase(step): step for step in reversed(range(run.schedule.steps))}


def count(
    h: main.Hyp, dtype: torch.dtype = torch.float16, kernel: bool = True, script: ModuleType = main
) -> dict[str, Any]:
    """Totals for a whole run, from one step of each phase, and the peak of its live tensors.

    It trims if `h["trim"]` says so. `script` may be another version of main.py.
    """
    run, meter, moved = meta_run(h, dtype, script), Meter(), Counter[str]()
    totals = {"steps": run.schedule.steps, "flops": 0, "operations": 0, "seconds": 0.0}
    meter.watch(run.data[:4], run.net.state_dict())
    run.ema.blend(0.0)
    meter.watch(run.ema.average)
    for phase, step in first_steps(run).items():
        run.step = step - 1 if (step + 1) % run.schedule.per_epoch == 0 else step
        with as_on_cuda(meter, dtype, script) if kernel else meter:
            steps = run.epoch()
            next(steps)  # this one also plans the epoch, and makes the optimizer's state
            run.step = step
            meter.reset()
            next(steps, None)
        for key in ("flops", "operations", "seconds"):
            totals[key] += getattr(meter, key) * run.phases[phase]
        moved.update({name: n * run.phases[phase] for name, n in meter.bytes.items()})
    with meter:
        script.evaluate(run.net, run.data.test_images[: h["batch_size"]], run.scale, h, dtype)
    return totals | {"bytes": moved, "peak": meter.peak}
