"""What a node keeps for its ranks until a view retires: memfds, and ends of connections."""

import socket
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from actorcomm.transports.memory import MemoryFile

LASTING = -1  # In place of a view's number: kept for the whole session.
MAX_QUEUED_ENDS = 16_384
OVERLAPPING_SESSIONS = 2
FULL = (
    f"it holds {MAX_QUEUED_ENDS} connections that no rank has taken; run fewer ranks on each node"
)


class Key(NamedTuple):
    session: int
    view: int
    name: str


class End(NamedTuple):
    socket: socket.socket
    label: str


# Passes an end on to a rank, or returns False if that rank no longer wants it.
Taker = Callable[[End], bool]


class Depot:
    """Matches ends with takers, each in the order of arrival. It owns the ends that it is given."""

    def __init__(self) -> None:
        self.files: dict[Key, MemoryFile] = {}
        self._ends: defaultdict[Key, deque[End]] = defaultdict(deque)
        self._takers: defaultdict[Key, deque[Taker]] = defaultdict(deque)
        self._queued = 0
        self._last_retired: dict[int, int] = {}  # the view, by session
        self._oldest_session = 0
        self._closed = False

    @property
    def is_full(self) -> bool:
        return self._queued >= MAX_QUEUED_ENDS

    def is_retired(self, key: Key) -> bool:
        if self._closed or key.session < self._oldest_session:
            return True
        return key.view != LASTING and key.view <= self._last_retired.get(key.session, -1)

    def put(self, key: Key, end: End, *, first: bool = False) -> None:
        if self.is_retired(key):
            end.socket.close()
            return
        ends = self._ends[key]
        ends.insert(0 if first else len(ends), end)
        self._queued += 1
        self._match(key)

    def wait(self, key: Key, taker: Taker) -> None:
        self._takers[key].append(taker)
        self._match(key)

    def withdraw(self, key: Key, taker: Taker) -> None:
        if taker in self._takers.get(key, ()):
            self._takers[key].remove(taker)
            if not self._takers[key]:
                del self._takers[key]

    def retire(self, session: int, view: int) -> None:
        # Nobody says when a session has finished, but a view of a much later one proves it.
        self._oldest_session = max(self._oldest_session, session - OVERLAPPING_SESSIONS + 1)
        self._last_retired[session] = max(view, self._last_retired.get(session, view))
        for finished in [number for number in self._last_retired if number < self._oldest_session]:
            del self._last_retired[finished]
        self._sweep()

    def close(self) -> None:
        self._closed = True
        self._sweep()

    def _match(self, key: Key) -> None:
        ends, takers = self._ends[key], self._takers[key]
        while ends and takers:
            if takers.popleft()(ends[0]):
                ends.popleft().socket.close()
                self._queued -= 1
        if not ends:
            del self._ends[key]
        if not takers:
            del self._takers[key]

    def _sweep(self) -> None:
        self.files = {key: file for key, file in self.files.items() if not self.is_retired(key)}
        for key in list(filter(self.is_retired, self._ends)):
            for end in self._ends.pop(key):
                end.socket.close()
                self._queued -= 1
