"""A run is the script's `Run`, under the mixins that its settings need."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from speedy_cifar.data.sets import Data
from speedy_cifar.recipes.examples import AlternateMirror, FewerExamples
from speedy_cifar.recipes.images import ChannelsFirst, Jitter, MoreViews, Resizing
from speedy_cifar.recipes.muon import Muon, WithMuon
from speedy_cifar.recipes.numbers import KEYS
from speedy_cifar.recipes.start import FastStart, net_settings
from speedy_cifar.runs.evaluation import InPieces
from speedy_cifar.runs.pieces import OwnNet, OwnPieces
from speedy_cifar.scripts import Hyp, Mixin, Script
from speedy_cifar.speed import tuned
from speedy_cifar.speed.calls import Call
from speedy_cifar.speed.check import gradients
from speedy_cifar.speed.cpu import OnCpu
from speedy_cifar.speed.tuned import Tuned

# Each comes with the keys that turn it on. An earlier one wraps the later ones.
_OUTER = {Resizing: "start_scale", FewerExamples: "sample_share"}
_INNER = {
    Jitter: "brightness contrast",
    AlternateMirror: "alternate_mirror",
    WithMuon: "muon",
    FastStart: "both_signs dirac unit_head whiten_images decay_until",
    ChannelsFirst: "channels_last",
}


class Counted(Mixin):
    """It notes the shapes of the passes that a run makes, and counts their FLOPs afterwards."""

    def start(self, seed: int) -> None:
        super().start(seed)
        self.passes_made = Counter[Call]()

    def forward(self, net: Any, images: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.net.training and hasattr(self, "passes_made"):
            self.passes_made[Call.of(self.net, images)] += 1
        return super().forward(net, images)

    def count_flops(self) -> int:
        muons = [optimizer for optimizer in self.optimizers if isinstance(optimizer, Muon)]
        flops = self.step * sum(muon.flops_per_step() for muon in muons)
        for call, times in self.passes_made.items():
            with (
                call.again(self.net, self.device) as noise,
                FlopCounterMode(display=False) as count,
            ):
                gradients(super().forward(self.net, noise), list(self.net.parameters()))
            flops += times * count.get_total_flops()
        return flops


def _turned_on(mixins: dict[Any, str], h: Hyp) -> list[type]:
    return [m for m, keys in mixins.items() if any(h[key] != KEYS[key] for key in keys.split())]


def _for_the_script(h: Hyp, data: Data) -> Hyp:
    """The script knows only CIFAR-10's size, and none of our keys."""
    count, channels, *sides = data.train_images.shape
    h = net_settings(h, channels) | {"batch_size": min(h["batch_size"], count)}
    h |= {key: min(h[key], min(sides) - 1) for key in ("translate", "cutmix")}
    return h | {"loss_scale": h["loss_scale"] or h["batch_size"]}


def new_run(
    script: Script,
    data: Data,
    h: Hyp,
    dtype: torch.dtype,
    own: dict[str, Any] | None = None,
    compile: bool = False,
) -> Any:
    """`own` has the caller's pieces, by their names in `train`."""
    own, given = own or {}, _for_the_script(h, data)
    mixins: list[type] = [OnCpu] if data.train_images.is_cpu else []
    if compile or data.train_images.device.type in tuned.DEVICES:
        mixins += [Tuned]
    mixins += [Counted, InPieces, *_turned_on(_OUTER, h)]
    if own.keys() & {"make_optimizer", "loss", "augment", "rate", "callback"}:
        mixins += [OwnPieces]
    if own.keys() & {"make_model", "scale"}:
        mixins += [OwnNet]
        given |= {"whiten": False, "pnorm": False}  # it does those itself
    if h["tta"] == 6 or h["tta_share"] < 1:
        mixins += [MoreViews]
    attributes = {"by_inductor": compile, "own_pieces": own, "asked_for": h}
    kind = type("Run", (*mixins, *_turned_on(_INNER, h), script.Run), attributes)
    return kind(data, given, dtype)
