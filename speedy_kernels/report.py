"""What really ran in the calls of one accelerated net, and why anything was left out."""

import sys
from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar

from speedy_kernels.graphs import Pool, pool_of


class Report:
    """The stages are "graphs", "compile", and the families of `patterns.py`."""

    def __init__(self, architecture: Hashable) -> None:
        self.calls = 0
        self.stages = Counter[str]()  # in how many of those calls each one ran
        self.notes: list[str] = []
        self.has_given_up = False
        self.parts: list[set[str]] = []  # the stages of each graph of Dynamo's in the present call
        self._architecture = architecture

    @property
    def pool(self) -> Pool:
        return pool_of(self._architecture)

    def used(self, stage: str) -> bool:
        """Whether it ran in at least half of the calls."""
        return 2 * self.stages[stage] >= self.calls > 0

    def note(self, message: str) -> None:
        """It is printed once for an architecture, and not again for each run of a series."""
        if message not in self.notes:
            self.notes.append(message)
        if message not in self.pool.said:
            self.pool.said.add(message)
            print(message, file=sys.stderr)

    def give_up(self, cause: str) -> None:
        self.has_given_up = True
        self.note(f"From here the net runs as written: {cause}.")

    def end_call(self) -> None:
        parts, self.parts = self.parts, []
        stages = set[str]().union(*parts)
        if not all("graphs" in part for part in parts):
            stages.discard("graphs")
        self.stages.update(stages)
        if not parts:
            self.note("The net runs as written: Dynamo found nothing in it to trace.")


# Nets share their programs, so this is how a program learns whose call it serves.
CURRENT = ContextVar[Report]("report")
