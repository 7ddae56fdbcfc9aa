"""hlb-CIFAR10 v0.5.0's recipe, written apart from main.py and in the original's own units.

`--recipe hlb` must equal it after every step.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

hyp: dict[str, Any] = {
    # Data
    "epochs": 12.6,  # passes over the training set; fractions count
    "batch_size": 1024,  # large enough to fill an A100
    "translate": 2,  # crops shift by up to this many pixels
    "cutmix": 3,  # side of the square that is pasted in from another image
    "cutmix_epochs": 5,  # CutMix waits for the last epochs, when the net starts to overfit
    # Network
    "width": 64,  # channels of the first group; the others have 4 and 8 times as many
    "whiten_eps": 0.01,  # keeps the weakest patterns, mostly noise, from being blown up
    "bn_momentum": 0.5,  # high, because the weights move fast
    "logit_scale": 1 / 9,  # small logits keep the first steps calm
    # Optimisation
    "label_smoothing": 0.2,  # stops easy images from pushing their logits ever further
    "loss_scale": 512,  # the rates are tuned for a loss that is summed over this many images
    "lr": 1.64 / 512,  # the peak rate for weights
    "bias_lr": 48 * 1.64 / 512,  # biases set how sparse the activations are, and must move far
    "momentum": 0.85,  # Nesterov's; a short memory, for a short run
    "weight_decay": 1.05 * 6.45e-4 * 1.64 / 512,  # shrinkage for each image seen at the peak rate
    "warmup": 0.23,  # share of the run in which the rate climbs to its peak
    "final_lr_ratio": 0.05,  # the last rate over the peak; averaging does the rest of the settling
    "ema_epochs": 10.6,  # the average runs for this many last epochs
    "ema_every": 5,  # steps between blends, for the net to get ahead of its average
    "ema_decay": 0.95**5,  # the average's share in the last blend; it is less before that
}

DEVICE, HALF = "cpu", False

# ---- Augmentation: each function changes a whole batch (B, 3, 32, 32) on the device --------------


def crop(images: Tensor) -> Tensor:
    """Shift each image by a few pixels, over a reflected border."""
    reach = hyp["translate"]
    padded = F.pad(images, (reach,) * 4, mode="reflect")
    crops = padded.unfold(2, 32, 1).unfold(3, 32, 1)  # (B, 3, 5, 5, 32, 32): a view of them all
    top, left = torch.randint(2 * reach + 1, (2, len(images)), device=DEVICE)
    return crops[torch.arange(len(images), device=DEVICE), :, top, left]


def mirror(images: Tensor) -> Tensor:
    """Flip half of the images, left to right."""
    chosen = torch.rand(len(images), 1, 1, 1, device=DEVICE) < 0.5
    return torch.where(chosen, images.flip(3), images)


def cutmix(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Paste in a square from the image before, with as much of its label as the square covers."""
    side = hyp["cutmix"]
    top, left = torch.randint(32 - side + 1, (2, len(images), 1, 1, 1), device=DEVICE)
    x = torch.arange(32, device=DEVICE)
    y = x[:, None]
    square = (top <= y) & (y < top + side) & (left <= x) & (x < left + side)  # (B, 1, 32, 32)
    images = torch.where(square, images.roll(1, 0), images)
    return images, targets.lerp(targets.roll(1, 0), (side / 32) ** 2)


def batches(images: Tensor, labels: Tensor, size: int, epoch: int) -> Iterator[tuple[Tensor, ...]]:
    """One epoch of augmented images and soft labels (B, 10), in a random order."""
    for ids in torch.randperm(len(images), device=DEVICE).split(size):
        x = mirror(crop(images[ids]))
        targets = F.one_hot(labels[ids], 10).float()
        if epoch >= hyp["epochs"] - hyp["cutmix_epochs"]:
            x, targets = cutmix(x, targets)
        yield x, targets


# ---- The network ---------------------------------------------------------------------------------


def whitening(images: Tensor) -> nn.Conv2d:
    """A frozen 2x2 convolution whose 12 outputs are uncorrelated, and of about unit variance.

    Neighbouring pixels are nearly equal, so a few patterns hold almost all of a patch's variance,
    and gradient descent would crawl along the rest. This layer turns each up to the same volume.
    """
    covariance = images.new_zeros(12, 12)  # the images are normalised, so their mean is 0
    for part in images.split(500):  # all the patches at once would take gigabytes
        windows = part.unfold(2, 2, 1).unfold(3, 2, 1)  # (n, 3, 31, 31, 2, 2)
        patches = windows.permute(0, 1, 4, 5, 2, 3).reshape(len(part), 12, 31 * 31)
        covariance += (patches @ patches.mT).sum(0) / (31 * 31 * len(images))
    variances, patterns = torch.linalg.eigh(covariance)  # a pattern is a column
    filters = patterns / (variances + hyp["whiten_eps"]).sqrt()
    layer = nn.Conv2d(3, 12, 2, bias=False)
    layer.weight = nn.Parameter(filters.T.reshape(12, 3, 2, 2), requires_grad=False)
    return layer


def batch_norm(channels: int) -> nn.BatchNorm2d:
    """Only its bias learns: the next layer can do any scaling."""
    layer = nn.BatchNorm2d(channels, eps=1e-12, momentum=hyp["bn_momentum"])
    layer.weight.requires_grad = False
    return layer


class Group(nn.Module):
    """Convolve and halve the map; then convolve again, and add that as a correction."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm1 = batch_norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = batch_norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x), 2)  # pooling first leaves BatchNorm a quarter of the work
        x = F.gelu(self.norm1(x))
        return x + F.gelu(self.norm2(self.conv2(x)))


class Net(nn.Module):
    def __init__(self, training_images: Tensor) -> None:
        super().__init__()
        width = hyp["width"]
        self.body = nn.Sequential(
            whitening(training_images),  # (B, 12, 31, 31)
            nn.Conv2d(12, width // 2, 1, bias=False),  # (B, 32, 31, 31)
            nn.GELU(),
            Group(width // 2, width),  # (B, 64, 15, 15)
            Group(width, 4 * width),  # (B, 256, 7, 7)
            Group(4 * width, 8 * width),  # (B, 512, 3, 3)
        )
        self.head = nn.Linear(8 * width, 10, bias=False)
        self.to(DEVICE).to(memory_format=torch.channels_last)  # the layout that tensor cores read

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.float16, enabled=HALF):  # the weights stay fp32
            maps = self.body(images)
        maps = maps.permute(0, 2, 3, 1).flatten(1, 2)  # (B, 9, 512), as it lies in memory
        features = maps.max(1).values  # (B, 512): is each feature anywhere in the image?
        return self.head(features.type_as(images)) * hyp["logit_scale"]


# ---- Training ------------------------------------------------------------------------------------


def make_sgd(net: Net, batch_size: int) -> torch.optim.SGD:
    weights = [p for p in net.parameters() if p.requires_grad and p.ndim > 1]
    biases = [p for p in net.parameters() if p.requires_grad and p.ndim == 1]
    shrink = hyp["weight_decay"] * batch_size
    # PyTorch multiplies the decay by the rate; dividing first makes both groups shrink alike.
    groups = [
        {"params": weights, "lr": hyp["lr"], "weight_decay": shrink / hyp["lr"]},
        {"params": biases, "lr": hyp["bias_lr"], "weight_decay": shrink / hyp["bias_lr"]},
    ]
    return torch.optim.SGD(groups, momentum=hyp["momentum"], nesterov=True)


def one_cycle(progress: float) -> float:
    """The rate, as a share of its peak: straight up, then straight down."""
    return float(np.interp(progress, [0, hyp["warmup"], 1], [0, 1, hyp["final_lr_ratio"]]))


def lookahead(net: Net, average: dict[str, Tensor], decay: float) -> None:
    """Blend the net into its running average (EMA), then restart the net from that average."""
    for name, live in net.state_dict().items():  # BatchNorm's statistics too
        if live.is_floating_point():
            average[name] = live.lerp(average.get(name, live), decay)
            live.copy_(average[name])


def train(net: Net, images: Tensor, labels: Tensor) -> None:
    batch_size = min(hyp["batch_size"], len(images))
    per_epoch = len(images) // batch_size  # a short last batch is dropped
    total = round(hyp["epochs"] * per_epoch)
    ema_start = round((hyp["epochs"] - hyp["ema_epochs"]) * per_epoch)
    sgd = make_sgd(net, batch_size)
    schedule = LambdaLR(sgd, lambda step: one_cycle(step / total))
    average: dict[str, Tensor] = {}

    for epoch, first in enumerate(range(0, total, per_epoch)):
        steps = range(first, min(first + per_epoch, total))
        loader = batches(images, labels, batch_size, epoch)
        losses = []
        for step, (x, targets) in zip(steps, loader, strict=False):
            loss = F.cross_entropy(net(x), targets, label_smoothing=hyp["label_smoothing"])
            net.zero_grad()
            (loss * hyp["loss_scale"]).backward()  # this also keeps fp16 gradients from vanishing
            sgd.step()
            schedule.step()

            done = step + 1
            if done > ema_start and (done % hyp["ema_every"] == 0 or done == total):
                lookahead(net, average, hyp["ema_decay"] * (done / total) ** 3)
            losses.append(loss.detach())  # reading it here would make every step wait for the GPU
        print(f"epoch {epoch + 1:2}  loss {torch.stack(losses).mean():.4f}", flush=True)


@torch.no_grad()
def predict(net: Net, images: Tensor) -> Tensor:
    """Logits (N, 10), with test-time augmentation: the mean over an image and its mirror."""
    net.eval()
    logits = torch.cat([(net(x) + net(x.flip(3))) / 2 for x in images.split(hyp["batch_size"])])
    net.train()  # so that it is safe to call this during training
    return logits
