"""The seconds that a sweep trades accuracy against: measured on CUDA, simulated elsewhere."""

import statistics
from collections.abc import Sequence
from typing import Any

from speedy_cifar.lab import simulated
from speedy_cifar.lab.simulator import build
from speedy_cifar.messages import BadInput, say
from speedy_cifar.runs.device import choose_device, prepare
from speedy_cifar.runs.prediction import script_that_made, stored_settings
from speedy_cifar.runs.records import timed_on


def estimated(record: dict[str, Any], with_tta: bool = False) -> float:
    """The simulated A100's time for the run, on data of the sizes that it had."""
    examples = record["train_examples"], record["test_examples"]
    sizes = simulated.Sizes(*examples, tuple(record["image_shape"]), len(record["classes"]))
    script = script_that_made(record)
    found = simulated.estimate(script, stored_settings(record, script), sizes)
    return found["seconds" if with_tta else "train_seconds"]


class Seconds:
    def __init__(self, device: str, compile: bool, with_tta: bool) -> None:
        where, _ = choose_device(device, "auto")
        self.card = prepare(where) if where.type == "cuda" else None
        self.compile, self.with_tta = compile, with_tta
        self.label = "simulated A100 seconds"
        if self.card:
            self.label = f"seconds on {self.card}{', compiled' if compile else ''}"

    def of(self, record: dict[str, Any]) -> float:
        if not self.card:
            return estimated(record, self.with_tta)
        # A stored run is reused wherever it was made, but its time holds only there.
        if timed_on(record) != (ours := timed_on({"device": self.card, "compiled": self.compile})):
            problem = f"a stored run was timed on {timed_on(record)}, and not on {ours}"
            raise BadInput(f"{problem}; use a new --out or --storage")
        return record["train_seconds"] + (record["eval_seconds"] if self.with_tta else 0)

    def mean(self, records: Sequence[dict[str, Any]]) -> float | None:
        """Over the runs of one setting that did not diverge."""
        finished = [record for record in records if "diverged" not in record]
        distinct = finished if self.card else finished[:1]  # no seed changes an estimate
        return statistics.mean(map(self.of, distinct)) if distinct else None


def clock_for(device: str, compile: bool, with_tta: bool = False) -> Seconds | None:
    """None if there is neither a GPU nor the simulator."""
    seconds = Seconds(device, compile, with_tta)
    if not seconds.card and (obstacle := build.obstacle()):
        say(f"The cost is in PFLOP, and not seconds, as {obstacle}.")
        return None
    return seconds
