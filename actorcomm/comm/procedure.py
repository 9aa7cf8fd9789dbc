"""An operation as the engine runs it: a generator that asks for one exchange after another.

A view change drops the generator, and the engine starts another in the new view. So a procedure
may change nothing outside itself until its last exchange has committed.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.pool import BufferPool
from actorcomm.comm.operation import Operation
from actorcomm.errors import Mismatch, name_ranks
from actorcomm.protocol.messages import View
from actorcomm.transports.base import Combine, Exchange, Outcome, Pattern


class Admission(NamedTuple):
    """Asks the node for a view with the newcomers at this door. It is never answered."""

    door: str


class Raised(NamedTuple):
    """What a procedure returns when it raises, as it does on all members or on none.

    An exception that escapes from a procedure is this rank's alone, and takes it out of the job.
    """

    error: Exception


Steps = Generator[Exchange | Admission, Outcome, Any]
Procedure = Callable[[View], Steps]
Finish = Callable[[Array], Any]


@dataclass(slots=True, eq=False)
class Pending:
    """An operation in the queue."""

    operation: Operation[Any]
    procedure: Procedure
    needs: Sequence[int] | None = ()  # the ranks without which it has no meaning; None for all
    is_sync: bool = False
    steps: Steps | None = None
    request: Exchange | Admission | None = None
    bytes_sent: int = 0


def combine(
    pool: BufferPool,
    pattern: Pattern,
    source: Array,
    target: Array | None,
    finish: Finish | None,
    view: View,
) -> Steps:
    """The procedure of an operation that is one `Combine`."""
    shape = pattern.result_shape(len(view.members))
    if target is None or target.shape != shape:
        target = pool.empty(shape, pattern.dtype)
    yield Combine(pattern, source, target)
    return target if finish is None else finish(target)


def mismatch(ranks: Sequence[int], calls: Sequence[str]) -> Mismatch:
    callers = defaultdict(list)
    for rank, call in zip(ranks, calls, strict=True):
        callers[call].append(rank)
    sides = ", but ".join(f"{name_ranks(who)} called {call}" for call, who in callers.items())
    return Mismatch(
        f"{sides}. All ranks must make the same calls in the same order. "
        "Nothing was changed, and the job can go on."
    )
