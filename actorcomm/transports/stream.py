"""Keeps a link's bytes moving in both directions, without ever blocking the loop."""

import asyncio
import select
from collections import deque
from collections.abc import Callable, Iterator

from actorcomm.arrays.loops import Link

MAX_TURNS = 16  # of reading and writing, before the loop gets one

Wanted = Iterator[memoryview | None]  # the buffers to fill, one by one; None for "not now"


class Stream:
    def __init__(
        self,
        wanted: Callable[["Stream"], Wanted],
        fail: Callable[[Exception], None],
        severed: Callable[[], None] = lambda: None,
    ) -> None:
        self.link: Link | None = None
        self.outgoing: deque[memoryview] = deque()
        self._wanted, self._fail, self._severed = wanted(self), fail, severed
        self._incoming: memoryview | None = None
        self._loop, self._events = asyncio.get_running_loop(), 0

    def pump(self) -> None:
        try:
            for _ in range(MAX_TURNS):
                if (link := self.link) is None:
                    return
                if not self._read(link) | self.write(link):
                    if link.is_severed:
                        self.close()
                        self._severed()
                        return
                    events = link.doze(self._incoming is not None, bool(self.outgoing))
                    if events >= 0:
                        self._watch(link, events)
                        return
            self._loop.call_soon(self.pump)
        except Exception as error:
            self.close()
            self._fail(error)

    def close(self) -> None:
        if self.link is not None:
            self._watch(self.link, 0)
        self.link = None
        self.outgoing.clear()

    def _read(self, link: Link) -> bool:
        if self._incoming is None:
            self._incoming = next(self._wanted)
        moved = False
        while (buffer := self._incoming) is not None:
            done = link.read(buffer)
            moved |= done > 0
            if done < len(buffer):
                self._incoming = buffer[done:]
                break
            self._incoming = next(self._wanted)
            if self.outgoing:
                break
        return moved

    def write(self, link: Link) -> bool:
        moved = False
        while self.outgoing:
            done = link.write(self.outgoing[0])
            moved |= done > 0
            if done < len(self.outgoing[0]):
                self.outgoing[0] = self.outgoing[0][done:]
                break
            self.outgoing.popleft()
        return moved

    def _watch(self, link: Link, events: int) -> None:
        loop, changed = self._loop, events ^ self._events
        if changed & select.POLLIN:
            reads = events & select.POLLIN
            loop.add_reader(link.fd, self.pump) if reads else loop.remove_reader(link.fd)
        if changed & select.POLLOUT:
            writes = events & select.POLLOUT
            loop.add_writer(link.fd, self.pump) if writes else loop.remove_writer(link.fd)
        self._events = events
