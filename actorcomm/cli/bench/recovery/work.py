"""The step that every library takes, and the record that its ranks keep of their commits."""

import json
import os
import sys
import time
from typing import NamedTuple, Self

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.work import PERIOD

# Its size divides a page's, so a kill cannot tear one.
COMMIT = np.dtype(
    [
        ("at", "f8"),
        ("pid", "i8"),
        ("host", "i4"),
        ("seat", "i4"),
        ("contributors", "i4"),
        ("is_right", "i4"),
    ]
)
COMMITS = "commits"


class Brief(NamedTuple):
    """What a rank is told, as its last argument."""

    folder: str
    nbytes: int
    seats: int
    timeout: float
    benchmark_pid: int
    transport: str = "auto"
    host: int = 0
    address: str = ""  # of its host
    coordinator: str = ""  # HOST:PORT of a peer's server

    @property
    def is_wanted(self) -> bool:
        """Even a benchmark that is killed leaves nothing running."""
        try:
            os.kill(self.benchmark_pid, 0)
        except OSError:
            return False
        return True

    def __str__(self) -> str:
        return json.dumps(self)

    @classmethod
    def given(cls) -> Self:
        return cls(*json.loads(sys.argv[-1]))


class Work:
    """An input differs by seat, position and step. Its tail shows in the sum who took part."""

    def __init__(self, brief: Brief, seat: int) -> None:
        self._brief, self._seat = brief, seat
        size = max(brief.nbytes // 4, brief.seats + 1)
        self._pattern = np.resize(np.arange(PERIOD, dtype=np.float32), size - brief.seats)
        self.x, self.weights = np.zeros((2, size), np.float32)
        self._commits = os.open(f"{brief.folder}/{COMMITS}", os.O_WRONLY | os.O_APPEND)

    def fill(self, step: int) -> Array:
        body, tail = np.split(self.x, [self._pattern.size])
        np.add(self._pattern, step % PERIOD + self._seat, out=body)
        tail[:] = np.arange(tail.size) == self._seat
        return self.x

    def commit(self, step: int) -> None:
        """`x` holds the step's sum."""
        body, tail = np.split(self.x, [self._pattern.size])
        seats = np.flatnonzero(tail == 1)
        expected = self._pattern * seats.size + int((seats + step % PERIOD).sum())
        is_right = self._seat in seats and np.array_equal(body, expected)
        self.weights += self.x
        fields = time.monotonic(), os.getpid(), self._brief.host, self._seat, seats.size, is_right
        os.write(self._commits, np.array(fields, COMMIT).tobytes())
