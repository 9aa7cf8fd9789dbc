"""Carries the letters of `send` and `recv`, on the rank's loop.

Each sender has a link of its own to each receiver, which outlasts views. Letters go one way on it,
and a byte comes back for each that has arrived. If a link breaks, the rest are sent again on a new
one, and the receiver drops what it has had.
"""

import asyncio
import contextlib
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import msgspec

from actorcomm.actors.vigil import Vigil
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.pool import BufferPool
from actorcomm.arrays.sides import flat_bytes
from actorcomm.errors import Disconnected
from actorcomm.protocol.messages import MAX_RETRIES, Member
from actorcomm.telemetry.meter import Meter
from actorcomm.transports.broker_client import BrokerClient
from actorcomm.transports.links import Opening
from actorcomm.transports.stream import Stream, Wanted

REDIAL_PAUSE_S = 0.5  # Most links break because a rank has died, which is known by then.
ONE_WRITE_BYTES = 16 << 10  # Up to here, a copy costs less than a second packet.
_HEAD = struct.Struct("<QQQ")  # a letter's number, and the lengths of its two parts


class Letter(NamedTuple):
    envelope: bytes
    data: Array


class Route(NamedTuple):
    from_node: int
    to_node: int


class Mailroom(Protocol):
    """Where a courier takes what arrives."""

    meter: Meter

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


class _Outbox(msgspec.Struct):
    route: Route
    stream: Stream | None = None
    unconfirmed: deque[tuple[list[memoryview], Callable[[], None]]] = msgspec.field(
        default_factory=deque
    )
    sent: int = 0
    redials: int = 0  # since a letter last arrived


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
        self._vigil = Vigil(self._loop)
        self._to: dict[Member, _Outbox] = {}
        self._from: dict[Member, Stream] = {}
        self._delivered: dict[Member, int] = {}
        self._openings: dict[Member | None, Opening] = {}  # None is the wait for the next caller
        self._accept()

    def send(self, to: Member, route: Route, letter: Letter, arrived: Callable[[], None]) -> None:
        if (outbox := self._to.get(to)) is None:
            outbox = self._to[to] = _Outbox(route)
        outbox.sent += 1
        self._vigil.extend()
        head = _HEAD.pack(outbox.sent, len(letter.envelope), letter.data.nbytes) + letter.envelope
        data = flat_bytes(letter.data).data
        is_short = len(data) <= ONE_WRITE_BYTES
        parts = [memoryview(head + data)] if is_short else [memoryview(head), data]
        outbox.unconfirmed.append((parts, arrived))
        if outbox.stream is None:
            self._dial(to, outbox)
        else:
            outbox.stream.outgoing.extend(parts)
            outbox.stream.pump()

    def resume(self) -> None:
        for stream in list(self._from.values()):
            self._loop.call_soon(stream.pump)

    def moved(self, rank: int) -> int:
        streams = (*((to, box.stream) for to, box in self._to.items()), *self._from.items())
        return sum(s.link.moved for member, s in streams if s and s.link and member.rank == rank)

    def forget(self, member: Member) -> None:
        self._stop_awaiting(member)
        self._delivered.pop(member, None)
        outbox = self._to.pop(member, None)
        for stream in (outbox.stream if outbox else None, self._from.pop(member, None)):
            if stream is not None:
                stream.close()

    def close(self) -> None:
        self._stop_awaiting(None)
        for member in {*self._to, *self._from}:
            self.forget(member)

    def _dial(self, to: Member, outbox: _Outbox) -> None:
        def severed() -> None:
            self._loop.call_later(REDIAL_PAUSE_S, self._redial, to, outbox)

        stream = outbox.stream = Stream(
            partial(_confirmations, outbox), self._mailroom.fail, severed
        )
        stream.outgoing.extend(part for parts, _ in outbox.unconfirmed for part in parts)
        caller, node = _name(self._member), outbox.route.to_node
        tcp = self._tcp_only or node != outbox.route.from_node
        self._await(to, Opening(self._broker, f"post/{_name(to)}", caller, node, tcp))

    def _redial(self, to: Member, outbox: _Outbox) -> None:
        outbox.stream = None
        if self._to.get(to) is not outbox or not outbox.unconfirmed:
            return
        outbox.redials += 1
        try:
            if outbox.redials > MAX_RETRIES:
                raise Disconnected(f"the link to rank {to.rank} keeps breaking; check the network")
            self._dial(to, outbox)
        except Exception as error:
            self._mailroom.fail(error)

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
                if sender in self._from:
                    self._from[sender].close()
                self._from[sender] = Stream(partial(self._letters, sender), self._mailroom.fail)
                self._accept()
            stream = self._from[sender] if whom is None else self._to[whom].stream
            assert stream is not None
            peer = sender if whom is None else whom
            link.count_into(self._mailroom.meter.link_counters(peer.rank, link.is_tcp))
        except Exception as error:
            self._mailroom.fail(error)
        else:
            stream.link = link
            stream.pump()

    def _letters(self, sender: Member, stream: Stream) -> Wanted:
        head = bytearray(_HEAD.size)
        while True:
            while not self._mailroom.has_room(sender):
                yield None
            yield memoryview(head)
            number, envelope_bytes, data_bytes = _HEAD.unpack(head)
            envelope = bytearray(envelope_bytes)
            data = self._pool.empty((data_bytes,), BYTE)
            yield memoryview(envelope)
            yield data.data
            # Confirmed first: once the receiver has the letter, it may leave the job at any time.
            stream.outgoing.append(memoryview(b"!"))
            assert stream.link is not None
            stream.write(stream.link)
            if number > self._delivered.get(sender, 0):
                self._delivered[sender] = number
                self._mailroom.deliver(sender, Letter(bytes(envelope), data))
            del data


def _confirmations(outbox: _Outbox, _: Stream) -> Wanted:
    while True:
        yield memoryview(bytearray(1))
        outbox.redials = 0
        outbox.unconfirmed.popleft()[1]()


def _name(member: Member) -> str:
    return f"{member.rank}.{member.incarnation}"
