"""What happens at a node. A job's whole state follows from the order of these events."""

from actorcomm.protocol.joining import Address, NodeTerms
from actorcomm.protocol.messages import DEFAULT_FAILURE_TIMEOUT_S, Member, Message, Terms, ToNode


class Joining(Message, frozen=True):
    """A node's first event."""

    ranks: int
    address: Address  # where it takes payload connections
    terms: NodeTerms
    first_rank: int | None = None  # if it adopts ranks, which another launcher has numbered
    fragile: bool = False  # One rank's death ends the job.
    master_port: int = 0  # kept free for torch's store, in case rank 0 runs here


class Calling(Message, frozen=True):
    """A process wants to connect as this member. The answer names the `call`."""

    call: int
    member: Member
    terms: Terms
    failure_timeout: float = DEFAULT_FAILURE_TIMEOUT_S


class Heard(Message, frozen=True):
    member: Member
    message: ToNode


class Silent(Message, frozen=True):
    member: Member
    seconds: float


class Exited(Message, frozen=True):
    member: Member
    code: int  # or minus the signal


class Lingering(Message, frozen=True):
    """A while has passed since a rank failed, and the job has not ended."""


class Recall(Message, frozen=True):
    """An operator wants this rank killed, but only if it would be replaced."""

    call: int
    member: Member


class Interrupted(Message, frozen=True):
    """The node got this signal, and has passed it on to its ranks."""

    number: int


class Lost(Message, frozen=True):
    """A node's last event, which the others report for it."""


class GaveUp(Message, frozen=True):
    """The time for gathering ranks is over."""

    seconds: float


Event = (Joining | Calling | Heard | Silent | Exited | Lingering) | (
    Recall | Interrupted | Lost | GaveUp
)
