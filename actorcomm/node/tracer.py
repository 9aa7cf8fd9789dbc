"""Holds the trace events of a node's ranks, for the nodes that write them to files."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from actorcomm.protocol.messages import Member, Tracing
from actorcomm.telemetry.ring import Ring
from actorcomm.telemetry.trace import Batch, Chunk

LEASE_S = 10.0  # after a reader's last call
PARTING_S = 2.0  # for the readers to fetch the rest
MAX_READERS = 64
MAX_CLOSED_RINGS = 1024
MAX_OWED_BYTES = 64 << 20  # to one reader


@dataclass(slots=True)
class _Source:
    member: Member
    pid: int
    send: Callable[[Tracing], None]
    ring: Ring | None = None
    profile: str | None = None


@dataclass(slots=True)
class _Reader:
    wants_all: bool  # and not only the ranks that are in profile()
    due: float = 0.0
    owed: list[Chunk] = field(default_factory=list)
    owed_bytes: int = 0


class Tracer:
    """A rank records while it is in `profile()`, or a reader wants all ranks."""

    def __init__(self) -> None:
        self._sources: dict[Member, _Source] = {}
        self._closed: deque[tuple[_Source, Ring, float]] = deque(maxlen=MAX_CLOSED_RINGS)
        self._readers: dict[str, _Reader] = {}
        self._served = asyncio.Event()

    def attend(self, member: Member, pid: int, send: Callable[[Tracing], None]) -> None:
        """A rank has connected."""
        self.drop(member)
        source = self._sources[member] = _Source(member, pid, send)
        if self._switch(source):
            self.tell(member)

    def drop(self, member: Member) -> None:
        if (source := self._sources.pop(member, None)) is not None:
            self._close_ring(source)

    def mark(self, member: Member, pid: int, text: str) -> None:
        self._owe(Chunk(*member, pid, marks=[(time.monotonic(), text)]))

    def set_profile(self, member: Member, name: str | None) -> None:
        if (source := self._sources.get(member)) is not None:
            source.profile = name
            self._switch(source)

    def tell(self, member: Member, is_answer: bool = False, refusal: str | None = None) -> None:
        if (source := self._sources.get(member)) is not None:
            source.send(Tracing(source.ring.path if source.ring else None, is_answer, refusal))

    def serve(self, token: str, wants_all: bool, is_last: bool = False) -> Batch:
        """All that is new to the reader of that name."""
        began = time.monotonic()
        if token not in self._readers and len(self._readers) >= MAX_READERS:
            del self._readers[min(self._readers, key=lambda each: self._readers[each].due)]
        reader = self._readers.setdefault(token, _Reader(wants_all))
        reader.due = began + LEASE_S
        self._collect()
        chunks, reader.owed, reader.owed_bytes = reader.owed, [], 0
        if is_last:
            del self._readers[token]
        else:
            asyncio.get_running_loop().call_later(LEASE_S + 0.1, self._review)
        self._review()
        self._served.set()
        profiles = {source.profile for source in self._sources.values() if source.profile}
        return Batch(began, time.monotonic(), chunks, sorted(profiles))

    async def part(self) -> None:
        """Once its ranks have ended, a node stays until their last events have been fetched."""
        self._collect()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PARTING_S):
                while any(reader.owed for reader in self._readers.values()):
                    self._served.clear()
                    await self._served.wait()

    def _review(self) -> None:
        now = time.monotonic()
        self._readers = {token: each for token, each in self._readers.items() if each.due > now}
        while self._closed and self._closed[0][2] + LEASE_S < now:
            self._closed.popleft()
        for source in self._sources.values():
            if self._switch(source):
                self.tell(source.member)

    def _switch(self, source: _Source) -> bool:
        """Whether its ring has changed."""
        is_wanted = source.profile or any(each.wants_all for each in self._readers.values())
        if bool(is_wanted) == (source.ring is not None):
            return False
        self._close_ring(source)
        source.ring = Ring() if is_wanted else None
        return True

    def _close_ring(self, source: _Source) -> None:
        if source.ring is not None:
            self._closed.append((source, source.ring, time.monotonic()))
            asyncio.get_running_loop().call_later(LEASE_S + 0.1, self._review)

    def _collect(self) -> None:
        rings = [(source, ring) for source, ring, _ in self._closed]
        rings += [(source, source.ring) for source in self._sources.values() if source.ring]
        self._closed.clear()
        for source, ring in rings:
            if any(taken := ring.take()):
                self._owe(Chunk(*source.member, source.pid, *taken))

    def _owe(self, chunk: Chunk) -> None:
        for reader in self._readers.values():
            reader.owed_bytes += len(chunk.records)
            reader.owed.append(chunk if reader.owed_bytes <= MAX_OWED_BYTES else chunk.emptied())
