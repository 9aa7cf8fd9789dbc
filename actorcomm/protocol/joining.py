"""What a node and the one that it calls say to each other before it is in the job.

`Inquiry`, `Knock` and `Refusal` must never change, so that any two versions can tell that they
differ.
"""

from typing import NamedTuple

from actorcomm.protocol.messages import Message

FOUNDER = 0  # the number of the node that began the job
FOUNDERS_HOST = ""  # Each node reads this as the address at which it reached the founder.


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class NodeTerms(NamedTuple):
    """The options of `actorcomm run` that must be the same on all nodes."""

    tls: bool = False
    node_timeout: float | None = None  # By default it is the ranks' failure_timeout.
    arbiter: bool = False  # whether --join names etcd
    restart_all: bool = False


class Inquiry(Message, frozen=True):
    version: int


class Knock(Message, frozen=True):
    """The caller wants no part in the job. All that follows is for the node's actors."""

    version: int


class Visit(Message, frozen=True):
    """All that follows is for the node's job."""

    version: int


class Refusal(Message, frozen=True):
    reason: str


class Searching(Message, frozen=True):
    """This node is not in a job yet. By `token`, a caller finds that it has called itself."""

    token: str


class Redirect(Message, frozen=True):
    leader: Address  # as the answering node reaches it
    payloads: Address | None = None  # the answering node's, for `actorcomm doctor`


class Invitation(Message, frozen=True):
    """This node leads the job, and lets others in."""

    job: str
    interface: str  # the address that it is bound to
    min_ranks: int
    restarts: int
    payloads: Address | None = None  # likewise
    founders_host: str = FOUNDERS_HOST  # if that is not this node's own


Answer = Refusal | Searching | Redirect | Invitation
