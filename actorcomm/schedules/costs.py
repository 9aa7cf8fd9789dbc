"""How long an algorithm should take: its hops' latency, and its bytes at the narrowest place.

Sums are exact, because `sum` rounds differently from Python 3.12 on, and members must agree.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from actorcomm.schedules import flows, topology
from actorcomm.schedules.flows import FLOWS, Circle, Hop
from actorcomm.schedules.network import Network
from actorcomm.schedules.pattern import Kind
from actorcomm.schedules.topology import Level

MESSAGE_S = 5e-6  # what one more message in the same round costs its sender


class Edge(NamedTuple):
    sender: int
    receiver: int
    share: float  # of the whole array


class Phase(NamedTuple):
    hops: int  # one after another
    edges: list[Edge]
    is_relay: bool = False  # A single block passes from hop to hop, a piece at a time.


class Cost(NamedTuple):
    latency_s: float
    s_per_byte: float
    relay_s_per_byte: float

    def seconds(self, nbytes: int, piece_bytes: int) -> float:
        relayed = min(nbytes, piece_bytes)
        return self.latency_s + nbytes * self.s_per_byte + relayed * self.relay_s_per_byte


@lru_cache(256)
def cost(kind: Kind, algorithm: str, root: int | None, network: Network) -> Cost:
    costs = [phase_cost(phase, network) for phase in phases(kind, algorithm, root, network)]
    return Cost(*map(math.fsum, zip(Cost(0, 0, 0), *costs, strict=True)))


@lru_cache(16)
def meeting_s(network: Network) -> float:
    """The latencies along the longest path through a greeting, or a closing."""
    nodes, size = network.nodes, len(network.nodes)
    heard_at = [0.0] * size
    for reach in flows.doublings(size):
        givers = [(member + reach) % size for member in range(size)]
        heard_at = [
            max(heard_at[me], heard_at[giver] + network.link(nodes[me], nodes[giver]).latency)
            for me, giver in enumerate(givers)
        ]
    return max(heard_at)


def phases(kind: Kind, algorithm: str, root: int | None, network: Network) -> list[Phase]:
    """Who sends whom how much, without building any member's program."""
    layout, size = network.layout, len(network.nodes)
    if kind is not Kind.ALL_REDUCE:
        first = 0 if root is None else layout.order.index(root)
        order, flow = layout.order[first:] + layout.order[:first], FLOWS[algorithm]
        owners, rounds = size if root is None else 1, sum(1 for _ in flow(0, size))
        [phase] = _spreading([Level(Circle(flow, order, me), owners, rounds)] for me in range(size))
        return [_mirrored(phase) if kind is Kind.REDUCE_SCATTER else phase]
    if algorithm == "butterfly":
        return [_butterfly(layout)]
    up = _spreading(topology.levels(algorithm, layout, member) for member in range(size))
    return [*map(_mirrored, up), *reversed(up)]


def _spreading(members_levels: Iterable[list[Level]]) -> list[Phase]:
    by_depth: dict[int, Phase] = {}
    for levels in members_levels:
        share = 1.0
        for depth, (circle, owners, rounds) in enumerate(levels):
            phase = by_depth.setdefault(depth, Phase(rounds, [], owners == 1))
            phase.edges.extend(_edges(circle, owners, share / owners))
            share *= (circle.me < owners) / owners
    return list(by_depth.values())


def _edges(circle: Circle, owners: int, block_share: float) -> Iterator[Edge]:
    members, me, size = circle.members, circle.me, len(circle.members)
    if circle.flow is flows.ring:  # All laps at once, or 1,000 members would take seconds.
        hops = [Hop(me + 1, me + 2, size - 1)]
    else:
        hops = [hop for outward, _ in circle.rounds() for hop in outward]
    for peer, first, count in hops:
        start, stop = first % size, first % size + count
        owned = max(0, min(stop, owners) - start) + max(0, min(stop - size, owners))
        if owned and block_share:
            yield Edge(members[me], members[peer % size], owned * block_share)


def _mirrored(phase: Phase) -> Phase:
    return phase._replace(edges=[Edge(b, a, share) for a, b, share in phase.edges])


def _butterfly(layout: topology.Layout) -> Phase:
    edges, hops = [], 0
    for member in layout.order:
        partners, _, host, guest = topology.butterfly(layout, member)
        edges += [Edge(member, peer, 1) for peer in (*partners, host, guest) if peer is not None]
        hops = max(hops, len(partners) + 2 * (host is not None))
    return Phase(hops, edges)


def phase_cost(phase: Phase, network: Network) -> Cost:
    if not phase.edges:
        return Cost(0, 0, 0)
    # The load on each link, and on each way into and out of a node or, within one, a member.
    loads: dict[tuple[object, ...], float] = defaultdict(float)
    rates: dict[tuple[object, ...], float] = {}
    links = []
    for sender, receiver, share in phase.edges:
        a, b = network.nodes[sender], network.nodes[receiver]
        links.append(link := network.link(a, b))
        within = [("from member", sender), ("to member", receiver)]
        for place in within if a == b else [("from", a), ("to", b), ("link", a, b)]:
            loads[place] += share
            rates[place] = max(rates.get(place, 0), link.bandwidth)
    hop_s = math.fsum(link.latency for link in links) / len(links)
    hop_s_per_byte = math.fsum(1 / link.bandwidth for link in links) / len(links)
    busiest = max(Counter(edge.sender for edge in phase.edges).values())
    return Cost(
        phase.hops * hop_s + max(0, busiest - phase.hops) * MESSAGE_S,
        max(load / rates[place] for place, load in loads.items()),
        (phase.hops - 1) * hop_s_per_byte * phase.is_relay,
    )
