"""What two nodes say to each other for their actors.

After a `Knock`, both send a `Hello`, and then each a `Verdict`. All later frames hold records.
"""

from msgspec import Struct

from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Message

Cause = str | tuple[str, str, str]
"""An exit reason: text, or an exception's type, text and traceback."""


class Hello(Message, frozen=True):
    name: str
    incarnation: str  # random, and new with each start
    address: Address | None  # at which the other node can call this one


class Verdict(Message, frozen=True):
    """The node with the lower incarnation speaks last, and keeps one connection for the pair."""

    keep: bool


class Record(Struct, array_like=True, gc=False):
    pass


class Carrier(Record):
    """Has a value of the user's. If `payload` is empty, that came just before as a `Bulk`."""

    payload: bytes


class Bulk(Record, tag=0):
    """The next frames are the bytes of one large payload."""

    nbytes: int


class Cast(Carrier, tag=1):
    path: str
    has_waited: bool  # It comes from `send`, so a full mailbox must take it.


class Taken(Record, tag=2):
    """Casts have left that actor's mailbox, which makes room for more."""

    path: str
    count: int
    nbytes: int


class Call(Carrier, tag=3):
    """It gets exactly one of the five answers below, by its `number`."""

    path: str
    number: int
    chain: tuple[tuple[str, str], ...]


class Result(Carrier, tag=4):
    number: int


class Refused(Carrier, tag=5):
    number: int
    detail: str


class Died(Record, tag=6):
    number: int
    cause: Cause
    delivered: bool


class Cycle(Record, tag=7):
    number: int
    names: tuple[str, ...]


class Unfit(Record, tag=8):
    """The message could not be decoded or, if it was `delivered`, the answer not encoded."""

    number: int
    text: str
    delivered: bool


class Forget(Record, tag=9):
    """Nobody waits for that call any more."""

    number: int


class Kill(Record, tag=10):
    path: str


class Tie(Record, tag=11):
    """The sender knows it by `number`, and the receiver by its negative."""

    number: int
    path: str
    linked: str | None  # the path of the sender's actor, unless this is a monitor


class Loosened(Record, tag=12):
    number: int  # as the sender knows it
    cause: Cause | None  # if its actor has ended


class Where(Record, tag=13):
    number: int
    node: str


class There(Record, tag=14):
    number: int
    address: Address | None
    will_call: bool  # That node does not listen, and has been sent a `CallUp`.


class CallUp(Record, tag=15):
    address: Address


class Bye(Record, tag=16):
    reason: str
    casts: int  # how many have arrived


Outcome = Result | Refused | Died | Cycle | Unfit
AnyRecord = (
    Outcome | Bulk | Cast | Taken | Call | Forget | Kill | Tie | Loosened | Where | There | CallUp
) | Bye


class Frame(Struct, array_like=True, gc=False):
    number: int  # It counts the frames of a `Bulk` too, so any gap shows.
    records: list[AnyRecord]
