"""Lets a trainer without shards resume from a checkpoint that has them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from actorcomm.rank.communicator import Communicator
from actorcomm.training.checkpoints import Keeper, Saved
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits
from actorcomm.training.sharded.moving import read_checkpoint
from actorcomm.training.sharded.pieces import Piece, is_elementwise, join


def put_together(
    comm: Communicator,
    keeper: Keeper,
    saved: Saved,
    check: Callable[[Mapping[str, Any]], None],
    replica: Replica,
) -> Waits[Saved | None]:
    learner: dict[str, Any] = {"params": {}, "moments": {}}

    def take(name: str, fragments: list[Piece]) -> None:
        like = replica.params[name]
        _, _, weights, moments = join(fragments, np.empty(like.size, like.dtype), np.empty)
        learner["params"][name] = weights.reshape(like.shape)
        if moments:
            learner["moments"][name] = {
                kind: each.reshape(like.shape) if is_elementwise(kind, each) else each
                for kind, each in moments.items()
            }

    wants = {name: [(0, each.size)] for name, each in replica.params.items() if each.size}
    found = yield from read_checkpoint(comm, keeper, saved, check, lambda _: wants, take)
    if found is None:
        return None
    return Saved(found.state | {"learner": found.state["learner"] | learner}, [])
