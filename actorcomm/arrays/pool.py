"""Reuses the memory of large results, because touching fresh pages costs more than a copy."""

import math
import time
import weakref
from collections import deque

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, DType

POOLED_FROM_BYTES = 128 * 1024  # Below this, malloc reuses memory by itself.
IDLE_LIMIT_BYTES = 1 << 30
IDLE_LIMIT_BLOCKS = 64
IDLE_LIMIT_S = 5.0


class BufferPool:
    """Hands out arrays, and takes one's memory back only when nothing refers to it any more.

    There is no lock, because memory comes back from the garbage collector, on any thread and at
    any moment. Each step is one atomic operation on a deque.
    """

    def __init__(self) -> None:
        self._idle: deque[tuple[Array, float]] = deque(maxlen=IDLE_LIMIT_BLOCKS)
        self._limit_bytes = IDLE_LIMIT_BYTES

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < POOLED_FROM_BYTES:
            return np.empty(shape, dtype)
        block = self._take(nbytes)
        # Every view of the lease keeps the lease alive, since its own base is not an array.
        lease = np.frombuffer(block.data, dtype)
        weakref.finalize(lease, self._give_back, block).atexit = False
        result: Array = lease.reshape(shape)
        return result

    def empty_beside(self, other: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        """On the same side of the bus."""
        return sides.empty(shape, dtype, True) if sides.on_gpu(other) else self.empty(shape, dtype)

    @property
    def idle_bytes(self) -> int:
        return sum(idle.nbytes for idle, _ in self._idle.copy())

    def limit_to(self, nbytes: int) -> None:
        """Of idle memory."""
        self._limit_bytes = nbytes
        self._trim()

    def release_idle(self, older_than_s: float = IDLE_LIMIT_S) -> None:
        deadline = time.monotonic() - older_than_s
        for _ in range(len(self._idle)):
            if (entry := self._pop()) is not None and entry[1] > deadline:
                self._idle.append(entry)

    def _take(self, nbytes: int) -> Array:
        for _ in range(len(self._idle)):
            if (entry := self._pop()) is not None:
                if entry[0].nbytes == nbytes:
                    return entry[0]
                self._idle.append(entry)
        return np.empty(nbytes, np.uint8)

    def _give_back(self, block: Array) -> None:
        self._idle.append((block, time.monotonic()))
        self._trim()

    def _trim(self) -> None:
        while self.idle_bytes > self._limit_bytes:
            self._pop()

    def _pop(self) -> tuple[Array, float] | None:
        try:
            return self._idle.popleft()
        except IndexError:
            return None
