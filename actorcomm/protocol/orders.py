"""What the coordinator tells one node to do. A node carries out its orders as they come."""

from typing import NamedTuple

from actorcomm.protocol.actions import Kill, Retire, Say, Spawn, Terminate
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


class Attempt(NamedTuple):
    """One start of all ranks. Its processes and sessions share no number with an earlier one's."""

    number: int = 0
    incarnation: int = 0  # of each rank's first process
    session: int = 0


class Lineup(Message, frozen=True):
    """Where a node's ranks stand in the job. It comes before the first `Spawn` of each attempt."""

    attempt: Attempt
    size: int
    first_rank: int
    local_size: int
    node_index: int  # among the nodes that have ranks
    node_count: int
    master_node: int  # which has rank 0
    master_port: int
    max_restarts: int  # of all ranks together


class Signal(Message, frozen=True):
    """The job is being stopped: pass this on to the ranks."""

    number: int


class End(Message, frozen=True):
    """A node's last order. It says these lines below all of its ranks' output, and exits."""

    code: int
    last_words: tuple[str, ...] = ()


Order = (Accept | Reject | Ruling | Deliver | Directory | Lineup | Signal | End) | (
    Spawn | Kill | Terminate | Say | Retire
)
