"""Puts together the transport that suits where a group's members are."""

import os
from typing import NamedTuple

from actorcomm.arrays.loops import FLAG_BYTES, Lane, Link
from actorcomm.arrays.pool import BufferPool
from actorcomm.errors import InvalidArgument
from actorcomm.schedules.planner import Planner
from actorcomm.schedules.shared_memory import Seat
from actorcomm.telemetry.meter import Meter
from actorcomm.transports.base import Transport
from actorcomm.transports.broker_client import BrokerClient
from actorcomm.transports.linked import LinkStages
from actorcomm.transports.links import LaneLinks
from actorcomm.transports.scheduled import ScheduledTransport
from actorcomm.transports.segment import Segment
from actorcomm.transports.shm import HostStages

TRANSPORTS = ("auto", "shm", "tcp", "nccl", "gloo", "mpi")


class Seating(NamedTuple):
    """One member's place in one group in one view."""

    view: int
    name: str  # the same on all members, and never used again within the view
    place: int
    ranks: tuple[int, ...]
    nodes: tuple[int, ...]
    neighbours: int  # how many of the job's ranks run on this member's node
    planner: Planner
    pool: BufferPool
    meter: Meter


class _Pace(NamedTuple):
    # Longer than the hops between threads: a rank that took them must not push its peers into them.
    caller_patience_ns: int
    awake_ns: int
    link_awake_ns: int


_CROWDED = _Pace(250_000, 300_000, 100_000)
# A virtual core that goes idle can take milliseconds to come back, by which time its peer sleeps
# too, round after round. So with a core for each rank, a wait stays awake for longer than that.
_ROOMY = _Pace(1_000_000, 20_000_000, 2_000_000)


def open_transport(seating: Seating, broker: BrokerClient | None, choice: str) -> Transport:
    _, name, place, ranks, nodes, neighbours, planner, pool, meter = seating
    size, is_one_host = len(nodes), len(set(nodes)) == 1
    if choice == "shm" and not is_one_host:
        raise InvalidArgument(
            'transport="shm" needs all ranks on one node; use "auto", which adds TCP between nodes'
        )
    host = None
    if is_one_host and (choice != "tcp" or size == 1):
        seat = Seat(place, size)
        host = HostStages(seat, Segment(seat, broker, name))
    lane = host.segment.lane if host else Lane(bytearray(size * FLAG_BYTES), place, size, 0, 0)
    pace = _CROWDED if neighbours > len(os.sched_getaffinity(0)) else _ROOMY
    patience_ns, lane.awake_ns, lane.link_awake_ns = pace

    def watch(member: int, link: Link) -> None:
        link.count_into(meter.link_counters(ranks[member], link.is_tcp))

    links = LaneLinks(lane, broker, name, place, nodes, choice == "tcp", watch)
    peers = [member for member in range(size) if member != place]
    linked = LinkStages(place, size, planner, pool)
    return ScheduledTransport(peers, lane, links, linked, host, patience_ns)
