"""The seconds that a search trades accuracy against: measured on CUDA, estimated elsewhere."""

import statistics
from collections.abc import Sequence
from typing import Any

import main
from lab import cost


def estimated(record: dict[str, Any], fused: bool = True) -> float:
    """An A100's time for the run, on data of the sizes that it had."""
    examples = record["train_examples"], record["test_examples"]
    sizes = cost.Sizes(*examples, record["image_shape"], len(record["classes"]))
    h = main.stored_settings(record["hyp"])
    return cost.estimate(h | {"fused": h["fused"] and fused}, sizes)


class Seconds:
    def __init__(self, device: str, compile: bool) -> None:
        where, _ = main.choose_device(device, "auto")
        self.card = main.prepare(where) if where.type == "cuda" else None
        self.compile = compile
        self.fused = True  # whether an estimate counts the fused kernels
        self.label = "estimated A100 seconds"
        if self.card:
            self.label = f"seconds on {self.card}{', compiled' if compile else ''}"

    def of(self, record: dict[str, Any]) -> float:
        timed = "device compile_seconds train_seconds"
        sized = "hyp train_examples test_examples image_shape classes"
        try:
            main._check_record(record, timed if self.card else sized)
        except ValueError as error:
            raise main.BadInput(f"a stored run has no time ({error}); use a new --out") from error
        if not self.card:
            return estimated(record, self.fused)
        # A stored run is reused wherever it was made, but its time holds only there.
        asked_to_compile = record["compile_seconds"] > 0  # `compiled` is false if that failed
        if (record["device"], asked_to_compile) != (self.card, self.compile):
            how = f"on {record['device']} {'with' if asked_to_compile else 'without'} --compile"
            raise main.BadInput(f"a stored run was timed {how}; use a new --out or --storage")
        return record["train_seconds"]

    def mean(self, records: Sequence[dict[str, Any]]) -> float | None:
        """Over the runs of one setting that did not diverge."""
        finished = [record for record in records if "diverged" not in record]
        distinct = finished if self.card else finished[:1]  # no seed changes an estimate
        return statistics.mean(map(self.of, distinct)) if distinct else None
