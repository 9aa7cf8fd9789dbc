"""An operation as a channel runs it: a generator that asks for one exchange after another.

Each exchange is answered with what its move's `finish` makes of the target. A view change drops
the generator, and the channel starts another in the new view. So a procedure may change nothing
outside itself until its last exchange has committed.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.pool import BufferPool
from actorcomm.comm.operation import Operation
from actorcomm.protocol.messages import View
from actorcomm.schedules.pattern import Pattern
from actorcomm.schedules.planner import Planner
from actorcomm.transports.base import Attempt, Exchange, Move
from actorcomm.transports.fabric import Fabric


class Party(msgspec.Struct, eq=False):
    """Those who take part in a group's operations in one view, in the group's order."""

    view: View
    ranks: tuple[int, ...]
    place: int
    planner: Planner
    pool: BufferPool
    fabric: Fabric
    is_local: bool = False  # whether all share one memory
    guesses: dict[tuple[str, bytes], Any] = msgspec.field(default_factory=dict)  # see `offers`
    shortcuts: dict[Hashable, "Shortcut"] = msgspec.field(default_factory=dict)
    directs: dict[bytes, "Direct"] = msgspec.field(default_factory=dict)  # by header
    last_seconds: tuple[float, float] = (0.0, 0.0)  # this member's, and the slowest one's
    is_in_library: bool = False  # whether this member waits for one, between two exchanges


class Admission(NamedTuple):
    """Asks the node for a view with the newcomers at this door. It is never answered."""

    door: str


class Interruption(NamedTuple):
    """The view is ending, and the procedure starts again in the next. It is never answered."""

    leavers: tuple[int, ...] = ()  # the ranks that have to go first


class Detour(NamedTuple):
    """The value of an exchange that was only a greeting. The move has yet to be made."""

    signature: str
    plan: Callable[[], Move]


class Raised(NamedTuple):
    """What a procedure or a `finish` returns to raise, as it does on all members or on none.

    An exception that escapes from either is this rank's alone, and takes it out of the job.
    """

    error: BaseException


Request = Exchange | Admission | Interruption
Steps = Generator[Request, Any, Any]
Procedure = Callable[[Party], Steps]
Finish = Callable[[Array], Any]
Needs = Sequence[int] | None  # the ranks without which an operation has no meaning; None for all


class Task(NamedTuple):
    """An operation of one exchange, whose `finish` may return one more."""

    name: str
    begin: Callable[[Party], Exchange]
    needs: Needs = ()

    def procedure(self, party: Party) -> Steps:
        value = yield self.begin(party)
        return (yield value) if isinstance(value, Exchange) else value


# An exchange that the caller's thread may make: the attempt, its counter, and the bytes sent.
Direct = tuple[Attempt, Callable[[float], None], int]


class Shortcut(NamedTuple):
    """How a small task went, so that the next call of its form needs no checks and no planning."""

    name: str
    header: bytes
    pattern: Pattern
    shape: tuple[int, ...]  # of the target
    dtype: DType
    finish: Finish | None
    bytes_sent: int
    spread: int  # how many times over the call's arrays are the sources


class Reduction(msgspec.Struct, frozen=True, eq=False):
    """All that a kind of all-reduce has in common from call to call, and from view to view."""

    signature: str
    header: bytes
    pattern: Pattern
    shape: tuple[int, ...]
    dtype: DType


class Summand(NamedTuple):
    """One call of it."""

    reduction: Reduction
    source: Array
    target: Array | None  # None for a new array
    finish: Finish | None


class Pending(msgspec.Struct, eq=False):
    """An operation in a channel's queue."""

    operation: Operation[Any]
    procedure: Procedure
    needs: Needs = ()
    is_sync: bool = False
    summand: Summand | None = None  # if it is a plain all-reduce, which may be fused with others
    outlasts_losses: bool = False  # It goes on over the survivors, and leaves the job broken.
    epoch: int = 0  # how many syncs this rank had queued before it
    marks: Sequence[Any] = ()  # where the caller's streams stood, on a rank that uses its GPU
    steps: Steps | None = None
    request: Request | None = None
    began: float | None = None  # when it first ran
    breaks: tuple[int, ...] = ()  # a rank for each time that its link broke, with the same members
    bytes_sent: int = 0
    algorithm: str = ""
