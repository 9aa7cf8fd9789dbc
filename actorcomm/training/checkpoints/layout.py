"""Which disks get a copy of a checkpoint, and which ranks write its parts there. It is pure."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

COPIES = 2


class Seat(NamedTuple):
    rank: int
    node: int
    host: str
    disk: str  # the same for ranks that see the same folder, and empty if it cannot be used


class Copy(NamedTuple):
    """One disk's."""

    scribe: int  # the rank that writes the parts which all have
    writer_of: dict[int, int]  # for each rank that has a part of its own

    @property
    def writers(self) -> set[int]:
        return {self.scribe, *self.writer_of.values()}


def lay_out(seats: Sequence[Seat], owners: Sequence[int], avoided: Collection[int]) -> list[Copy]:
    """The copies lie as far apart as can be, and on the disks of `avoided` ranks only at need."""
    disks: dict[str, list[Seat]] = {}
    for seat in seats:
        if seat.disk:
            disks.setdefault(seat.disk, []).append(seat)
    free, copies = list(disks.values()), list[Copy]()
    hosts, nodes = set[str](), set[int]()

    def drawbacks(disk: Sequence[Seat]) -> tuple[bool, ...]:
        return (
            any(seat.rank in avoided for seat in disk),
            any(seat.host in hosts for seat in disk),
            any(seat.node in nodes for seat in disk),
        )

    while free and len(copies) < COPIES:
        free.remove(best := min(free, key=drawbacks))
        hosts.update(seat.host for seat in best)
        nodes.update(seat.node for seat in best)
        ranks = sorted((seat.rank for seat in best), key=avoided.__contains__)
        copies.append(Copy(ranks[0], share_out(owners, ranks)))
    return copies


def share_out(ranks: Sequence[int], near: Sequence[int]) -> dict[int, int]:
    """Who goes to a disk for each of the `ranks`: itself if it is `near`, or those in turn."""
    own = set(near)
    far = [rank for rank in ranks if rank not in own]
    agents = {rank: near[-1 - turn % len(near)] for turn, rank in enumerate(far)}
    return {rank: agents.get(rank, rank) for rank in ranks}


def in_rounds(agents: Sequence[dict[int, int]]) -> list[dict[int, int]]:
    """Each round maps agents to one other rank that they act for."""
    clients: dict[int, list[int]] = {}
    for rank, agent in (pair for each in agents for pair in each.items()):
        if rank != agent:
            clients.setdefault(agent, []).append(rank)
    return [
        {agent: ranks[turn] for agent, ranks in clients.items() if turn < len(ranks)}
        for turn in range(max(map(len, clients.values()), default=0))
    ]
