"""Holds the trace events of a node's ranks, for the nodes that write them to files."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from actorcomm.protocol.messages import Member, Tracing
from actorcomm.telemetry.ring import Ring
from actorcomm.telemetry.trace import Batch, Chunk

LEASE_S = 10.0  # after a reader's last call
PARTING_S = 2.0  # for the readers to fetch the rest
MAX_READERS = 64
MAX_OWED_BYTES = 64 << 20  # to one reader

log = logging.getLogger("actorcomm")


@dataclass(slots=True)
class _Source:
    member: Member
    pid: int
    send: Callable[[Tracing], None]
    ring: Ring | None = None
    profile: str | None = None
    has_failed: bool = False


@dataclass(slots=True)
class _Reader:
    wants_all: bool  # and not only the ranks that are in profile()
    due: float = 0.0
    owed: list[Chunk] = field(default_factory=list)
    owed_bytes: int = 0
    is_receiving: bool = False  # Only its next call proves that an answer has arrived.

    def owe(self, chunk: Chunk) -> None:
        self.owed_bytes += len(chunk.records)
        self.owed.append(chunk if self.owed_bytes <= MAX_OWED_BYTES else chunk.emptied())


class Tracer:
    """A rank records while it is in `profile()`, or a reader wants all ranks."""

    def __init__(self) -> None:
        self._sources: dict[Member, _Source] = {}
        self._unclaimed: _Reader | None = None  # A short profile() ends before its reader calls.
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
            self._collect_from(source)

    def mark(self, member: Member, pid: int, text: str) -> None:
        for reader in self._readers.values():
            reader.owe(Chunk(*member, pid, marks=[(time.monotonic(), text)]))

    def set_profile(self, member: Member, name: str | None) -> None:
        if (source := self._sources.get(member)) is not None:
            self._collect_from(source)
            source.profile = name
            self._switch(source)

    def tell(self, member: Member, is_answer: bool = False, refusal: str | None = None) -> None:
        if (source := self._sources.get(member)) is not None:
            source.send(Tracing(source.ring.address if source.ring else None, is_answer, refusal))

    def serve(self, token: str, wants_all: bool, is_last: bool = False) -> Batch:
        """All that is new to the reader of that name."""
        began = time.monotonic()
        if token not in self._readers and len(self._readers) >= MAX_READERS:
            del self._readers[min(self._readers, key=lambda each: self._readers[each].due)]
        if token not in self._readers and not wants_all and self._unclaimed is not None:
            self._readers[token], self._unclaimed = self._unclaimed, None
        reader = self._readers.setdefault(token, _Reader(wants_all))
        reader.due = began + LEASE_S
        self._collect()
        chunks, reader.owed, reader.owed_bytes = reader.owed, [], 0
        reader.is_receiving = bool(chunks)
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
                while any(each.owed or each.is_receiving for each in self._readers.values()):
                    self._served.clear()
                    await self._served.wait()

    def _review(self) -> None:
        now = time.monotonic()
        self._readers = {token: each for token, each in self._readers.items() if each.due > now}
        if self._unclaimed is not None and self._unclaimed.due <= now:
            self._unclaimed = None
        for source in self._sources.values():
            if self._switch(source):
                self.tell(source.member)

    def _switch(self, source: _Source) -> bool:
        """Whether its ring has changed."""
        is_wanted = source.profile or any(each.wants_all for each in self._readers.values())
        if bool(is_wanted) == (source.ring is not None):
            return False
        try:
            source.ring = Ring() if is_wanted else None
        except OSError as error:  # It is tried again at the next call.
            if not source.has_failed:
                log.warning("rank %d is missing from the trace: %s", source.member.rank, error)
            source.has_failed = True
            return False
        return True

    def _collect(self) -> None:
        for source in self._sources.values():
            self._collect_from(source)

    def _collect_from(self, source: _Source) -> None:
        if source.ring is None or not any(taken := source.ring.take()):
            return
        readers = [each for each in self._readers.values() if each.wants_all or source.profile]
        if source.profile and all(each.wants_all for each in readers):
            if self._unclaimed is None:
                self._unclaimed = _Reader(False, time.monotonic() + LEASE_S)
                asyncio.get_running_loop().call_later(LEASE_S + 0.1, self._review)
            readers.append(self._unclaimed)
        for reader in readers:
            reader.owe(Chunk(*source.member, source.pid, *taken))
