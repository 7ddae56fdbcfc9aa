"""The recipes, as numbers over the two scripts, and the keys that the package adds to `hyp`."""

from typing import Any, NamedTuple

Hyp = dict[str, Any]

KEYS: Hyp = {  # the comments become --help
    "validation": 0.0,  # score on this fraction of the training set, and not on the test set
    "subset": 1.0,  # train on this fraction of the training set
    "channels_last": True,  # keep the weights in the layout that tensor cores read
    "graphs": True,  # on CUDA, record the net's passes once for each shape, and replay them
    "fused": True,  # on CUDA, run what lies between the convolutions as a few Triton kernels
    "winograd": True,  # on a CPU in fp32, compute wide convolutions with fewer products
    "packing": True,  # on a CPU with AMX in bf16, convolve small maps many images at a time
}

# The scripts, by the `RECIPE` that each declares.
SCRIPTS = {"speedy": "main.py", "fast": "fast.py"}

# hlb-CIFAR10 v0.5.0. It has every number that training reads, so that tuning main.py leaves it be.
_HLB: Hyp = {
    "epochs": 12.6,
    "batch_size": 1024,
    "translate": 2,
    "alternate_mirror": False,
    "brightness": 0.0,
    "contrast": 0.0,
    "cutmix": 3,
    "cutmix_from": 384 / 605,  # after 8 epochs of 48 steps
    "start_scale": 1.0,
    "width": 64,
    "widen_second": 4.0,
    "widen_third": 8.0,
    "activation": "gelu",
    "residual": True,
    "dirac": False,
    "whiten_images": 0,
    "whiten_eps": 0.01,
    "both_signs": False,
    "widen_stem": 0.5,
    "bn_momentum": 0.5,
    "logit_scale": 1 / 9,
    "label_smoothing": 0.2,
    "lr": 1.64,
    "bias_lr": 48 * 1.64,
    "momentum": 0.85,
    "weight_decay": 1.05 * 6.45e-4 * 1024 / 512,  # theirs is for a loss summed over 512 images
    "warmup": 0.23,
    "final_lr_ratio": 0.05,
    "ema_from": 96 / 605,  # after 2 epochs
    "ema_every": 5,
    "ema_decay": 0.95**5,
    "ema_warmup": 3.0,
    "tta": 2,
    "tta_share": 1.0,
}

_95: Hyp = {  # a wider net and a longer run
    "epochs": 28.0,  # a run that is a fifth shorter averages just under 95%
    "width": 96,  # half as wide again, in every group
    "translate": 3,  # more variety, as each image is seen more often
    "cutmix": 6,  # without it, a run this long learns its images by heart
    "label_smoothing": 0.2,  # it has the time to grow overconfident, too
    "muon_lr": 0.19,  # between two rates that validation could not tell apart
}

_96: Hyp = {  # airbench96's net, and a run that is longer again
    "epochs": 55.0,  # a run that is a quarter shorter averages just under 96%
    "width": 128,
    "widen_second": 3.0,  # the groups have 128, 384 and 512 channels
    "third_conv": True,
    "translate": 4,  # the longer the run, the more variety it needs
    "cutmix": 10,
    "label_smoothing": 0.2,  # this and the rate are those of `95`
    "muon_lr": 0.19,
}


class Recipe(NamedTuple):
    script: str  # a key of SCRIPTS
    changes: Hyp  # to that script's `hyp`
    target: float  # the accuracy that it aims at on CIFAR-10


RECIPES = {
    "speedy": Recipe("speedy", {}, 0.94),
    "hlb": Recipe("speedy", _HLB, 0.94),
    "fast": Recipe("fast", {}, 0.94),
    "95": Recipe("fast", _95, 0.95),
    "96": Recipe("fast", _96, 0.96),
}
