"""What the nodes of a job say to each other.

Within an *epoch* the nodes are fixed, and the first of them puts all events in one order. Who is in
the next epoch is decided once, by a vote.
"""

from collections.abc import Collection
from typing import NamedTuple

from actorcomm.protocol.events import Event, Joining
from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Message


class Seat(NamedTuple):
    """One life of one node. Its number is never used again, so it cannot forget a vote."""

    node: int
    token: str  # by which the process knows its seat before it knows its number
    address: Address  # of its gate


class Entry(NamedTuple):
    node: int
    serial: int  # counts that node's own events from 1; 0 for one that an epoch brings
    event: Event


class Ballot(NamedTuple):
    round: int = 0
    node: int = -1


class Epoch(Message, frozen=True):
    """It also ends the one before, whose log is the first `base` entries and then `entries`."""

    number: int
    seats: tuple[Seat, ...]  # the oldest first
    next_node: int
    base: int = 0
    entries: tuple[Entry, ...] = ()

    @property
    def nodes(self) -> tuple[int, ...]:
        return tuple(seat.node for seat in self.seats)

    def is_quorum(self, voters: Collection[int]) -> bool:
        """More than half, or half with the first. The dead count too, or two halves could win."""
        count = sum(seat.node in voters for seat in self.seats)
        return 2 * count + (self.seats[0].node in voters) > len(self.seats)


class Submit(Message, frozen=True):
    first_serial: int
    events: tuple[Event, ...]


class Append(Message, frozen=True):
    """Without entries, it is a heartbeat."""

    index: int
    entries: tuple[Entry, ...]
    committed: int
    has_quorum: bool = True  # Only the first node watches all, so its side learns that from it.


class Ack(Message, frozen=True):
    length: int
    applied: int


class Prepare(Message, frozen=True):
    ballot: Ballot
    is_backed: bool = False  # A quorum has promised, and the candidate waits for the rest.


class Promise(Message, frozen=True):
    """The answer to `Prepare` and `Propose`: the ballots that it has promised and accepted."""

    promised: Ballot
    accepted: Ballot
    epoch: Epoch | None


class Propose(Message, frozen=True):
    ballot: Ballot
    epoch: Epoch


class Decided(Message, frozen=True):
    epoch: Epoch


class Handover(Message, frozen=True):
    """For a node that an epoch has let in: the job's state as it began."""

    epoch: Epoch
    state: bytes


Word = Submit | Append | Ack | Prepare | Promise | Propose | Decided | Handover


class Application(Message, frozen=True):
    """A node asks the first of a job's nodes to let it in."""

    job: str
    token: str
    address: Address
    joining: Joining
    was_called_back: bool = False  # since its last application


class Envelope(Message, frozen=True):
    """It may be lost, repeated or overtaken."""

    epoch: int
    sender: Seat
    to: str  # a token
    word: Word
