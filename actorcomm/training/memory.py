"""How full this rank's memory is, and giving back what pools hold."""

import ctypes
import gc
import logging
import math
import os
from collections.abc import Mapping

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.pool import BufferPool
from actorcomm.telemetry.machine import host_pressure

log = logging.getLogger("actorcomm")

CHECK_INTERVAL_S = 5.0
TRIM_BYTES = 16 << 20
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)  # It is glibc's.


def utilisation(on_gpu: bool) -> float:
    """From 0 to 1. On the host it is of the tightest limit: the machine's, a cgroup's or ulimit."""
    if on_gpu:
        gpu = this_rank.require()
        with gpu.current():
            free, total = gpu.cupy.cuda.runtime.memGetInfo()
        return float(1 - free / total)
    return host_pressure(os.getpid())


def bytes_in(state: object) -> int:
    """Of the arrays and tensors in nested dicts, lists and tuples."""
    if isinstance(state, Mapping):
        state = [*state.values()]
    if isinstance(state, list | tuple):
        return sum(map(bytes_in, state))
    is_sparse = getattr(state, "is_sparse", False)
    return 0 if is_sparse else int(getattr(state, "nbytes", 0))


def release(pool: BufferPool) -> None:
    gc.collect()
    pool.release_idle(older_than_s=0)
    _trim_heap(0)
    if (gpu := this_rank.gpu) is not None:
        gpu.release_pools()


class Churn:
    """glibc seldom reuses the hole that a tensor leaves, so freed ones would stay resident."""

    def __init__(self, zero_stage: int, on_gpu: bool) -> None:
        """Pages that have been given back cost time when they are used again."""
        self._limit = math.inf if on_gpu else TRIM_BYTES * (4 if zero_stage == 1 else 1)
        self._nbytes = 0

    def count(self, freed_bytes: int) -> None:
        self._nbytes += freed_bytes
        if self._nbytes >= self._limit:
            self._nbytes = 0
            _trim_heap(0)


class Watch:
    """Looks between two steps, at most once in `CHECK_INTERVAL_S`."""

    def __init__(self, pool: BufferPool, release_above: float | None) -> None:
        self._pool, self._release_above = pool, release_above
        self._due = 0.0

    def look(self, on_gpu: bool) -> None:
        if self._release_above is None or (now := this_thread.platform.now()) < self._due:
            return
        self._due = now + CHECK_INTERVAL_S
        if (share := utilisation(on_gpu)) > self._release_above:
            log.info("releasing pooled memory, since %.0f%% is in use", 100 * share)
            release(self._pool)
