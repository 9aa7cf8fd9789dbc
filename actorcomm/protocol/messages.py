"""The control messages between a rank and its node."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from actorcomm.errors import LEFT as LEFT

PROTOCOL_VERSION = 1
DEFAULT_FAILURE_TIMEOUT_S = 5.0
MAX_RETRIES = 3  # of one operation, for each link that breaks

OnFailure = Literal["raise", "shrink"]
Verb = Literal["status", "stacks", "restart"]


class Member(NamedTuple):
    """One process in one rank's place. A replacement has the next incarnation."""

    rank: int
    incarnation: int


class View(NamedTuple):
    """Who takes part in operations now, in the order of their ranks."""

    number: int
    members: tuple[Member, ...]
    nodes: tuple[int, ...] = ()  # the number of each member's node; none if all are on node 0

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(member.rank for member in self.members)

    @property
    def node_by_rank(self) -> dict[int, int]:
        return dict(zip(self.ranks, self.nodes or [0] * len(self.members), strict=True))


class Group(NamedTuple):
    """Names one order of operations. `number` tells apart open groups with the same ranks."""

    ranks: tuple[int, ...]
    number: int


JOB = Group((), 0)  # all members, whoever they are
POST = Group((), 1)  # sends and receives
FREIGHT = -1  # the number of the group in which a sender's data follows its envelope to a receiver


class Progress(NamedTuple):
    """How many of a group's exchanges a rank has committed in a view, and could commit alone."""

    committed: int = 0
    held: int = 0
    group: Group = JOB


class Terms(NamedTuple):
    """What must be the same on all ranks: options of `connect()`, and the installation."""

    on_failure: OnFailure = "raise"
    transport: str = "auto"
    is_native: bool = True  # whether it has the C extension, and so can share memory


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    version: int
    job: str
    member: Member
    terms: Terms
    failure_timeout: float
    liveness_port: int
    dumps: tuple[int, int] | None = None  # a thread and a descriptor; see `cluster.dumps`


class Report(Message, frozen=True):
    """The answer to `Halt`. The rank commits nothing more until the next `Install`."""

    view: int
    progress: tuple[Progress, ...]  # a group that is left out has seen no exchange


class Break(Message, frozen=True):
    """An operation has lost its meaning, so every member's must raise until the next sync."""

    view: int


class Knock(Message, frozen=True):
    """A newcomer has reached its first sync, which is the one called `door`."""

    door: str


class Admit(Message, frozen=True):
    """All members of the view are inside that sync, so those who wait at it may come in."""

    view: int
    door: str


class Stateful(Message, frozen=True):
    """The job has state to hand to a replacement."""


class Draining(Message, frozen=True):
    """This rank will leave at its next sync, so that one must not wait for more ranks."""


class Resumed(Message, frozen=True):
    """The view's timekeeper can go on. It says so again after the view's first sync."""

    view: int
    size: int
    step: int
    seconds: float
    has_synced: bool


class Severed(Message, frozen=True):
    """A link to that rank has broken. The operation has had `retries` for that link's sake."""

    view: int
    peer: int
    operation: str
    retries: int


class Arrived(Message, frozen=True):
    """This rank waits in an exchange, so it is not to blame for the others' waiting there."""

    view: int
    group: Group
    exchange: int


class Stalled(Message, frozen=True):
    view: int
    group: Group
    exchange: int
    operation: str
    absent: tuple[int, ...]  # none, if the wait is for the next view
    seconds: float
    overdue: bool


class Note(Message, frozen=True):
    """What the node passes on to these ranks, so that they can set a library up: NCCL's id."""

    view: int
    ranks: tuple[int, ...]
    key: str
    value: bytes


class Wedged(Message, frozen=True):
    """A library has a thread of this process, and will not give it back."""

    view: int
    is_halted: bool
    cause: str


class Leave(Message, frozen=True):
    view: int
    progress: tuple[Progress, ...]
    last_used_view: int  # the last one in which an operation ran or raised
    error: str | None
    traceback: str = ""


class Finding(Message, frozen=True):
    """The answer to a `Probe`. It is the node's own affair, and no event of the job."""

    call: int
    value: Any = None
    refusal: str | None = None


class Reading(Message, frozen=True):
    """The rank's figures, once a second. Like a `Finding`, it goes no further than the node."""

    figures: Any  # a `RankStats`, which the node looks into only if it is asked
    steps: int | None  # that a trainer has taken
    view: int


class Profile(Message, frozen=True):
    """The rank enters or leaves `profile()`. If it has a `path`, its node writes the file."""

    name: str  # the same on all ranks
    is_on: bool
    path: str | None = None


class Tracing(Message, frozen=True):
    """Where the rank is to record events from now on, if anywhere."""

    ring: str | None
    is_answer: bool = False  # to a `Profile`
    refusal: str | None = None


class Probe(Message, frozen=True):
    """An operator's request about the actor at `path`, in the rank that the node calls `title`."""

    call: int
    verb: Verb
    title: str
    path: str


class Welcome(Message, frozen=True):
    session: int
    members: tuple[Member, ...]
    late: bool


class Rejected(Message, frozen=True):
    reason: str


class Halt(Message, frozen=True):
    view: int


class Install(Message, frozen=True):
    """Finish the `settled` exchanges of the old view, abort the rest, and use this one."""

    view: View
    settled: tuple[tuple[Group, int], ...]  # how many in each group that had any
    causes: tuple[tuple[int, str], ...]  # why each rank last went, oldest first
    breaks: bool = False  # A member has sent `Break`.
    is_short: bool = False  # of --min-ranks
    timekeeper: int | None = None  # the rank that is to send `Resumed`


class Waiting(Message, frozen=True):
    doors: tuple[str, ...]
    is_expecting: bool = False  # any newcomer, be it only starting


class Drain(Message, frozen=True):
    """Leave at the next sync."""

    is_sigterm: bool = False


class Hurry(Message, frozen=True):
    """Half of the time to drain is over, so stay no longer for a newcomer that has not come."""


class NoHolder(Message, frozen=True):
    """Every member is lost, so nobody can admit this newcomer."""


class CutOff(Message, frozen=True):
    """The rank's node has no quorum, or the job has gone on without it."""

    is_evicted: bool
    why: str


class Farewell(Message, frozen=True):
    """The others have stopped reading this rank's buffers."""


Trouble = Arrived | Stalled | Severed | Wedged
ToNode = (
    Hello | Report | Break | Knock | Admit | Stateful | Draining | Resumed | Trouble | Note | Leave
) | (Finding | Reading | Profile)
News = Halt | Install | Waiting | Drain | Hurry | CutOff | NoHolder | Note
ToRank = Welcome | Rejected | Farewell | Probe | Tracing | News
