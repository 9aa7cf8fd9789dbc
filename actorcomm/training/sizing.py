"""The largest micro-batch that this rank takes. Pure, and no other rank needs to know."""

import statistics

from actorcomm.training.tuning import Tuning

START, STRIDE = 32, 8
TOLERANCE = 0.05  # of the utilisation, and of the time


class Sizer:
    """`limit` is None while there is none. Its methods return the decision, if they made one."""

    def __init__(self, tuning: Tuning | None) -> None:
        self.limit: int | None = None
        self._tuning = tuning if tuning is not None and tuning.micro_batch else None
        self._least, self._most = 1, 0
        if tuning is not None and tuning.micro_batch:
            self._least, self._most = tuning.micro_batch
            self.limit = min(max(START, self._least), self._most)
        self._costs: list[float] = []  # seconds for a sample, in each step at this size
        self._grown_from: tuple[int, float] | None = None  # the size before, and its cost

    @property
    def wants_memory(self) -> bool:
        """Whether the coming step's `record` needs the utilisation."""
        return self._tuning is not None and len(self._costs) + 1 >= self._tuning.every

    def back_off(self, failed: int) -> str:
        """Even below the bounds, since the rank would die otherwise."""
        self.limit = -(-failed // 2)
        self._most = max(self.limit, min(self._most, failed - STRIDE))
        self._costs, self._grown_from = [], None
        return f"ran out of memory on {failed} samples, and now takes {self.limit} at a time"

    def record(self, samples: int, seconds: float, utilisation: float) -> str | None:
        if self._tuning is None or self.limit is None or not samples:
            return None
        self._costs.append(seconds / samples)
        if len(self._costs) < self._tuning.every:
            return None
        size, cost, grown_from = self.limit, statistics.median(self._costs), self._grown_from
        self._costs, self._grown_from = [], None
        why = f"{utilisation:.0%} of the memory is in use"
        if utilisation > self._tuning.utilisation + TOLERANCE:
            self.limit = min(size, max(self._least, size - STRIDE))
        elif grown_from is not None and cost > (1 + TOLERANCE) * grown_from[1]:
            self.limit = self._most = grown_from[0]
            why = f"a sample took {cost / grown_from[1] - 1:.0%} longer"
        elif utilisation < self._tuning.utilisation - TOLERANCE and size < min(samples, self._most):
            self.limit, self._grown_from = min(size + STRIDE, self._most), (size, cost)
        return None if self.limit == size else f"micro-batch {size} -> {self.limit}, since {why}"
