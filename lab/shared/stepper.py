"""Taking any single step of a script's run, to time it or to count its work."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.hyperparameters import package_settings
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.custom import Loader
from speedy_cifar.runs.loop import Loop
from speedy_cifar.scripts import Script
from speedy_cifar.speed.calls import Call
from speedy_cifar.speed.cpu import convolutions
from speedy_cifar.speed.stand_in import StandIn


class Sizes(NamedTuple):
    """All that a count needs to know of the data."""

    train_examples: int
    test_examples: int
    image: Sequence[int]  # channels, height, width
    classes: int


CIFAR10 = Sizes(50_000, 10_000, (3, 32, 32), 10)


def meta_data(script: Script, sizes: Sizes) -> Any:
    """A script's `Data`, in tensors that hold nothing."""
    with torch.device("meta"):
        x, x_test = (torch.empty(n, *sizes.image) for n in sizes[:2])
        y, y_test = (torch.empty(n, dtype=torch.int64) for n in sizes[:2])
    return script.Data(x, y, x_test, y_test, sizes.classes)


def script_settings(script: Script, h: Hyp, precision: str) -> Hyp:
    return {key: h.get(key, usual) for key, usual in script.hyp.items()} | {"precision": precision}


class _Batches:
    """A batch for any step. A set of one batch gives one for each epoch, in that epoch's size."""

    def __init__(self, script: Script, data: Any, h: Hyp) -> None:
        self.per_epoch, self.steps = script.schedule(data, h)
        few = data._replace(train_images=data.train_images[: h["batch_size"]])
        loader = script.batches(few, h | {"epochs": math.ceil(self.steps / self.per_epoch)})
        by_size: dict[int, Any] = {}
        self.by_epoch = [by_size.setdefault(len(batch.ids), batch) for batch in loader]

    def __getitem__(self, step: int) -> Any:
        return self.by_epoch[step // self.per_epoch]._replace(step=step, steps=self.steps)


def phases_of(script: Script, h: Hyp, sizes: Sizes) -> dict[Call, list[int]]:
    """Each way in which the loop calls its net, and the steps at which it does."""

    class Heard(Exception):
        pass

    def listen(images: Tensor) -> Tensor:
        phases.setdefault(Call.of(layers, weights, images), []).append(step)
        raise Heard

    phases: dict[Call, list[int]] = {}
    data, h = meta_data(script, sizes), h | {"whiten": False, "precision": "fp32"}
    net, batches = script.make_net(data, h), _Batches(script, data, h)
    layers, weights = list(net.modules()), list(net.parameters())
    learning = [weight for weight in weights if weight.requires_grad]
    with _shapes_only():
        for step in range(batches.steps):
            for weight in learning:  # each step gets a new loop, and the net as it was at first
                weight.requires_grad = True
            with contextlib.suppress(Heard):
                next(script.train_steps(StandIn(net, listen), [], None, [batches[step]], h))
    return phases


@contextlib.contextmanager
def _shapes_only() -> Iterator[None]:
    """`meta` has no autocast, and it takes milliseconds to find the shape of a resized batch."""
    real, resized = F.interpolate, {}

    def interpolate(images: Tensor, *how: Any, **options: Any) -> Tensor:
        if (key := repr((images.shape, how, options))) not in resized:
            resized[key] = real(images, *how, **options)
        return resized[key]

    with (
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
        mock.patch.object(F, "interpolate", interpolate),
    ):
        yield


class Stepper:
    """A script's own loop on the tuned path, fed with whichever step is asked for."""

    def __init__(
        self,
        script: Script,
        data: Any,
        h: Hyp,
        precision: str,
        compile: bool = False,
        net: Any = None,
    ) -> None:
        """`data` is the script's. `net` takes the place of its net."""
        switches, h = package_settings(h, script), script_settings(script, h, precision)
        self.script, self.data, self.h, self.device = script, data, h, data.train_images.device
        count, *image = data.train_images.shape
        sizes = Sizes(count, len(data.test_images), image, data.classes)
        self.phases = phases_of(script, h, sizes)
        self.batches = _Batches(script, data, h)
        self.steps = self.batches.steps
        self.faster = convolutions(self.device, script.DTYPES[precision], h["batch_size"], switches)
        self.net = script.make_net(data, h) if net is None else net
        self.loop = Loop(script, data, switches, compile)
        self.asked: list[Any] = []
        loader = Loader(script.batches(data, h), lambda _: iter(self.asked.pop, None))
        pieces = script.make_optimizers(self.net, h), script.make_criterion(h), loader
        self._steps = self.loop(self.net, *pieces, h)

    def take(self, step: int) -> None:
        """Without the loading of its batch."""
        self.asked.append(self.batches[step])
        with self.faster:
            next(self._steps)

    def load(self, count: int) -> int:
        """Load the first batches of a run, as its loop would. Returns how many images that was."""
        loader: Iterator[Any] = iter(self.script.batches(self.data, self.h))
        return sum(len(batch.ids) for batch in itertools.islice(loader, count))

    @property
    def images(self) -> int:
        """How many the whole run draws."""
        return sum(call.shape[0] * len(steps) for call, steps in self.phases.items())
