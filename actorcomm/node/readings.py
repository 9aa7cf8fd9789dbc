"""The last figures that a rank has sent its node."""

import time
from collections import deque

import msgspec
from msgspec.structs import replace

from actorcomm.protocol.messages import Reading
from actorcomm.telemetry.figures import RankStats

WINDOW = 20  # readings, a second apart; with a trainer, also a step apart
STALE_S = 3.0  # without a reading, after which a rank counts as busy


class Readings:
    def __init__(self) -> None:
        self._window: deque[Reading] = deque(maxlen=WINDOW)
        self._newest: Reading | None = None
        self._came_at, self._is_whole = 0.0, True
        self._gpu_loads: deque[float] = deque(maxlen=WINDOW)

    def add(self, reading: Reading) -> None:
        if self._newest is not None and self._newest.view not in (0, reading.view):
            self._window.clear()  # What held the old members back says nothing of the new.
            self._is_whole = False
        last = self._window[-1] if self._window else None
        if last is None or reading.steps is None or reading.steps != last.steps:
            self._window.append(reading)
        self._newest, self._came_at = reading, time.monotonic()

    def total(self, pid: int) -> RankStats | None:
        """Since the rank connected. The machine's figures are of this moment."""
        from actorcomm.telemetry.machine import with_machine  # psutil would delay a job's start.

        if self._newest is None:
            return None
        figures = _figures(self._newest)
        if time.monotonic() - self._came_at > STALE_S:  # Whom a silent rank waits for is not known.
            figures = replace(figures, wait=None)
        return with_machine(figures, pid)

    def recent(self, total: RankStats) -> RankStats:
        """The sums over the window. A GPU's load is the mean of the last looks at it."""
        figures = total
        if len(self._window) == WINDOW or not self._is_whole:
            figures = total.since(_figures(self._window[0]))
        if total.training and not figures.training:  # A part of one step is no fair sample.
            figures = replace(figures, communication_seconds=None, collective_seconds=0.0)
        if (gpu := total.gpu) is not None and gpu.utilisation is not None:
            (loads := self._gpu_loads).append(gpu.utilisation)
            figures = replace(figures, gpu=replace(gpu, utilisation=sum(loads) / len(loads)))
        return figures


def _figures(reading: Reading) -> RankStats:
    return msgspec.convert(reading.figures, RankStats, str_keys=True)
