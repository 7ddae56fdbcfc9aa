"""The simulated time: the host queues work, and the GPU drains it."""

import collections

from lab.simulator.prices import LAUNCH, Work


class Timeline:
    def __init__(self) -> None:
        self.host = self.gpu = 0.0  # when each has done all that it was given
        self.log: list[Work] = []
        self.launches = 0
        self.captured: list[Work] | None = None  # the work of the graph that is being captured
        self._ends = collections.deque([0.0], maxlen=1024)  # of the launches that a driver queues

    def add(self, work: Work, launches: int | None = None) -> None:
        """By default, the host launches each of its kernels."""
        if self.captured is not None:
            self.captured.append(work)
            return
        launches = work.kernels if launches is None else launches
        self.log.append(work)
        self.launches += launches
        self.host = max(self.host, self._ends[0]) + launches * LAUNCH
        self.gpu = max(self.gpu, self.host) + work.seconds
        self._ends.extend([self.gpu] * launches)

    def wait(self) -> None:
        self.host = self.gpu = max(self.host, self.gpu)


def dearest(log: list[Work], count: int) -> list[tuple[str, float, int]]:
    """The kinds of operation that took the GPU longest, with their seconds and their kernels."""
    seconds: dict[str, float] = collections.defaultdict(float)
    kernels = collections.Counter[str]()
    for work in log:
        seconds[work.name] += work.seconds
        kernels[work.name] += work.kernels
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]
    return [(name, seconds[name], kernels[name]) for name in names]
