"""How ranks agree on the parameters that a step has used, and on the buffers' new values."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actorcomm.arrays.dtypes import Array
from actorcomm.rank.communicator import Communicator
from actorcomm.training.recovery import sum_named
from actorcomm.training.replica import Buffers
from actorcomm.training.script import Waits, outcome
from actorcomm.training.tally import Tally


class Touched(NamedTuple):
    """On any rank."""

    used: Sequence[str]
    moved: Sequence[str]
    values: Array  # of those buffers, for their `commit`


def agree(
    comm: Communicator,
    tally: Tally,
    used: Collection[str],
    buffers: Buffers,
    what: str = "what a step has touched",
) -> Waits[Touched]:
    """It sums the `tally`, which may have more in it. All earlier operations have ended then."""
    tally.enter_names(used, buffers.moved())
    yield from outcome(sum_named(comm._channel, tally.array, what))
    values = buffers.pack(moved := tally.moved, comm.rank == comm.leader)
    if moved:
        yield from outcome(sum_named(comm._channel, values, "a step's changes to buffers"))
    return Touched(tally.used, moved, values)
