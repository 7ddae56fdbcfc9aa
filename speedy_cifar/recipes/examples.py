"""Which images an epoch sees, and which way round."""

from collections.abc import Iterator

import torch
from torch import Tensor

from speedy_cifar.recipes.phases import phase_of
from speedy_cifar.scripts import Mixin


def hard_examples(errors: Tensor, count: int) -> Tensor:
    """Draw `count` images without replacement, each in proportion to its last error.

    Every image waits an exponential time at its own rate, and the first to arrive are taken. The
    0.02 brings the easiest back now and then, in case the net has forgotten them.
    """
    arrivals = torch.empty_like(errors).exponential_() / (errors + 0.02)
    return arrivals.topk(count, largest=False).indices


class FewerExamples(Mixin):
    """Later epochs see a fraction of the images, in smaller batches."""

    def start(self, seed: int) -> None:
        super().start(seed)
        # The probability that the net last gave to each image's label.
        self.beliefs = self.mean.new_zeros(len(self.data.train_labels))

    def errors(self) -> Tensor:
        """How wrong the net last was about each image, from 0 to 1."""
        enough = 1 - self.h["label_smoothing"] * (1 - 1 / len(self.data.classes))
        return 1 - (self.beliefs / enough).clamp(max=1)  # the smoothed label asks for no more

    def shuffle(self) -> Tensor:
        batch = phase_of(self, self.step).batch
        if batch == self.batch_size or not self.h["hard_examples"]:
            return super().shuffle()[:, :batch]
        ids = hard_examples(self.errors(), self.per_epoch * batch)  # the hardest come first
        return ids[torch.randperm(len(ids), device=self.device)].view(self.per_epoch, batch)

    def augment(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        images, self.last_targets = super().augment(ids)
        return images, self.last_targets

    def epoch(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for ids, logits, losses in super().epoch():
            self.beliefs[ids] = (logits.softmax(1) * self.last_targets).sum(1)
            yield ids, logits, losses


class AlternateMirror(Mixin):
    """Two showings of an image are then sure to cover both of its sides."""

    def start(self, seed: int) -> None:
        super().start(seed)
        self.flipped = super().flips(self.data.train_labels)

    def flips(self, ids: Tensor) -> Tensor:
        self.flipped[ids] = flipped = ~self.flipped[ids]
        return flipped
