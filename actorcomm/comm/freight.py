"""The data of a message that the courier does not carry: it is on a GPU, or a library's to move.

The courier takes only its envelope. Sender and receiver then make an exchange in a group of their
own, and so it has the same routes, and the same fate in a view change, as a collective's data.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from actorcomm.arrays import sides, values
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.values import NO_DATA, Packed, Reader
from actorcomm.comm import exchanges
from actorcomm.comm.channel import Channel
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Needs, Party, Pending, Raised, Steps
from actorcomm.comm.standing import Standing
from actorcomm.errors import MembershipChanged
from actorcomm.protocol.messages import Member
from actorcomm.schedules.pattern import Kind
from actorcomm.transports.base import Move

ChannelOf = Callable[[int, int], Channel]  # from the ranks of a sender and a receiver
Accept = Callable[[int, Callable[[], Any]], None]  # takes a message's size, and what reads it

_SENDER_IS_GONE = object()


class _Due(msgspec.Struct):
    era: int
    serial: int  # the sender's, by which data that met the wrong envelope would raise
    reader: Reader
    accept: Accept
    operation: Operation[Any] | None = None


class Freight:
    """It runs on the rank's loop. Any thread may call `wake`, which has `advance` called."""

    def __init__(self, standing: Standing, channel_of: ChannelOf, wake: Callable[[], None]) -> None:
        self._standing, self._channel_of, self._wake = standing, channel_of, wake
        self._due: dict[Member, _Due] = {}
        self._shipments: dict[Operation[Any], Callable[[Operation[Any]], None]] = {}

    def ship(
        self,
        to: int,
        era: int,
        serial: int,
        data: Array,
        marks: Sequence[Any],
        shipped: Callable[[Operation[Any]], None],
    ) -> None:
        channel = self._channel_of(self._standing.member.rank, to)
        operation = self._start(
            channel, f"send(to={to})", partial(self._giving, to, serial, data), (to,), era, marks
        )
        self._shipments[operation] = shipped

    def expect(self, sender: Member, era: int, serial: int, outline: bytes, accept: Accept) -> None:
        self._due[sender] = _Due(era, serial, values.reader(outline), accept)
        self._wake()

    def is_due_from(self, sender: Member) -> bool:
        return sender in self._due

    def advance(self) -> bool:
        """While the view runs. True if there is room for another letter from some sender."""
        standing, before = self._standing, len(self._due)
        assert standing.view is not None
        for operation in [*filter(Operation.done, self._shipments)]:
            self._shipments.pop(operation)(operation)
        for sender, due in list(self._due.items()):
            if due.operation is not None:
                self._collect(sender, due, due.operation)
            elif sender not in standing.view.members:
                del self._due[sender]
            elif due.era <= standing.synced_view:  # Or this rank has yet to end the sender's sync.
                channel = self._channel_of(sender.rank, standing.member.rank)
                name, taking = (
                    f"a message from rank {sender.rank}",
                    partial(_taking, due.serial, due.reader),
                )
                due.operation = self._start(channel, name, taking, (), due.era, ())
        return len(self._due) < before

    def _collect(self, sender: Member, due: _Due, operation: Operation[Any]) -> None:
        """After an error there is no message, and the sender has the same error."""
        if operation.done():
            del self._due[sender]
            if operation._error is None and (value := operation._value) is not _SENDER_IS_GONE:
                due.accept(due.reader.nbytes, lambda: value)

    def _start(
        self,
        channel: Channel,
        name: str,
        procedure: Callable[[Party], Steps],
        needs: Needs,
        era: int,
        marks: Sequence[Any],
    ) -> Operation[Any]:
        operation: Operation[Any] = Operation(name)
        operation._seen = True
        operation._on_done(self._wake)
        epoch = self._standing.epoch_of(era)
        return channel.enqueue(Pending(operation, procedure, needs, epoch=epoch, marks=marks))

    def _giving(self, to: int, serial: int, data: Array, party: Party) -> Steps:
        nbytes = data.nbytes
        pattern = exchanges.pattern_of(Kind.ALL_TO_ALL, (0, 0), sends=(0, nbytes), longest=nbytes)
        move = Move(pattern, NO_DATA, [NO_DATA, data])
        if to not in party.ranks:  # A sync has dropped the receiver since the call.
            lost = MembershipChanged(f"send(to={to})", {to: self._standing.causes[to]})
            move = exchanges.nothing_but(Raised(lost))
        yield exchanges.fixed(party, _signature(serial, nbytes), move)


def _taking(serial: int, reader: Reader, party: Party) -> Steps:
    move, form = exchanges.nothing_but(_SENDER_IS_GONE), ((reader.nbytes,), BYTE)
    if len(party.ranks) > 1:
        target = sides.empty(*form, True) if reader.goes_to_gpu else party.pool.empty(*form)
        pattern = exchanges.pattern_of(Kind.ALL_TO_ALL, (reader.nbytes, 0), sends=(0, 0))
        move = Move(pattern, target, [NO_DATA] * 2, lambda data: reader.read(data, 0))
    return (yield exchanges.fixed(party, _signature(serial, reader.nbytes), move))


def _signature(serial: int, nbytes: int) -> str:
    return f"message {serial}, of {nbytes} bytes"


def copy_for_oneself(packed: Packed) -> Callable[[], Any]:
    """In the caller's thread and on its stream, since the rank's loop must not wait for a GPU."""
    copy = sides.empty((packed.data.nbytes,), BYTE, True)
    sides.copy(copy, sides.flat_bytes(packed.data))
    value = values.reader(packed.outline).read(copy, 0)
    this_rank.require().drain()
    return lambda: value
