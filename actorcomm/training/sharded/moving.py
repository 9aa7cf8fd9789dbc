"""Brings each member the pieces that it wants, from its peers or from a checkpoint.

They move a few keys at a time, and each batch commits on all members or on none. So a rank holds
little more than its share meanwhile, and a second loss finds every key in one place or the other.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from actorcomm.arrays import values
from actorcomm.comm import offers
from actorcomm.comm.procedure import Task
from actorcomm.errors import CheckpointError, MembershipChanged
from actorcomm.rank.communicator import Communicator
from actorcomm.training.checkpoints import Keeper, Saved
from actorcomm.training.recovery import gather_named, recover
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sharded import transfers
from actorcomm.training.sharded.pieces import Piece, Store, holding_of, pieces_of
from actorcomm.training.sharded.transfers import Holding, Plan, Stock

SIGNATURE = "a trainer's exchange of shards"

Take = Callable[[str, list[Piece]], None]  # a key's fragments in order, or none if nothing changes


def take_stock(
    comm: Communicator, store: Store, drafts: Collection[str], wants: Holding
) -> Waits[list[Stock]]:
    own = holding_of(store), list(drafts), wants
    told = yield from gather_named(comm._channel, own, SIGNATURE)
    return [Stock(has, set(its_drafts), its_wants) for has, its_drafts, its_wants in told]


def carry_out(comm: Communicator, plan: Plan, store: Store, take: Take) -> Waits[None]:
    me = comm.index
    for keys in plan.batches():
        moves = [each for key in keys for each in plan.transfers[key]]
        parts: list[list[Any]] = [[] for _ in comm.members]
        for _, taker, key, start, stop in (each for each in moves if each.giver == me):
            piece = next(each for each in store[key] if each.start <= start < each.stop)
            parts[taker].append((key, tuple(piece.cut(start, stop))))
        arrived, parts[me] = parts[me], []
        if any(each.giver != each.taker for each in moves):
            packed = [values.pack(part, "a shard") if part else values.NOTHING for part in parts]
            task = Task(SIGNATURE, partial(offers.deal, SIGNATURE, packed, None), None)
            for part in (yield from outcome(comm._channel.start(task))):
                arrived += part or ()
        fragments: dict[str, list[Piece]] = {key: [] for key in keys}
        for key, fields in arrived:
            fragments[key].append(Piece(*fields))
        for key in keys:
            take(key, sorted(fragments.pop(key), key=lambda piece: piece.start))


def read_checkpoint(
    comm: Communicator,
    keeper: Keeper,
    saved: Saved | None,
    check: Callable[[Mapping[str, Any]], None],
    wants: Callable[[Mapping[str, Any]], Holding],
    take: Take,
) -> Waits[Saved | None]:
    """The newest one, unless that is `saved` already. After a loss, a key may be taken again."""
    if saved is not None and set(saved.openers) != set(comm._engine.standing.members):
        saved = None
    while True:
        try:
            if (saved := saved or (yield from keeper.resume())) is not None:
                check(saved.state)
                yield from _distribute(comm, saved, wants(saved.state), take)
            return saved
        except MembershipChanged:  # It may have been one who reads.
            saved = None
            yield from recover(comm)


def _distribute(comm: Communicator, saved: Saved, wants: Holding, take: Take) -> Waits[None]:
    """In each round, a member opens one more of the parts that it reads."""
    lacking = {key: list(stretches) for key, stretches in wants.items()}
    found: Store = {}

    def collect(key: str, fragments: list[Piece]) -> None:
        for piece in fragments:
            lacking[key] = transfers.without(lacking[key], (piece.start, piece.stop))
            found.setdefault(key, []).append(piece)
        if fragments and not lacking[key]:
            del lacking[key]
            take(key, sorted(found.pop(key), key=lambda piece: piece.start))

    readers = saved.readers
    counts = yield from gather_named(comm._channel, len(readers), SIGNATURE)
    for turn in range(max(1, *counts)):
        store = pieces_of(saved.state["learner"])
        if turn < len(readers):
            store = {key: [Piece(*each) for each in own] for key, own in readers[turn]().items()}
        plan = transfers.plan((yield from take_stock(comm, store, (), lacking)), are_in_place=False)
        yield from carry_out(comm, plan, store, collect)
    if plan.missing:
        raise CheckpointError(
            f"the checkpoint has nothing for {plan.missing[0]}, so it is of another model or "
            "another split of it. To start afresh, give another checkpoint_dir."
        )
