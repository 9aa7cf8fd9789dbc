"""What a `Job` asks its nodes to do. Actions are carried out in their order."""

from actorcomm.protocol.messages import Member, Message, ToRank


class Send(Message, frozen=True):
    member: Member
    message: ToRank


class Spawn(Message, frozen=True):
    member: Member


class Kill(Message, frozen=True):
    member: Member


class Terminate(Message, frozen=True):
    """Send it SIGTERM, and kill it if it has not ended after its time to stop."""

    member: Member
    is_exiting: bool  # It gets only the time, since a signal would cut its traceback short.


class Say(Message, frozen=True):
    text: str
    is_warning: bool = False  # Something has gone wrong, though the job may go on.


class Retire(Message, frozen=True):
    """Nobody will ask for the shared memory of this view again."""

    session: int
    view: int


Action = Send | Spawn | Kill | Terminate | Say | Retire
