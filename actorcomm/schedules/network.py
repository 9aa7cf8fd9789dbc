"""What the members know about the links between their nodes, and the ring that suits those."""

import itertools
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from actorcomm.schedules.topology import Layout

HISTORY = 5  # measurements kept for each link
SLOW_LINK_FACTOR = 1.5  # Links that differ by less are alike, so that noise reorders no ring.
CHANGE_FACTOR = 2.0  # A figure that moves by less is the same.
MAX_MENDS = 64
SMALLEST_PIECE_BYTES = 64 << 10
CHEAP_PIECE_BYTES = 256 << 10  # Larger ones save no more time in system calls.
PIECE_S = 400e-6  # Links stand idle for a few of these while a pipeline fills and drains.
LARGEST_PIECE_BYTES = 8 << 20

Pair = tuple[int, int]  # two nodes, the lower first; the same one twice for the links within it
Sample = tuple[int, int, float, float]  # a pair, and a `Link` as it was once measured


class Link(NamedTuple):
    """A one-way `latency` in seconds, and the `bandwidth` each way in bytes a second."""

    latency: float
    bandwidth: float


ASSUMED_WITHIN = Link(10e-6, 4e9)
ASSUMED_BETWEEN = Link(100e-6, 125e6)


def pair(a: int, b: int) -> Pair:
    return (a, b) if a <= b else (b, a)


class LinkHistory:
    """Bad news counts at once, and good news when the median has followed it."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._samples: dict[Pair, deque[Link]] = {}
        self.extend(samples)

    def samples(self) -> list[Sample]:
        """Each link's, oldest first. Any thread may ask."""
        kept = self._samples.copy().items()
        return [(*ends, *link) for ends, links in kept for link in links.copy()]

    def extend(self, samples: Iterable[Sample]) -> None:
        for a, b, latency_s, bytes_per_s in samples:
            self.add({(a, b): Link(latency_s, bytes_per_s)})

    def add(self, measured: Mapping[Pair, Link]) -> None:
        for ends, link in measured.items():
            self._samples.setdefault(ends, deque(maxlen=HISTORY)).append(link)

    def network(self, nodes: Sequence[int]) -> "Network":
        present, links = set(nodes), []
        self._samples = {ends: kept for ends, kept in self._samples.items() if {*ends} <= present}
        for ends, samples in sorted(self._samples.items()):
            (latency, rate), usual = samples[-1], _median(samples)
            links.append((ends, Link(max(latency, usual[0]), min(rate, usual[1]))))
        return _network(tuple(nodes), tuple(links))


def _median(links: Sequence[Link]) -> Link:
    return Link(*(statistics.median(figures) for figures in zip(*links, strict=True)))


@dataclass(frozen=True, eq=False)
class Network:
    nodes: tuple[int, ...]  # of each member
    measured: Mapping[Pair, Link]

    def link(self, a: int, b: int) -> Link:
        """One that was not measured is taken to be like those that were."""
        return self.measured.get(pair(a, b)) or self._typical[a == b]

    def is_like(self, other: "Network") -> bool:
        if self.measured.keys() != other.measured.keys() or self.layout != other.layout:
            return False
        pairs = ((link, other.measured[ends]) for ends, link in self.measured.items())
        return all(
            max(both) <= CHANGE_FACTOR * min(both)
            for a, b in pairs
            for both in zip(a, b, strict=True)
        )

    @cached_property
    def _typical(self) -> dict[bool, Link]:
        typical = {True: ASSUMED_WITHIN, False: ASSUMED_BETWEEN}
        for within in typical:
            if alike := [link for (a, b), link in self.measured.items() if (a == b) == within]:
                typical[within] = _median(alike)
        return typical

    @cached_property
    def piece_bytes(self) -> int:
        """Small, but enough to keep a link busy for a round trip."""
        latency_s, bytes_per_s = self._typical[len(set(self.nodes)) == 1]
        wanted = max(2 * latency_s * bytes_per_s, min(PIECE_S * bytes_per_s, CHEAP_PIECE_BYTES))
        piece = 1 << (int(wanted) - 1).bit_length()
        return max(SMALLEST_PIECE_BYTES, min(piece, LARGEST_PIECE_BYTES))

    @cached_property
    def layout(self) -> Layout:
        ring = list(dict.fromkeys(self.nodes))
        for _ in range(MAX_MENDS):
            if (mended := self._without_slowest_link(ring)) is None:
                break
            ring = mended
        return Layout.of(self.nodes, ring)

    def _without_slowest_link(self, ring: list[int]) -> list[int] | None:
        """Cut that link and one other, and join the two arcs the other way round, if it pays."""

        def rate(a: int, b: int) -> float:
            return self.link(a, b).bandwidth

        slowest = min(range(len(ring)), key=lambda place: rate(ring[place - 1], ring[place]))
        path = ring[slowest:] + ring[:slowest]
        gains = {
            cut: min(rate(path[0], path[cut]), rate(path[cut - 1], path[-1]))
            for cut in range(2, len(path) - 1)
        }
        cut = max(gains, key=gains.__getitem__, default=0)
        if not cut or gains[cut] < SLOW_LINK_FACTOR * rate(path[0], path[-1]):
            return None
        return path[:cut] + path[: cut - 1 : -1]


@lru_cache(16)
def _network(nodes: tuple[int, ...], links: tuple[tuple[Pair, Link], ...]) -> Network:
    return Network(nodes, dict(links))


def survey_rounds(nodes: Sequence[int], most: int) -> list[dict[int, int]]:
    """Who measures with whom, so that no node is in two pairs at once. Neighbours come first."""
    hosts: dict[int, list[int]] = {}
    for member, node in enumerate(nodes):
        hosts.setdefault(node, []).append(member)
    rounds = [[(host[0], host[1]) for host in hosts.values() if len(host) > 1]]
    firsts = [host[0] for host in hosts.values()]
    busy: list[set[int]] = [set() for _ in range(most)]
    rounds += [[] for _ in busy]
    for reach, place in itertools.product(range(1, most), range(len(firsts))):
        if 2 * reach < len(firsts) or (2 * reach == len(firsts) and place < reach):
            ends = firsts[place], firsts[(place + reach) % len(firsts)]
            free = next((n for n, taken in enumerate(busy) if taken.isdisjoint(ends)), None)
            if free is not None:
                busy[free].update(ends)
                rounds[1 + free].append(ends)
    return [dict([*pairs, *((b, a) for a, b in pairs)]) for pairs in rounds if pairs]
