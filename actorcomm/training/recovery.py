"""How a trainer's collectives go on after a loss."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

import msgspec

from actorcomm.arrays.dtypes import Array
from actorcomm.comm import exchanges, offers, reductions
from actorcomm.comm.channel import Channel
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Pending
from actorcomm.errors import MembershipChanged
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Dealer, Shares
from actorcomm.training.script import Waits, outcome

T = TypeVar("T")


def sum_named(channel: Channel, array: Array, what: str) -> Operation[Any]:
    """Of a host array, in place. It needs all members, and those whose `what` differs raise."""
    signature = exchanges.fit_text(f"{what}, {exchanges.describe(array.dtype, array.shape)}")
    plain = reductions.reduction_of("sum", array.dtype, array.shape, "auto")
    named = msgspec.structs.replace(
        plain, signature=signature, header=exchanges.header_of(signature)
    )
    return channel.all_reduce(named, array, array, strict=True)


def gather_named(channel: Channel, value: object, what: str) -> Waits[list[Any]]:
    """The same for a list of every member's value."""
    signature = exchanges.fit_text(what)
    telling = partial(offers.tell, signature, value)
    return outcome(channel.submit(Pending(Operation(signature), telling, None)))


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
