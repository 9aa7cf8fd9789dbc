"""The lane of native/lane.c, for members that share no memory."""

import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from actorcomm.arrays.codes import Code
from actorcomm.arrays.fallback.interpreter import DONE, PAUSED, Interpreter
from actorcomm.arrays.fallback.link import Link, OwnedSocket
from actorcomm.arrays.fallback.views import Array, flat

MAX_PARTS = 32  # queued sends that go out in one system call


class Lane(Interpreter):
    """A send is only queued, and moves on during every later wait."""

    awake_ns = link_awake_ns = 0  # It sleeps at once: to stay awake would take the GIL.

    def __init__(
        self, segment: object, index: int, size: int, slots_bytes: int, cells_bytes: int, /
    ) -> None:
        super().__init__(size)
        edges = list(itertools.accumulate((slots_bytes, slots_bytes, cells_bytes)))
        parts = np.split(flat(segment), edges)
        self._slots, self._cells = parts[:2], parts[2:]
        self._links: dict[int, Link] = {}
        self._queued: dict[Link, deque[Array]] = {}  # what is left of each send
        self._bell: list[OwnedSocket] = []  # Its first end is readable once the lane is halted.
        self._received = self._patience_ns = 0
        self._is_paused = False

    def run(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        if not self.in_progress:
            self._position = self.met_ns = 0
        elif self._is_paused and program != self._program:
            self._position = 0
        self._program, self._patience_ns, self._is_paused = program, patience_ns, False
        try:
            self._regions = [self._slots[self.finished % 2], *self._cells, *map(flat, regions)]
            self.in_progress, length = True, self._length
            while self._position < length:
                if (status := self._step()) != DONE:
                    self._is_paused = status == PAUSED
                    return status
            self._finish()
            return DONE
        finally:
            self._regions = []

    run_briefly = run

    def attach(self, member: int, link: Link, /) -> None:
        self._bell = self._bell or [OwnedSocket(end.detach()) for end in socket.socketpair()]
        self._links[member] = link

    def halt(self) -> None:
        self._halted = True
        for end in self._bell[1:]:
            end.send(b"!")

    def allow_commit(self) -> None:
        self._halted = False

    def behind(self) -> list[int]:
        return []

    def _now_ns(self) -> int:
        return time.monotonic_ns()

    def _meet(self, code: int) -> None:
        if self._size > 1:
            super()._meet(code)
        elif code == Code.SWAP:
            self._regions[1:3] = self._cells = self._cells[::-1]

    def _send(self, member: int, source: Array) -> None:
        self._queued.setdefault(self._links[member], deque()).append(source)
        following = self._position + 1
        if following == self._length or self._instruction(following)[0] != Code.SEND:
            self._push()

    def _receive(self, member: int, target: Array) -> bool:
        link = self._links[member]

        def read() -> bool:
            self._received += (done := link.read(target[self._received :]))
            return self._push() or done > 0

        if is_full := self._wait(lambda: self._received < target.size, read, link):
            self._received = 0
        return is_full

    def _release(self, target: Array | None) -> bool:
        def is_needed() -> bool:
            sends = itertools.chain.from_iterable(self._queued.values())
            return any(target is None or np.may_share_memory(rest, target) for rest in sends)

        return not self._queued or self._wait(is_needed, self._push, None)

    def _push(self) -> bool:
        """Hand the links all that they take at once. True if anything moved."""
        moved = False
        for link, sends in list(self._queued.items()):
            taken = link.write_parts(list(itertools.islice(sends, MAX_PARTS)))
            moved |= taken > 0
            while sends and taken >= sends[0].size:
                taken -= sends.popleft().size
            if sends:
                sends[0] = sends[0][taken:]
            else:
                del self._queued[link]
        return moved

    def _wait(
        self, is_waiting: Callable[[], bool], move: Callable[[], bool], reading: Link | None
    ) -> bool:
        """False at a halt, or once nothing has moved for as long as the patience lasts."""
        since_ns = 0
        while is_waiting():
            if self._halted:
                return False
            if move():
                since_ns = 0
                continue
            now_ns = time.monotonic_ns()
            since_ns = since_ns or now_ns
            if (left_ns := since_ns + self._patience_ns - now_ns) <= 0:
                return False
            self._sleep(reading, left_ns)
        return True

    def _sleep(self, reading: Link | None, limit_ns: int) -> None:
        watched = select.poll()
        watched.register(self._bell[0], select.POLLIN)
        for link in {*self._queued, reading}:
            # A link whose other end has gone is left to the node, which halts the view.
            if link is not None and (events := link.doze(link is reading, link in self._queued)):
                watched.register(link.fd, events)
        watched.poll(limit_ns / 1e6)
