"""Counts a rank's operations, its waits and its links. Any thread may use it, without a lock.

CPython changes threads only at calls and at the ends of loops, so no `+=` here is cut in two.
"""

import contextlib
import functools
import re
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from actorcomm.telemetry.counts import LinkStats, Traffic, add_up
from actorcomm.telemetry.figures import Recovery, Saved
from actorcomm.telemetry.history import History
from actorcomm.telemetry.ring import Kind, Ring

MAX_SIGNATURES = 4096
MAX_RECOVERIES = 100
OWN_OPERATIONS = "control"  # those of a trainer, which no call of the user's stands for
MESSAGES = ("send", "recv")

_CALL = re.compile(r"[\w.]+(?=\()")


class Met(Protocol):
    @property
    def met_ns(self) -> int: ...


class _Cell:
    __slots__ = ("bytes", "count", "seconds")

    def __init__(self) -> None:
        self.count, self.bytes, self.seconds = 0, 0, 0.0


class Meter:
    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.ring: Ring | None = None  # while a trace is taken
        self.history = History()
        self.lost_s = 0.0
        self.work_s = 0.0  # of all its trainers
        self.failures = self.replacements = 0
        self.recoveries: deque[Recovery] = deque(maxlen=MAX_RECOVERIES)
        self.checkpoint: Saved | None = None
        self.waiters = 0
        self.sees_waits = True  # False once the program may wait where we cannot see it
        self._met_at: float | None = None
        self._exposed_s = self._waits_since = self._meeting_s = 0.0
        self._cells: dict[tuple[str, str], _Cell] = {}  # by operation and algorithm
        self._links: dict[tuple[int, bool], array[int]] = {}

    def count(self, signature: str, algorithm: str, nbytes: int, seconds: float) -> None:
        if self._met_at is None:
            self._meet(signature, seconds)
        cell = self._cell(signature, algorithm)
        cell.count += 1
        cell.bytes += nbytes
        cell.seconds += seconds

    def direct_counter(
        self, signature: str, algorithm: str, nbytes: int, transport: Met
    ) -> Callable[[float], None]:
        """Counts such an operation that has just ended in the caller's thread, given its start."""
        cell, now = self._cell(signature, algorithm), self.now

        def count(began: float) -> None:
            if self.ring is not None:
                self.trace_exchange(began, transport.met_ns)
                self.span(Kind.OPERATION, signature, began)
            seconds = now() - began
            self._exposed_s += seconds
            if self._met_at is None:
                self._meet(signature, seconds)
            cell.count += 1
            cell.bytes += nbytes
            cell.seconds += seconds

        return count

    def link_counters(self, peer: int, is_tcp: bool) -> "array[int]":
        """For `Link.count_into`."""
        return self._links.setdefault((peer, is_tcp), array("q", [0] * 4))

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Around the program's wait for an operation. Waits that overlap count once."""
        began = self.now()
        if not self.waiters:
            self._waits_since = began
        self.waiters += 1
        try:
            yield
        finally:
            self.waiters -= 1
            if not self.waiters:
                self._exposed_s += self.now() - self._waits_since
            self.span(Kind.BLOCKED, "blocked", began)

    def count_attempt(self, began: float) -> None:
        """The caller's own time in an operation that it now leaves to the communicator."""
        self._exposed_s += self.now() - began

    def trace_exchange(self, began: float, met_ns: int) -> None:
        ended = self.now()
        met = min(max(began, met_ns / 1e9), ended) if met_ns else ended
        if began < met:
            self.span(Kind.WAIT, "wait", began, met)
        if met < ended:
            self.span(Kind.WIRE, "wire", met, ended)

    def note_recovery(
        self, view: int, lost: Mapping[int, str], joined: Mapping[int, bool], seconds: float
    ) -> None:
        """`joined` says of each newcomer whether it is a replacement."""
        self.replacements += sum(joined.values())
        self.lost_s += seconds
        self.recoveries.append(Recovery(time.time(), view, dict(lost), tuple(joined), seconds))
        self.span(Kind.RECOVERY, "recovery", self.now() - seconds)

    def note_checkpoint(self, step: int) -> None:
        self.checkpoint = Saved(step, time.time())

    def span(self, kind: Kind, name: str, began: float, ended: float | None = None) -> None:
        if (ring := self.ring) is not None:
            ring.add(kind, name, began, self.now() if ended is None else ended)

    # Reading.

    def seconds_at(self, now: float) -> float:
        return 0.0 if self._met_at is None else now - self._met_at

    def exposed_at(self, now: float) -> float:
        """The seconds for which the program has been blocked in operations."""
        if self._met_at is None:
            return 0.0
        return self._exposed_s + (max(0.0, now - self._waits_since) if self.waiters else 0.0)

    def collective_seconds(self) -> float:
        """Since the ranks have met."""
        cells = [cell for key, cell in [*self._cells.items()] if key[0] not in MESSAGES]
        return max(0.0, sum(cell.seconds for cell in cells) - self._meeting_s)

    def traffic(self) -> tuple[dict[str, Traffic], dict[str, Traffic]]:
        """By operation, and by algorithm."""
        cells = [(key, Traffic(c.count, c.bytes, c.seconds)) for key, c in [*self._cells.items()]]
        cells = [(key, each) for key, each in cells if each.count]
        by_algorithm = add_up((key[1], each) for key, each in cells if key[1])
        return add_up((key[0], each) for key, each in cells), by_algorithm

    def links(self) -> dict[int, LinkStats]:
        return add_up(
            (peer, LinkStats("tcp" if is_tcp else "shm", sent, received, pieces, arriving_ns / 1e9))
            for (peer, is_tcp), (sent, received, pieces, arriving_ns) in sorted(self._links.items())
        )

    def sample(self) -> None:
        if self.history.is_due(seconds := self.seconds_at(self.now())):
            cells = [*self._cells.values()]
            count, size = sum(each.count for each in cells), sum(each.bytes for each in cells)
            self.history.add(seconds, count, size)

    def _meet(self, signature: str, seconds: float) -> None:
        """The first wait is for the others' start, and says nothing."""
        self._met_at = self._waits_since = self.now()
        self._exposed_s = 0.0
        self._meeting_s = 0.0 if _operation_of(signature) in MESSAGES else seconds

    def _cell(self, signature: str, algorithm: str) -> _Cell:
        key = _operation_of(signature), algorithm
        return self._cells.get(key) or self._cells.setdefault(key, _Cell())


@functools.lru_cache(MAX_SIGNATURES)
def _operation_of(signature: str) -> str:
    return call[0] if (call := _CALL.match(signature)) else OWN_OPERATIONS
