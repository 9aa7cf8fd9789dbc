"""The last samples of some running totals."""

import time
from collections import deque

from actorcomm.telemetry.figures import Sample

INTERVAL_S = 1.0
MAX_SAMPLES = 1000


class History:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._totals: tuple[float, int, float] = (0.0, 0, 0.0)

    def is_due(self, seconds: float) -> bool:
        return seconds - self._totals[0] >= INTERVAL_S

    def add(self, seconds: float, count: int, size: float) -> None:
        before, self._totals = self._totals, (seconds, count, size)
        grown = seconds - before[0], count - before[1], size - before[2]
        self._samples.append(Sample(time.time(), *grown))

    def last(self, count: int = MAX_SAMPLES) -> tuple[Sample, ...]:
        return tuple(self._samples)[-count:]
