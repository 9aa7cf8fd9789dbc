"""Collectives as sends, receives and reductions, for any number of members.

A program reads SOURCE, leaves its result in TARGET, and has AREA for scratch. Large arrays are cut
into *chunks*, which go through the whole algorithm one behind the other. A chunk is so large that
each of its transfers is about one *piece*.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from actorcomm.schedules import flows, topology
from actorcomm.schedules.flows import FLOWS, Block, Circle, Round
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.program import (
    AREA,
    SOURCE,
    STREAM_FROM_BYTES,
    TARGET,
    Place,
    Program,
    copy,
    receive,
    reduce,
    send,
)
from actorcomm.schedules.topology import Layout, Level


class Choice(NamedTuple):
    """How an exchange is run. It must be the same on all members."""

    algorithm: str
    layout: Layout
    piece_bytes: int  # a multiple of every element size


def reduces_once(algorithm: str, size: int) -> bool:
    """Whether one kernel call sees all of an element's inputs, so that no partial sum travels."""
    return size <= 2 or algorithm == "linear"


def schedule(pattern: Pattern, choice: Choice, member: int, kernel: int) -> Program:
    if len(choice.layout.order) == 1:
        return copy(Place(TARGET), Place(SOURCE), pattern.counts[0] * pattern.keeps_own)
    match pattern.kind:
        case Kind.ALL_REDUCE:
            return flows.pipeline(_all_reduce(pattern, choice, member, kernel))
        case Kind.REDUCE_SCATTER:
            return flows.pipeline(_reduce_scatter(pattern, choice, member, kernel))
        case Kind.ALL_GATHER:
            return flows.pipeline(_all_gather(pattern, choice, member))
        case Kind.ALL_TO_ALL:
            return _all_to_all(pattern, choice.piece_bytes, member)


def _all_reduce(
    pattern: Pattern, choice: Choice, member: int, kernel: int
) -> Iterator[list[Round]]:
    algorithm, layout, piece = choice
    whole = Block(Place(SOURCE), Place(TARGET), pattern.nbytes)
    chunk_bytes = piece if algorithm in ("tree", "butterfly") else piece * len(layout.order)
    chunks = (whole.part(at, at + chunk_bytes) for at in range(0, whole.nbytes, chunk_bytes))
    if algorithm == "butterfly":
        pairing = topology.butterfly(layout, member)
        return (_butterfly(pairing, chunk, kernel) for chunk in chunks)
    levels = topology.levels(algorithm, layout, member)
    return (_down_and_up(levels, chunk, pattern.dtype.itemsize, kernel) for chunk in chunks)


def _down_and_up(levels: Sequence[Level], share: Block, itemsize: int, kernel: int) -> list[Round]:
    if not levels:
        return []
    circle, owners, rounds = levels[0]
    items = share.nbytes // itemsize
    edges = [-(-items * n // owners) * itemsize for n in range(len(circle.members) + 1)]
    blocks = [share.part(start, stop) for start, stop in pairwise(edges)]
    down = _padded(flows.collect(circle, blocks, kernel, Place(AREA)), rounds)
    if len(blocks) > 1:
        blocks[circle.me] = blocks[circle.me]._replace(given=blocks[circle.me].kept)
    below = _down_and_up(levels[1:], blocks[circle.me], itemsize, kernel)
    return down + below + _padded(flows.spread(circle, blocks), rounds)


def _padded(rounds: Iterable[Round], length: int) -> list[Round]:
    listed = list(rounds)
    return listed + [Round()] * (length - len(listed))


def _butterfly(pairing: topology.Pairing, chunk: Block, kernel: int) -> list[Round]:
    (partial, total, nbytes), (partners, number, host, guest) = chunk, pairing
    if host is not None:
        back = Round((), [*receive(host, total, nbytes)])
        return [Round([*send(host, partial, nbytes)]), *[Round()] * len(partners), back]
    rounds = []
    for turn, peer in enumerate([guest, *partners]):
        if peer is None:
            rounds.append(Round())
            continue
        # All who work out a sum put its inputs in the same order, and so get the same bits.
        inputs = [Place(AREA), partial] if number << 1 >> turn & 1 else [partial, Place(AREA)]
        work = [*receive(peer, Place(AREA), nbytes), *reduce(total, inputs, kernel, nbytes)]
        rounds.append(Round([*send(peer, partial, nbytes)] if turn else (), work))
        partial = total
    return [*rounds, Round() if guest is None else Round([*send(guest, total, nbytes)])]


def _circle(choice: Choice, member: int) -> Circle:
    order = choice.layout.order
    return Circle(FLOWS[choice.algorithm], order, order.index(member))


def _sliced(blocks: Sequence[Block], piece: int) -> Iterator[list[Block]]:
    for at in range(0, max(block.nbytes for block in blocks), piece):
        yield [block.part(at, at + piece) for block in blocks]


def _reduce_scatter(
    pattern: Pattern, choice: Choice, member: int, kernel: int
) -> Iterator[list[Round]]:
    circle, blocks = _circle(choice, member), []
    for owner in circle.members:
        start = pattern.starts[owner]
        kept = Place(TARGET) if owner == member else Place(AREA, start)
        blocks.append(Block(Place(SOURCE, start), kept, pattern.counts[owner]))
    inbox = Place(AREA, 0 if reduces_once(choice.algorithm, len(blocks)) else pattern.nbytes)
    for chunk in _sliced(blocks, choice.piece_bytes):
        yield list(flows.collect(circle, chunk, kernel, inbox))


def _all_gather(pattern: Pattern, choice: Choice, member: int) -> Iterator[list[Round]]:
    circle, stream = _circle(choice, member), pattern.nbytes >= STREAM_FROM_BYTES
    blocks = [
        Block(Place(SOURCE), Place(TARGET, pattern.starts[owner]), pattern.counts[owner])
        for owner in circle.members
    ]
    for chunk in _sliced(blocks, choice.piece_bytes):
        first, *rest = flows.spread(circle, chunk)
        given, kept, nbytes = chunk[circle.me]
        own = copy(kept, given, nbytes * pattern.keeps_own, stream)
        yield [Round(first.sends, [*own, *first.work]), *rest]


def _all_to_all(pattern: Pattern, piece: int, member: int) -> Program:
    size, stream = len(pattern.counts), pattern.nbytes >= STREAM_FROM_BYTES

    def one_round(at: int) -> list[Round]:
        def length(nbytes: int) -> int:
            return max(0, min(piece, nbytes - at))

        own = Place(TARGET, pattern.starts[member] + at), Place(SOURCE + member, at)
        sends, work = [], [*copy(*own, length(pattern.counts[member]), stream)]
        for step in range(1, size):
            taker, giver = (member + step) % size, (member - step) % size
            sends += [*send(taker, Place(SOURCE + taker, at), length(pattern.sends[taker]))]
            target = Place(TARGET, pattern.starts[giver] + at)
            work += receive(giver, target, length(pattern.counts[giver]))
        return [Round(sends, work)]

    for _ in range(pattern.repeats):
        yield from flows.pipeline(map(one_round, range(0, pattern.longest, piece)))
