"""Scoring a run's answers, and telling whether the run failed."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speedy_cifar.hyperparameters import learning_rates
from speedy_cifar.messages import Diverged


class ImageScores(NamedTuple):
    """All that is kept of each image's logits, since a table of images by classes can be huge."""

    confidences: Tensor
    right: Tensor
    losses: Tensor  # unsmoothed

    @staticmethod
    def of(pieces: Iterable[Tensor], labels: Tensor) -> "ImageScores":
        columns, done = [], 0
        for logits in pieces:
            truth, done = labels[done : done + len(logits)], done + len(logits)
            losses = F.cross_entropy(logits, truth, reduction="none")
            columns.append((logits.softmax(1).amax(1), logits.argmax(1) == truth, losses))
        return ImageScores(*map(torch.cat, zip(*columns, strict=True)))

    @property
    def loss(self) -> float:
        return finite(self.losses.mean().item())

    @property
    def accuracy(self) -> float:
        return int(self.right.sum()) / len(self.right)


def finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise Diverged(f"the loss became {loss}; lower the learning rates, or try --precision fp32")
    return loss


def tempered_loss(logits: Tensor, labels: Tensor) -> float:
    """The loss at its best temperature, so that label smoothing's low confidence costs nothing."""
    low, high = -4.0, 4.0  # the log of the logits' factor; the loss has one minimum along it

    def loss_at(power: float) -> float:
        return F.cross_entropy(logits * math.exp(power), labels).item()

    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if loss_at(middle) < loss_at(middle + 1e-2) else (middle, high)
    return loss_at(high)


def failure(labels: Tensor, record: dict[str, Any]) -> tuple[str | None, str | None]:
    """Numbers can stay finite and still mean nothing. This gives how, and any note for the user."""
    loss = record["test_loss"]
    rate = learning_rates(record["hyp"])
    if "make_optimizer" in record["own"]:
        rate = "your optimizer's rate"
    elif "make_model" in record["own"]:
        rate += " (they suit the stock net; make_optimizer gives yours its own)"
    # Such a run only tries the code out, and BatchNorm's statistics still lag.
    brief_run = record["steps"] < 20
    even_guess = math.log(len(record["classes"]))
    if loss > even_guess * (100 if brief_run else 10):
        note = f"This run blew up: its {record['split']} loss is {loss:.3g}. Lower {rate}."
        return "blew up", note
    guess = int(labels.bincount().max()) / len(labels)  # what the commonest class alone scores
    luck = 2 * math.sqrt(guess * (1 - guess) / len(labels))
    if record["accuracy"] > guess + luck or record["accuracy"] == 1:
        return None, None
    problem = f"it scores {record['accuracy']:.1%}, and a constant guess {guess:.1%}"
    note = f"This run learnt nothing: {problem}. Lower {rate}, or train for longer."
    if record["accuracy"] + luck > guess + 0.1:  # it may as well have gained ten points
        too_few = f"The {record['split']} set, of {len(labels):,}, is too small to tell"
        note = f"{too_few} whether this run learnt: {problem}."
    return "no better than chance", None if brief_run else note
