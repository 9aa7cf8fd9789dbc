"""What the protocol asks its node to do. Actions are carried out in their order."""

from dataclasses import dataclass

from actorcomm.protocol.messages import Member, ToRank


@dataclass(frozen=True, slots=True)
class Send:
    member: Member
    message: ToRank


@dataclass(frozen=True, slots=True)
class Spawn:
    member: Member


@dataclass(frozen=True, slots=True)
class Kill:
    member: Member


@dataclass(frozen=True, slots=True)
class Say:
    text: str


@dataclass(frozen=True, slots=True)
class Retire:
    """Nobody will ask for the shared memory of this view again."""

    session: int
    view: int


Action = Send | Spawn | Kill | Say | Retire
