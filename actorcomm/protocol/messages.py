"""The control messages between a rank and its node."""

from typing import Literal, NamedTuple

from msgspec import Struct

PROTOCOL_VERSION = 1

OnFailure = Literal["raise", "shrink"]


class Member(NamedTuple):
    """One process in one rank's place. A replacement has the next incarnation."""

    rank: int
    incarnation: int


class View(NamedTuple):
    """Who takes part in operations now, in the order of their ranks."""

    number: int
    members: tuple[Member, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(member.rank for member in self.members)


class Progress(NamedTuple):
    """How many of a view's exchanges a rank has committed, and how many it could commit alone."""

    committed: int = 0
    held: int = 0


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    version: int
    job: str
    member: Member
    on_failure: OnFailure
    failure_timeout: float
    liveness_port: int


class Report(Message, frozen=True):
    """The answer to `Halt`. The rank commits nothing more until the next `Install`."""

    view: int
    progress: Progress


class Knock(Message, frozen=True):
    """A newcomer has reached its first sync, which is the one called `door`."""

    door: str


class Admit(Message, frozen=True):
    """All members of the view are inside that sync, so those who wait at it may come in."""

    view: int
    door: str


class Stateful(Message, frozen=True):
    """The job has state to hand to a replacement."""


class Stalled(Message, frozen=True):
    view: int
    exchange: int
    operation: str
    absent: tuple[int, ...]  # none, if the wait is for the next view
    seconds: float
    overdue: bool


class Leave(Message, frozen=True):
    view: int
    progress: Progress
    last_used_view: int  # the last one in which an operation ran or raised
    error: str | None


class Welcome(Message, frozen=True):
    session: int
    members: tuple[Member, ...]
    late: bool


class Rejected(Message, frozen=True):
    reason: str


class Halt(Message, frozen=True):
    view: int


class Install(Message, frozen=True):
    """Finish the first `settled` exchanges of the old view, abort the rest, and use this one."""

    view: View
    settled: int
    causes: tuple[tuple[int, str], ...]  # why each rank last went, oldest first


class Waiting(Message, frozen=True):
    doors: tuple[str, ...]


class NoHolder(Message, frozen=True):
    """Every member is lost, so nobody can admit this newcomer."""


class Farewell(Message, frozen=True):
    """The others have stopped reading this rank's buffers."""


ToNode = Hello | Report | Knock | Admit | Stateful | Stalled | Leave
News = Halt | Install | Waiting | NoHolder
ToRank = Welcome | Rejected | Farewell | News
