"""How a trainer's collectives go on after a loss."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from actorcomm.errors import MembershipChanged
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Dealer, Shares
from actorcomm.training.script import Waits, outcome

T = TypeVar("T")


def recover(comm: Communicator) -> Waits[None]:
    """Acknowledge the losses. Without state, a sync admits nobody, and nobody drains at it."""
    door = "a trainer's recovery"
    yield from outcome(comm._custody.sync(door, None, None, None, ends_step=False))


def cover(
    comm: Communicator,
    dealer: Dealer,
    batch: range,
    attempt: Callable[[Shares], Generator[Any, None, T | None]],
) -> Generator[Any, None, T]:
    """Deal a batch, and the pieces of each rank that is lost, until an attempt has a result.

    An attempt computes what is new in this rank's share, and keeps what it has computed before.
    """
    shares = dealer.deal(batch, comm.members)
    while True:
        try:
            if (result := (yield from attempt(shares))) is not None:
                return result
        except MembershipChanged:
            yield from recover(comm)
        shares = dealer.redeal(shares, [rank for rank in shares if rank in comm.members])
