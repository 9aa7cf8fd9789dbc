"""The table of collectives: what each must produce, and how its bandwidth is counted.

A size S is that of the whole array, as in nccl-tests. Where each rank gives or gets a part, S is
all the parts together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from actorcomm.schedules.flows import FLOWS
from actorcomm.schedules.topology import ALL_REDUCE_ALGORITHMS

ROOT = 0
ITEM_BYTES = 4


class Seat(NamedTuple):
    rank: int
    ranks: int
    elements: int  # in S

    @property
    def everyone(self) -> range:
        return range(self.ranks)

    @property
    def whole(self) -> range:
        return range(self.elements)

    @property
    def partner(self) -> int | None:
        """A ping-pong is between the first rank and the last, whose nodes differ if any do."""
        return {ROOT: self.ranks - 1, self.ranks - 1: ROOT}.get(self.rank)

    def part(self, rank: int) -> range:
        length = self.elements // self.ranks
        return range(rank * length, (rank + 1) * length)


class Piece(NamedTuple):
    """A stretch of a result: the sum of these ranks' inputs at these positions."""

    givers: Sequence[int]
    positions: range


def _others(count: int) -> float:
    return (count - 1) / count


@dataclass(frozen=True)
class Collective:
    name: str
    summary: str
    result: Callable[[Seat], list[Piece]]
    # The multiple of S that must cross the busiest link one way, with so many ends to link.
    traffic: Callable[[int], float]
    algorithms: Sequence[str] = ()
    has_parts: bool = False
    gives_part: bool = False
    has_data: bool = True
    in_place_too: bool = False
    traffic_is_per_rank: bool = False  # A host cannot merge what its ranks send.
    trips: int = 1  # per call

    def fit(self, nbytes: int, ranks: int) -> int:
        """The S that is measured: rounded up, if it must split into equal parts."""
        unit = ITEM_BYTES * (ranks if self.has_parts else 1)
        return -(-nbytes // unit) * unit if self.has_data else 0

    def link_bytes(self, nbytes: int, hosts: int, ranks_per_host: int) -> float:
        """The fewest payload bytes that must pass one way through the busiest host's link."""
        return nbytes * self.traffic(hosts) * (ranks_per_host if self.traffic_is_per_rank else 1)


def _summed(seat: Seat) -> list[Piece]:
    return [Piece(seat.everyone, seat.whole)]


def _stacked(seat: Seat) -> list[Piece]:
    return [Piece([giver], seat.part(0)) for giver in seat.everyone]


def _at_root(result: Callable[[Seat], list[Piece]]) -> Callable[[Seat], list[Piece]]:
    return lambda seat: result(seat) if seat.rank == ROOT else []


_FLOWS = tuple(FLOWS)
_TABLE = (
    Collective(
        "all-reduce",
        "Time a float32 sum for all ranks, in place and out of place.",
        _summed,
        lambda ends: 2 * _others(ends),
        ALL_REDUCE_ALGORITHMS,
        in_place_too=True,
    ),
    Collective("reduce", "Time a float32 sum for rank 0.", _at_root(_summed), lambda _: 1, _FLOWS),
    Collective(
        "broadcast",
        "Time a broadcast from rank 0.",
        lambda seat: [Piece([ROOT], seat.whole)],
        lambda _: 1,
        _FLOWS,
    ),
    Collective(
        "all-gather",
        "Time an all-gather into one array. A size is that of the result.",
        _stacked,
        _others,
        _FLOWS,
        has_parts=True,
        gives_part=True,
    ),
    Collective(
        "all-gather-list",
        "Time an all-gather into a list. A size is that of all its entries.",
        _stacked,
        _others,
        _FLOWS,
        has_parts=True,
        gives_part=True,
    ),
    Collective(
        "reduce-scatter",
        "Time a float32 sum of which each rank gets a part. A size is that of the input.",
        lambda seat: [Piece(seat.everyone, seat.part(seat.rank))],
        _others,
        _FLOWS,
        has_parts=True,
    ),
    Collective(
        "all-to-all",
        "Time an all-to-all. A size is that of all the parts of one rank.",
        lambda seat: [Piece([giver], seat.part(seat.rank)) for giver in seat.everyone],
        _others,
        has_parts=True,
        traffic_is_per_rank=True,
    ),
    Collective(
        "gather",
        "Time a gather to rank 0. A size is that of the result.",
        _at_root(_stacked),
        _others,
        has_parts=True,
        gives_part=True,
    ),
    Collective(
        "scatter",
        "Time a scatter from rank 0. A size is that of all the parts.",
        lambda seat: [Piece([ROOT], seat.part(seat.rank))],
        _others,
        has_parts=True,
    ),
    Collective(
        "barrier", "Time a barrier, which has no size.", lambda _: [], lambda _: 0, has_data=False
    ),
    Collective(
        "send-recv",
        "Time one way of a ping-pong between the first rank and the last.",
        lambda seat: [] if seat.partner is None else [Piece([seat.partner], seat.whole)],
        lambda _: 1,
        trips=2,
    ),
)
COLLECTIVES = {collective.name: collective for collective in _TABLE}
