"""What the coordinator tells one node to do. A node carries out its orders as they come."""

from actorcomm.protocol.actions import Kill, Retire, Say, Spawn
from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Member, Message, ToRank

FAILED = 1  # the exit code of a node whose job could not start or go on
REFUSED = 2  # and of one that was started wrongly


class Accept(Message, frozen=True):
    call: int


class Reject(Message, frozen=True):
    call: int
    reason: str


class Ruling(Message, frozen=True):
    """The answer to a `Recall`. Without an objection, a `Kill` follows."""

    call: int
    objection: str | None


class Deliver(Message, frozen=True):
    """One message for several of the node's ranks, so that a view crosses each link once."""

    members: tuple[Member, ...]
    message: ToRank


class Directory(Message, frozen=True):
    """Where nodes take payload connections. It comes before any view that names a new one."""

    own_node: int
    addresses: tuple[tuple[int, Address], ...]


class Signal(Message, frozen=True):
    """The job is being stopped: pass this on to the ranks."""

    number: int


class End(Message, frozen=True):
    """A node's last order. It says these lines below all of its ranks' output, and exits."""

    code: int
    last_words: tuple[str, ...] = ()


Order = Accept | Reject | Ruling | Deliver | Directory | Signal | End | Spawn | Kill | Say | Retire
