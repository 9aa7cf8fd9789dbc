"""The algorithms' names, and how each arranges the members in circles."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.schedules import flows
from actorcomm.schedules.flows import FLOWS, Circle
from actorcomm.schedules.pattern import Kind

ALL_REDUCE_ALGORITHMS = ("ring", "tree", "butterfly", "hierarchical", "torus", "linear")
_TORUS = re.compile(r"torus:dimensions=([1-9][0-9]?)")


def check_algorithm(kind: Kind, algorithm: object) -> str:
    if type(algorithm) is str and algorithm == "auto":
        return algorithm
    if kind is not Kind.ALL_REDUCE:
        require_choice("algorithm", algorithm, ("auto", *FLOWS))
    elif not (isinstance(algorithm, str) and algorithm.startswith("torus:")):
        require_choice("algorithm", algorithm, ("auto", *ALL_REDUCE_ALGORITHMS))
    elif not _TORUS.fullmatch(algorithm):
        raise InvalidArgument(f"a torus is written torus or torus:dimensions=3; got {algorithm!r}")
    return str(algorithm)


class Layout(NamedTuple):
    """The members, node by node in the order of the ring."""

    order: tuple[int, ...]
    hosts: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, nodes: Sequence[int], node_order: Sequence[int]) -> "Layout":
        turn = {node: place for place, node in enumerate(node_order)}
        order = tuple(sorted(range(len(nodes)), key=lambda member: turn[nodes[member]]))
        return cls(order, tuple(tuple(host) for _, host in groupby(order, nodes.__getitem__)))


class Level(NamedTuple):
    """One step down in an all-reduce: the circle's first `owners` split what is left among them."""

    circle: Circle
    owners: int
    rounds: int  # of the longest circle at this level, so that all members stay in step


def levels(algorithm: str, layout: Layout, member: int) -> list[Level]:
    """An all-reduce other than the butterfly reduces down these, and spreads back up."""
    order, size = layout.order, len(layout.order)
    me = order.index(member)
    if algorithm == "tree":
        return [Level(Circle(flows.tree, order, me), 1, len(flows.doublings(size)))]
    if algorithm == "linear":
        return [Level(Circle(flows.linear, order, me), size, 1)]
    if algorithm == "hierarchical":
        return _by_host(layout.hosts, member)
    found = _TORUS.fullmatch(algorithm)
    dimensions = 1 if algorithm == "ring" else int(found[1]) if found else 2
    axes, stride = [], 1
    for side in torus_sides(size, dimensions):
        position = me // stride % side
        line = order[me - position * stride :: stride][:side]
        axes.append(Level(Circle(flows.ring, line, position), side, side - 1))
        stride *= side
    return axes


def _by_host(hosts: Sequence[Sequence[int]], member: int) -> list[Level]:
    """Each host has as many rings to the others as the smallest has members."""
    number, host = next(item for item in enumerate(hosts) if member in item[1])
    rings, seat = min(map(len, hosts)), host.index(member)
    within = Level(
        Circle(flows.tree, host, seat), rings, len(flows.doublings(max(map(len, hosts))))
    )
    if seat >= rings:
        return [within, Level(Circle(flows.ring, (member,), 0), 1, len(hosts) - 1)]
    across = Circle(flows.ring, [other[seat] for other in hosts], number)
    return [within, Level(across, len(hosts), len(hosts) - 1)]


def torus_sides(size: int, dimensions: int) -> list[int]:
    """As even as the factors allow. A prime number of members makes one ring."""
    sides = [1] * dimensions
    for factor in reversed(_prime_factors(size)):
        sides[sides.index(min(sides))] *= factor
    return sorted(side for side in sides if side > 1)


def _prime_factors(number: int) -> list[int]:
    factor = next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)
    return [factor, *_prime_factors(number // factor)] if number > 1 else []


class Pairing(NamedTuple):
    """A member's part in a butterfly. Those past a power of two fold into a neighbour first."""

    partners: list[int | None]  # in each round; none for a member that has folded
    number: int  # Its bits say in which rounds this member's input is the second.
    host: int | None  # the member that this one folds into
    guest: int | None  # the member that folds into this one


def butterfly(layout: Layout, member: int) -> Pairing:
    order, size = layout.order, len(layout.order)
    me, power = order.index(member), 1 << size.bit_length() - 1
    spare, reaches = size - power, flows.doublings(power)
    if me < 2 * spare and me % 2:
        return Pairing([None] * len(reaches), 0, order[me - 1], None)
    number = me // 2 if me < 2 * spare else me - spare
    others = [number ^ reach for reach in reaches]
    partners: list[int | None] = [order[other + min(other, spare)] for other in others]
    return Pairing(partners, number, None, order[me + 1] if me < 2 * spare else None)
