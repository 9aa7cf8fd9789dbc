"""Collectives among the members of one host. They use three kinds of shared memory.

- A *slot* holds a member's header, and a payload that all others read. Exchanges use two sets of
  slots in turn, so a member can post its next header while a slower one reads the last.
- A *cell* carries data from one member to one other. Each pair has two cells and swaps them after
  every use, so that a member writes to the lines that it has just read. Between cores that share
  no cache, that is several times faster than taking lines back from the reader.
- The *area* holds the result of a large all-reduce, whose target may be the caller's own. The host
  has one. All other targets are private until the commit, and are filled as the data comes.

Every exchange opens with a greeting, in which each member posts its header and sees all others.
At the commit, all that a member still needs lies in shared memory, so it can finish alone.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec

from actorcomm.schedules.pattern import CLAIM_BYTES, LINE_BYTES, Kind, Pattern
from actorcomm.schedules.program import (
    AREA,
    BACK_CELLS,
    FRONT_CELLS,
    HEADER,
    SLOTS,
    SOURCE,
    STREAM_FROM_BYTES,
    TARGET,
    Code,
    Instruction,
    Place,
    Program,
    commit,
    copy,
    meet,
    reduce,
)

LOCATION_BYTES = 16  # Before its header, a member says where peers can read its input, if they can.
PAYLOAD_AT = 256
_GREETING_STEP, _OPENING_STEP, _FIRST_STEP = 1, 2, 3
_SWAP = Instruction(Code.SWAP)


class Seat(msgspec.Struct, frozen=True):
    """One member's place among `size`, and the sizes that its schedules are cut to."""

    index: int
    size: int
    payload_bytes: int = 512 << 10  # of a slot, whose halves are used in turn
    window_bytes: int = 1 << 20  # all the cells that one member writes
    piece_bytes: int = 512 << 10  # the most that a member reduces per round
    relay_bytes: int = 256 << 10  # the most that it passes on per round in other collectives
    repeat_bytes: int = 32 << 10  # extra copying that is cheaper than meeting once more
    stream_area_from_bytes: int = 1 << 20
    stream_target_from_bytes: int = STREAM_FROM_BYTES

    @property
    def slot_bytes(self) -> int:
        return PAYLOAD_AT + self.payload_bytes

    @property
    def cell_bytes(self) -> int:
        return self.window_bytes // max(1, self.size - 1) // LINE_BYTES * LINE_BYTES

    @property
    def cells_bytes(self) -> int:
        """The size of the front cells, and of the back ones."""
        return self.size * (self.size - 1) // 2 * self.cell_bytes

    @property
    def peers(self) -> list[int]:
        return [member for member in range(self.size) if member != self.index]

    def slot(self, member: int) -> Place:
        return Place(SLOTS, member * self.slot_bytes)

    def payload(self, member: int, turn: int) -> Place:
        return self.slot(member).plus(PAYLOAD_AT + turn % 2 * self.payload_bytes // 2)

    def cell(self, writer: int, reader: int) -> Place:
        low, high = sorted((writer, reader))
        pair = high * (high - 1) // 2 + low
        return Place(FRONT_CELLS if writer < reader else BACK_CELLS, pair * self.cell_bytes)

    def reduces_at_once(self, nbytes: int) -> bool:
        return nbytes <= self.cell_bytes and (self.size - 2) * nbytes <= self.repeat_bytes


class Body(NamedTuple):
    """An exchange without its greeting. `rest` runs once all members have run their `opening`."""

    opening: Iterable[Instruction]
    rest: Iterable[Instruction]


def greet(seat: Seat, header_bytes: int, body: Body | None) -> Program:
    """Post the header, and wait for all. Without a body, or if the claims differ, pause."""
    yield from body.opening if body else ()
    yield from copy(seat.slot(seat.index), Place(HEADER), header_bytes)
    yield from meet(_GREETING_STEP)
    if body is None:
        yield Instruction(Code.PAUSE)
    else:
        yield Instruction(Code.MATCH, 0, 0, SLOTS, seat.slot_bytes, LOCATION_BYTES + CLAIM_BYTES)
        yield from body.rest


def after_pause(body: Body, pattern: Pattern) -> Program:
    yield from body.opening
    if pattern.longest:
        yield from meet(_OPENING_STEP)
    yield from body.rest


def area_bytes(seat: Seat, pattern: Pattern) -> int:
    is_large = pattern.kind is Kind.ALL_REDUCE and not seat.reduces_at_once(pattern.nbytes)
    return pattern.nbytes if is_large and seat.size > 1 else 0


def body(seat: Seat, pattern: Pattern, kernel: int, shared: Mapping[int, Place]) -> Body:
    """`shared` holds the inputs of a large all-reduce that peers can read in place."""
    nbytes, stream = pattern.nbytes, pattern.nbytes >= seat.stream_target_from_bytes
    if seat.size == 1:
        own = copy(Place(TARGET), Place(SOURCE), pattern.counts[0] * pattern.keeps_own)
        return Body((), [*commit(), *own])
    if area_bytes(seat, pattern):
        reduction = _reduce_into_area(seat, kernel, nbytes, shared)
        result = copy(Place(TARGET), Place(AREA), nbytes, stream)
        return Body((), itertools.chain(reduction, commit(), result))
    match pattern.kind:
        case Kind.ALL_REDUCE:
            whole = [(Place(SOURCE), nbytes)] * seat.size
            return _reduce_parts(seat, whole, kernel, seat.cell_bytes, False)
        case Kind.REDUCE_SCATTER:
            places = [Place(SOURCE, start) for start in pattern.starts]
            parts = list(zip(places, pattern.counts, strict=True))
            return _reduce_parts(
                seat, parts, kernel, min(seat.relay_bytes, seat.cell_bytes), stream
            )
        case Kind.ALL_GATHER if seat.size > 2:
            return _gather_from_slots(seat, pattern)
        case Kind.ALL_GATHER:
            own_part = (Place(SOURCE), pattern.counts[seat.index])
            return _pass_parts(seat, pattern, [own_part] * seat.size)
        case Kind.ALL_TO_ALL:
            parts = [(Place(SOURCE + taker), count) for taker, count in enumerate(pattern.sends)]
            return _pass_parts(seat, pattern, parts)


_Part = tuple[Place, int]  # what this member has for another
_Half = Callable[[int], Program]  # the writing or the reading in a round, by offset


def _in_rounds(longest: int, piece: int, write: _Half, read: _Half) -> Body:
    """The last round is read after the commit, so no closing barrier is needed."""

    def rest() -> Program:
        for step, at in enumerate(range(piece, longest, piece), _FIRST_STEP):
            yield from read(at - piece)
            yield from write(at)
            yield from meet(step)
        yield from commit()
        if longest:
            yield from read((longest - 1) // piece * piece)

    return Body(write(0), rest())


def _length(nbytes: int, at: int, piece: int) -> int:
    return max(0, min(piece, nbytes - at))


def _fill_cells(seat: Seat, parts: list[_Part], piece: int) -> _Half:
    def write(at: int) -> Program:
        for peer in seat.peers:
            source, nbytes = parts[peer]
            yield from copy(
                seat.cell(seat.index, peer), source.plus(at), _length(nbytes, at, piece)
            )

    return write


def _reduce_parts(seat: Seat, parts: list[_Part], kernel: int, piece: int, stream: bool) -> Body:
    me, (own, nbytes) = seat.index, parts[seat.index]

    def read(at: int) -> Program:
        inputs = [own.plus(at) if m == me else seat.cell(m, me) for m in range(seat.size)]
        yield from reduce(Place(TARGET, at), inputs, kernel, _length(nbytes, at, piece), stream)
        yield _SWAP

    longest = max(nbytes for _, nbytes in parts)
    return _in_rounds(longest, piece, _fill_cells(seat, parts, piece), read)


def _collect_blocks(
    seat: Seat,
    pattern: Pattern,
    piece: int,
    own: Place,
    write: _Half,
    where: Callable[[int, int], Place],
    after: Iterable[Instruction] = (),
) -> Body:
    """`where` finds a giver's piece, by its offset."""
    me, stream = seat.index, pattern.nbytes >= seat.stream_target_from_bytes

    def keep(giver: int, source: Place, at: int) -> Program:
        nbytes = _length(pattern.counts[giver], at, piece) * (giver != me or pattern.keeps_own)
        return copy(Place(TARGET, pattern.starts[giver] + at), source, nbytes, stream)

    # A large input comes from memory, which costs least during the slow stores to the target.
    def write_all(at: int) -> Program:
        yield from keep(me, own.plus(at), at) if stream else ()
        yield from write(at)

    def read(at: int) -> Program:
        yield from () if stream else keep(me, own.plus(at), at)
        for giver in seat.peers:
            yield from keep(giver, where(giver, at), at)
        yield from after

    return _in_rounds(pattern.longest, piece, write_all, read)


def _pass_parts(seat: Seat, pattern: Pattern, parts: list[_Part]) -> Body:
    me, piece = seat.index, min(seat.relay_bytes, seat.cell_bytes)
    write, own = _fill_cells(seat, parts, piece), parts[me][0]
    return _collect_blocks(
        seat, pattern, piece, own, write, lambda giver, _: seat.cell(giver, me), [_SWAP]
    )


def _gather_from_slots(seat: Seat, pattern: Pattern) -> Body:
    me, piece = seat.index, seat.payload_bytes // 2

    def where(giver: int, at: int) -> Place:
        return seat.payload(giver, at // piece)

    def write(at: int) -> Program:
        return copy(where(me, at), Place(SOURCE, at), _length(pattern.counts[me], at, piece))

    return _collect_blocks(seat, pattern, piece, Place(SOURCE), write, where)


def _reduce_into_area(seat: Seat, kernel: int, nbytes: int, shared: Mapping[int, Place]) -> Program:
    """In each round, every member passes each peer a piece, and reduces the pieces that it gets."""
    me, size = seat.index, seat.size
    most = min(seat.piece_bytes, seat.cell_bytes)
    steps = itertools.count(_FIRST_STEP)
    for start in range(0, nbytes, most * size):
        piece = min(most, -(-(nbytes - start) // (size * LINE_BYTES)) * LINE_BYTES)
        edges = [min(nbytes, start + member * piece) for member in range(size + 1)]
        if me not in shared:
            for peer in seat.peers:
                source = Place(SOURCE, edges[peer])
                yield from copy(seat.cell(me, peer), source, edges[peer + 1] - edges[peer])
        if len(shared) < size:
            yield from meet(next(steps))
        at, readable = edges[me], {**shared, me: Place(SOURCE)}
        inputs = [readable[m].plus(at) if m in readable else seat.cell(m, me) for m in range(size)]
        stream = nbytes >= seat.stream_area_from_bytes
        yield from reduce(Place(AREA, at), inputs, kernel, edges[me + 1] - at, stream)
        yield _SWAP
    yield from meet(next(steps))
