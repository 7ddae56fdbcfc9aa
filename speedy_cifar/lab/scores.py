"""Each training image's scores, from the logits of many runs. NumPy in, NumPy out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.special import softmax

Array = np.ndarray[Any, Any]


def image_scores(runs: Iterable[Mapping[str, Array]], labels: Array) -> dict[str, Array]:
    """Each run has `seen` (N,) and `train_logits` (N, classes). Only one is in memory at a time.

    difficulty: 1 less the mean probability of the image's label.
    suspicion: the log of how many times likelier than the label the best other class, `rival`, is.
    memorisation: how much more often the label is the answer when the run trained on the image
    (Feldman and Zhang); NaN unless some runs did and some did not.
    """
    rows = np.arange(len(labels))
    # The first axis of each is: runs that did not train on the image, and runs that did.
    counts, right = np.zeros((2, 2, len(labels)))
    beliefs: Any = 0.0  # (2, N, classes), summed
    for run in runs:
        seen, logits = run["seen"], run["train_logits"]
        sides = np.stack([~seen, seen])
        counts += sides
        right += sides & (logits.argmax(1) == labels)
        beliefs = beliefs + sides[:, :, None] * softmax(logits, axis=1)
    # A net can learn any label by heart, so ask the runs that never saw the image, if any.
    side = (counts[0] == 0).astype(int)
    belief = beliefs[side, rows] / counts[side, rows, None]  # (N, classes)
    in_label = belief[rows, labels]
    belief[rows, labels] = -1
    with np.errstate(invalid="ignore"):
        unseen_rate, seen_rate = right / counts
    return {
        "difficulty": 1 - in_label,
        "suspicion": np.log(belief.max(1) + 1e-12) - np.log(in_label + 1e-12),
        "rival": belief.argmax(1),
        "memorisation": seen_rate - unseen_rate,
        "times_seen": counts[1].astype(int),
    }


def top(scores: Array, count: int) -> Array:
    """The places of the highest scores, highest first. NaN comes last."""
    return np.argsort(-scores, kind="stable")[:count]
