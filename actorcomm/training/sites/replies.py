"""What sites tell each other at a round's end besides their changes, and what follows. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array


class Call(NamedTuple):
    """A round as it was opened."""

    number: int
    members: tuple[int, ...]
    sampled: tuple[int, ...]


class Reply(NamedTuple):
    """A site that is lost gives none, so its row of the table stays all zeros."""

    is_given: bool = True
    is_late: bool = False
    has_data: bool = True
    weight: float = 0.0
    loss: float = 0.0  # its mean


class Outcome(NamedTuple):
    """It is the same on all survivors."""

    number: int
    sampled: tuple[int, ...]
    weights: dict[int, float]  # of those whose changes count
    late: tuple[int, ...]
    lost: tuple[int, ...]
    loss: float
    skipped: bool
    is_hopeless: bool  # No site has any weight, and none that was left out could have had.


def table_of(call: Call, rank: int, reply: Reply) -> Array:
    """To be summed over the sites."""
    table = np.zeros((len(call.members), len(reply)))
    table[call.members.index(rank)] = reply
    return table


def judge(call: Call, table: Sequence[Sequence[float]]) -> Outcome:
    replies = dict(zip(call.members, map(Reply._make, table), strict=True))
    weights = {rank: reply.weight for rank, reply in replies.items() if reply.weight}
    late = tuple(rank for rank in call.sampled if replies[rank].is_late)
    lost = tuple(rank for rank in call.sampled if not replies[rank].is_given)
    total = math.fsum(weights.values())
    loss = sum(replies[r].loss * each for r, each in weights.items()) / total if total else math.nan
    could_give = (reply.has_data for rank, reply in replies.items() if rank not in call.sampled)
    is_hopeless = not (weights or late or lost or any(could_give))
    return Outcome(call.number, call.sampled, weights, late, lost, loss, not weights, is_hopeless)
