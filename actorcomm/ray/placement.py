"""How many ranks go to which of a cluster's machines, which Ray calls nodes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from actorcomm.arrays.loops import MAX_MEMBERS

Resources = Mapping[str, float]

_ROUNDING = 1e-6  # Ray counts in ten-thousandths, so 0.3 holds three times 0.1.


class Share(NamedTuple):
    ranks: int
    machine: str | None  # Ray's id of it, or None for any that Ray has or gets


def demand_of(ranks: int, per_rank: Resources) -> dict[str, float]:
    """Ray hands out a fraction only of one unit."""
    totals = {name: amount * ranks for name, amount in per_rank.items() if amount}
    return {name: t if t < 1 else math.ceil(t - _ROUNDING) for name, t in totals.items()}


def share_out(
    n: int, per_rank: Resources, machines: Mapping[str, Resources], limit: int | None
) -> list[Share]:
    """Over the fewest machines, but two if there are, so that the state outlives one."""
    rooms = {name: _room(has, per_rank, limit) for name, has in machines.items()}
    usable = sorted(filter(rooms.__getitem__, rooms), key=rooms.__getitem__, reverse=True)
    chosen: list[str] = []
    room = 0
    for name in usable:
        if room < n or (len(chosen) < 2 and limit is None):
            chosen.append(name)
            room += rooms[name]
    turns = (name for turn in range(n) for name in chosen if turn < rooms[name])
    counts = Counter(name for _, name in zip(range(n), turns, strict=False))
    shares = [Share(count, name) for name, count in counts.items()]
    size = limit or max([1, *rooms.values()])  # of the machines that may yet come
    return shares + [Share(min(size, n - first), None) for first in range(room, n, size)]


def voters_needed(machines: Iterable[str]) -> int:
    """Beside the driver, so that no machine with these nodes has more than half of the votes."""
    votes = Counter(machines)
    return max(1, 2 * max(votes.values(), default=0) - votes.total())


def _room(has: Resources, per_rank: Resources, limit: int | None) -> int:
    fits = (int(has.get(name, 0) / need + _ROUNDING) for name, need in per_rank.items() if need)
    return min([limit or MAX_MEMBERS, *fits])
