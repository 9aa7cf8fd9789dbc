"""Measures the links between a party's nodes, and gives every member's planner the same figures."""

import math
import mmap
from collections.abc import Generator
from typing import Any

import numpy as np

from actorcomm.arrays import values
from actorcomm.arrays.dtypes import Array
from actorcomm.comm import exchanges, offers
from actorcomm.comm.procedure import Party, Steps, Task
from actorcomm.schedules.network import Link, pair, survey_rounds
from actorcomm.schedules.pattern import Kind
from actorcomm.transports.base import Exchange, Move

SIGNATURE = "a survey of the links"
MAX_ROUNDS = 8
PING_BYTES, PINGS, PING_TRIES = 8, 4, 3
# Each in turn, until one takes this much longer than the pings: a burst says little about a link.
BULK_BYTES, ENOUGH_S = (64 << 10, 256 << 10, 1 << 20, 4 << 20), 0.008


def survey(party: Party, to_its_end: bool = False) -> Steps:
    """Its next round only, as a rule, so that no one call waits for them all."""
    nodes, progress = party.planner.network.nodes, party.planner.survey
    rounds, own = survey_rounds(nodes, MAX_ROUNDS), progress.own
    for partners in rounds[progress.rounds :]:
        partner, pings, quickest_s = partners.get(party.place), [], math.inf
        for _ in range(PING_TRIES):
            own_s, slowest_s = yield from _swap(party, partner, PING_BYTES, PINGS)
            pings.append(own_s / PINGS)
            quickest_s = min(quickest_s, slowest_s)
            progress.spent_s += slowest_s
        for nbytes in BULK_BYTES:
            own_s, slowest_s = yield from _swap(party, partner, nbytes, 1)
            progress.spent_s += slowest_s
            if slowest_s >= ENOUGH_S + quickest_s:
                break
        if partner is not None:
            own.append((partner, min(pings), nbytes / max(own_s - min(pings), own_s / 4)))
        progress.rounds += 1
        if progress.rounds < len(rounds) and not to_its_end:
            party.planner.survey_due = False  # until a call has moved data
            return
    task = Task(SIGNATURE, lambda _: offers.publish(SIGNATURE, values.pack(own, "links"), party))
    measured: dict[tuple[int, int], Link] = {}
    for place, rows in enumerate((yield from task.procedure(party))):
        for partner, latency_s, bytes_per_s in rows:
            # A link is as fast as its slower direction.
            other = measured.get(ends := pair(nodes[place], nodes[partner]))
            if other is not None:
                latency_s, bytes_per_s = (latency_s + other[0]) / 2, min(bytes_per_s, other[1])
            measured[ends] = Link(latency_s, bytes_per_s)
    party.planner.learn(measured)


def _swap(
    party: Party, partner: int | None, nbytes: int, repeats: int
) -> Generator[Exchange, Any, tuple[float, float]]:
    """Partners send each other this much at once, so many times in a row."""
    counts = tuple(nbytes * (place == partner) for place in range(len(party.ranks)))
    pattern = exchanges.pattern_of(
        Kind.ALL_TO_ALL, counts, algorithm="linear", sends=counts, longest=nbytes, repeats=repeats
    )
    source, target = _buffers(pattern.nbytes)
    yield exchanges.direct(party, SIGNATURE, Move(pattern, target, [source] * len(counts)))
    own_s, slowest_s = party.last_seconds
    return max(own_s, 1e-9), slowest_s


def _buffers(nbytes: int) -> Array:
    """Not from malloc, which would keep 10 MiB for each thread that has ever run a survey."""
    memory = mmap.mmap(-1, 2 * nbytes + 1, mmap.MAP_PRIVATE)
    both = np.frombuffer(memory, np.uint8, 2 * nbytes).reshape(2, nbytes)
    both.fill(1)
    return both
