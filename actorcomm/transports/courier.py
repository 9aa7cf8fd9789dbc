"""Carries the letters of `send` and `recv`, on the rank's loop.

Each sender has a link of its own to each receiver, which outlasts views. Letters go one way on it,
and a byte comes back for each that has arrived.
"""

import asyncio
import contextlib
import select
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from actorcomm.arrays._native import Link
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.pool import BufferPool
from actorcomm.arrays.sides import flat_bytes
from actorcomm.protocol.messages import Member
from actorcomm.transports.broker_client import BrokerClient
from actorcomm.transports.links import Opening

MAX_TURNS = 16  # of reading and writing, before the loop gets one
_LENGTHS = struct.Struct("<QQ")


class Letter(NamedTuple):
    envelope: bytes
    data: Array


class Route(NamedTuple):
    from_node: int
    to_node: int


class Mailroom(Protocol):
    """Where a courier takes what arrives."""

    def has_room(self, sender: Member) -> bool: ...
    def deliver(self, sender: Member, letter: Letter) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Courier(Protocol):
    def send(self, to: Member, route: Route, letter: Letter, arrived: Callable[[], None]) -> None:
        """Letters to one member arrive in order. Nothing is heard of one that never does."""

    def resume(self) -> None:
        """The mailroom may have room again."""

    def moved(self, rank: int) -> int:
        """A count that grows while bytes pass to or from that rank."""

    def forget(self, member: Member) -> None: ...
    def close(self) -> None: ...


_Wanted = Iterator[memoryview | None]  # the buffers to fill, one by one; None for "not now"


class _Stream:
    """Keeps a link's bytes moving in both directions, without ever blocking the loop."""

    def __init__(self, wanted: Callable[["_Stream"], _Wanted], mailroom: Mailroom) -> None:
        self.link: Link | None = None
        self.outgoing: deque[memoryview] = deque()
        self.unconfirmed: deque[Callable[[], None]] = deque()
        self._wanted, self._mailroom = wanted(self), mailroom
        self._incoming: memoryview | None = None
        self._loop, self._events = asyncio.get_running_loop(), 0

    def pump(self) -> None:
        try:
            for _ in range(MAX_TURNS):
                if (link := self.link) is None:
                    return
                if not self._read(link) | self._write(link):
                    events = link.doze(self._incoming is not None, bool(self.outgoing))
                    if events >= 0:
                        self._watch(link, events)
                        return
            self._loop.call_soon(self.pump)
        except Exception as error:
            self.close()
            self._mailroom.fail(error)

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

    def _write(self, link: Link) -> bool:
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


class LinkCourier:
    """Implements `Courier`."""

    def __init__(
        self,
        member: Member,
        broker: BrokerClient,
        tcp_only: bool,
        pool: BufferPool,
        mailroom: Mailroom,
    ) -> None:
        self._member, self._broker, self._tcp_only = member, broker, tcp_only
        self._pool, self._mailroom, self._loop = pool, mailroom, asyncio.get_running_loop()
        self._to: dict[Member, _Stream] = {}
        self._from: dict[Member, _Stream] = {}
        self._openings: dict[Member | None, Opening] = {}  # None is the wait for the next caller
        self._accept()

    def send(self, to: Member, route: Route, letter: Letter, arrived: Callable[[], None]) -> None:
        if (stream := self._to.get(to)) is None:
            stream = self._to[to] = _Stream(_confirmations, self._mailroom)
            caller, node = _name(self._member), route.to_node
            tcp = self._tcp_only or node != route.from_node
            self._await(to, Opening(self._broker, f"post/{_name(to)}", caller, node, tcp))
        head = _LENGTHS.pack(len(letter.envelope), letter.data.nbytes) + letter.envelope
        stream.outgoing.extend([memoryview(head), flat_bytes(letter.data).data])
        stream.unconfirmed.append(arrived)
        stream.pump()

    def resume(self) -> None:
        for stream in list(self._from.values()):
            self._loop.call_soon(stream.pump)

    def moved(self, rank: int) -> int:
        streams = (*self._to.items(), *self._from.items())
        return sum(s.link.moved for member, s in streams if s.link and member.rank == rank)

    def forget(self, member: Member) -> None:
        self._stop_awaiting(member)
        for streams in (self._to, self._from):
            if (stream := streams.pop(member, None)) is not None:
                stream.close()

    def close(self) -> None:
        self._stop_awaiting(None)
        for member in {*self._to, *self._from}:
            self.forget(member)

    def _accept(self) -> None:
        self._await(None, Opening(self._broker, f"post/{_name(self._member)}"))

    def _await(self, whom: Member | None, opening: Opening) -> None:
        self._openings[whom] = opening
        self._loop.add_reader(opening.fileno(), self._opened, whom)

    def _stop_awaiting(self, whom: Member | None) -> None:
        if (opening := self._openings.pop(whom, None)) is not None:
            self._loop.remove_reader(opening.fileno())
            opening.close()

    def _opened(self, whom: Member | None) -> None:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._stop_awaiting, whom)
                link, caller = self._openings[whom].finish()
            if whom is None:
                sender = Member(*map(int, caller.split(".")))
                stream = _Stream(lambda stream: self._letters(sender, stream), self._mailroom)
                self._from[sender] = stream
                self._accept()
            else:
                stream = self._to[whom]
        except Exception as error:
            self._mailroom.fail(error)
        else:
            stream.link = link
            stream.pump()

    def _letters(self, sender: Member, stream: _Stream) -> _Wanted:
        lengths = bytearray(_LENGTHS.size)
        while True:
            while not self._mailroom.has_room(sender):
                yield None
            yield memoryview(lengths)
            envelope_bytes, data_bytes = _LENGTHS.unpack(lengths)
            envelope = bytearray(envelope_bytes)
            data = self._pool.empty((data_bytes,), BYTE)
            yield memoryview(envelope)
            yield data.data
            # Confirmed first: once the receiver has the letter, it may leave the job at any time.
            stream.outgoing.append(memoryview(b"!"))
            assert stream.link is not None
            stream._write(stream.link)
            self._mailroom.deliver(sender, Letter(bytes(envelope), data))
            del data


def _confirmations(stream: _Stream) -> _Wanted:
    while True:
        yield memoryview(bytearray(1))
        stream.unconfirmed.popleft()()


def _name(member: Member) -> str:
    return f"{member.rank}.{member.incarnation}"
