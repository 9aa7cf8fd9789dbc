"""Three ways to give every member every member's block. Run backwards, each one reduces.

A *block* is the part of an array that one member owns. A *round* is what one member sends at
once, and the receives and arithmetic that follow. All members count rounds alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from actorcomm.schedules.program import Code, Instruction, Place, receive, reduce, send


class Hop(NamedTuple):
    """Passes the blocks from `first` on, going round, to or from the position `peer`."""

    peer: int
    first: int
    blocks: int


Flow = Callable[[int, int], Iterator[tuple[list[Hop], list[Hop]]]]  # each round's hops out and in


def ring(me: int, size: int) -> Iterator[tuple[list[Hop], list[Hop]]]:
    for lap in range(size - 1):
        yield [Hop(me + 1, me - lap, 1)], [Hop(me - 1, me - lap - 1, 1)]


def tree(me: int, size: int) -> Iterator[tuple[list[Hop], list[Hop]]]:
    """What a member holds doubles in each round, so each block spreads by a binomial tree."""
    for reach in doublings(size):
        count = min(reach, size - reach)
        yield [Hop(me - reach, me, count)], [Hop(me + reach, me + reach, count)]


def linear(me: int, size: int) -> Iterator[tuple[list[Hop], list[Hop]]]:
    steps = range(1, size)
    yield (
        [Hop(me + step, me, 1) for step in steps],
        [Hop(me - step, me - step, 1) for step in steps],
    )


FLOWS: dict[str, Flow] = {"ring": ring, "tree": tree, "linear": linear}


def doublings(size: int) -> list[int]:
    return [1 << power for power in range((size - 1).bit_length())]


class Block(NamedTuple):
    given: Place  # where this member's data for it lies at first
    kept: Place  # where what it works out or receives goes
    nbytes: int

    def part(self, start: int, stop: int) -> "Block":
        start, stop = min(start, self.nbytes), min(stop, self.nbytes)
        return Block(self.given.plus(start), self.kept.plus(start), stop - start)


class Round(NamedTuple):
    sends: Sequence[Instruction] = ()
    work: Sequence[Instruction] = ()


class Circle(NamedTuple):
    """The members that one flow runs among, and this member's position among them."""

    flow: Flow
    members: Sequence[int]
    me: int

    def rounds(self) -> Iterator[tuple[list[Hop], list[Hop]]]:
        return self.flow(self.me, len(self.members))

    def unfold(self, hops: Iterable[Hop]) -> Iterator[tuple[int, int]]:
        """The member and the block of each transfer."""
        size = len(self.members)
        for peer, first, count in hops:
            for number in range(first, first + count):
                yield self.members[peer % size], number % size


def spread(circle: Circle, blocks: Sequence[Block]) -> Iterator[Round]:
    """Send this member's block from where it is given, and keep all others."""
    for outward, inward in circle.rounds():
        sends: list[Instruction] = []
        work: list[Instruction] = []
        for peer, number in circle.unfold(outward):
            given, kept, nbytes = blocks[number]
            sends += send(peer, given if number == circle.me else kept, nbytes)
        for peer, number in circle.unfold(inward):
            work += receive(peer, blocks[number].kept, blocks[number].nbytes)
        yield Round(_joined(sends), _joined(work))


def collect(circle: Circle, blocks: Sequence[Block], kernel: int, inbox: Place) -> Iterator[Round]:
    """Leave this member's block reduced over the circle, where it is kept."""
    partial = [block.given for block in blocks]
    for inward, outward in reversed(list(circle.rounds())):
        sends: list[Instruction] = []
        work: list[Instruction] = []
        for peer, number in circle.unfold(outward):
            sends += send(peer, partial[number], blocks[number].nbytes)
        arrived: dict[int, dict[int, Place]] = defaultdict(dict)
        free = inbox
        for peer, number in circle.unfold(inward):
            work += receive(peer, free, blocks[number].nbytes)
            arrived[number][peer], free = free, free.plus(blocks[number].nbytes)
        work = _joined(work)
        for number, inputs in arrived.items():
            inputs[circle.members[circle.me]] = partial[number]
            _, partial[number], nbytes = blocks[number]
            work += reduce(partial[number], [inputs[m] for m in sorted(inputs)], kernel, nbytes)
        yield Round(_joined(sends), work)


def _joined(transfers: Sequence[Instruction]) -> list[Instruction]:
    """Links are streams of bytes, so neighbouring transfers can be one."""
    joined: list[Instruction] = []
    for step in transfers:
        if joined:
            last = joined[-1]
            if last.code is Code.SEND:
                follows = last._replace(source_at=last.source_at + last.nbytes)
            else:
                follows = last._replace(target_at=last.target_at + last.nbytes)
            if follows[:-1] == step[:-1]:
                joined[-1] = last._replace(nbytes=last.nbytes + step.nbytes)
                continue
        joined.append(step)
    return joined


def pipeline(chunks: Iterable[Sequence[Round]]) -> Iterator[Instruction]:
    """Start one chunk in each turn, and then take every older one a round further.

    A send is thus queued a whole turn before its receive, and links stay busy during arithmetic.
    """
    running: list[Iterator[Sequence[Instruction]]] = []
    waiting = iter(chunks)
    while (rounds := next(waiting, None)) is not None or running:
        if rounds is not None:
            running.insert(0, _turns(rounds))
        for chunk in list(running):
            if (turn := next(chunk, None)) is None:
                running.remove(chunk)
            else:
                yield from turn


def _turns(rounds: Sequence[Round]) -> Iterator[Sequence[Instruction]]:
    work: Sequence[Instruction] = ()
    for each in rounds:
        yield [*work, *each.sends]
        work = each.work
    yield work
