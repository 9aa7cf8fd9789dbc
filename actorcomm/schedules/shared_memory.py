"""Collectives among the members of one host. They use three kinds of shared memory.

- A *slot* holds a member's header, and a small payload that all others read. Exchanges use two
  sets of slots in turn, so a member can post its next header while a slower one reads the last.
- A *cell* carries a reduction's input from one member to one other. Each pair has two cells and
  swaps them after every use, so that a member writes to the lines that it has just read. Between
  cores that share no cache, that is several times faster than taking lines back from the reader.
- The *area* holds a result that is too large for those. The host has one.

Every exchange opens with a greeting, in which each member posts its header and sees all others.
At the commit, all that a member still needs lies in shared memory, so it can finish alone.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from actorcomm.schedules.program import Code, Instruction, Place, Program, copy, meet, reduce

# The regions that a program is run with. More may follow SOURCE.
SLOTS, FRONT_CELLS, BACK_CELLS, HEADER, AREA, TARGET, SOURCE = range(7)

LINE_BYTES = 64  # Every element size divides it.
HEADER_BYTES = 1024
GREETING_STEP = 1


@dataclass(frozen=True, slots=True)
class Seat:
    """One member's place among `size`, and the sizes that its schedules are cut to."""

    index: int
    size: int
    payload_bytes: int = 256 << 10  # the most that a slot carries
    window_bytes: int = 1 << 20  # all the cells that one member writes
    piece_bytes: int = 512 << 10  # the most that a member reduces per round
    repeat_bytes: int = 32 << 10  # extra copying that is cheaper than meeting once more
    stream_area_from_bytes: int = 1 << 20
    stream_target_from_bytes: int = 8 << 20

    @property
    def slot_bytes(self) -> int:
        return HEADER_BYTES + self.payload_bytes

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

    def payload(self, member: int) -> Place:
        return self.slot(member).plus(HEADER_BYTES)

    def cell(self, writer: int, reader: int) -> Place:
        low, high = sorted((writer, reader))
        pair = high * (high - 1) // 2 + low
        return Place(FRONT_CELLS if writer < reader else BACK_CELLS, pair * self.cell_bytes)

    def fits_slot(self, nbytes: int) -> bool:
        return nbytes <= self.payload_bytes

    def reduces_at_once(self, nbytes: int) -> bool:
        return nbytes <= self.cell_bytes and (self.size - 2) * nbytes <= self.repeat_bytes


def greet(seat: Seat, header_bytes: int, opening: Iterable[Instruction], pause: bool) -> Program:
    """Run `opening`, post the header, and wait for all. Go on only if the headers are equal.

    With `pause`, never go on: the rest depends on what the headers say.
    """
    yield from opening
    yield from copy(seat.slot(seat.index), Place(HEADER), header_bytes)
    yield from meet(GREETING_STEP)
    if pause:
        yield Instruction(Code.PAUSE)
    else:
        yield Instruction(Code.MATCH, 0, 0, SLOTS, seat.slot_bytes, header_bytes)


def commit() -> Program:
    yield Instruction(Code.COMMIT)


def area_bytes(seat: Seat, kernel: int | None, nbytes: int) -> int:
    """How much of the area a reduction needs, or without a kernel, a gather."""
    if seat.size == 1:
        return 0
    if kernel is None:
        return 0 if seat.fits_slot(nbytes) else seat.size * nbytes
    return 0 if seat.reduces_at_once(nbytes) else nbytes


def open_combine(seat: Seat, kernel: int | None, nbytes: int) -> Program:
    """Send an input that is small enough along with the greeting."""
    if seat.size == 1 or area_bytes(seat, kernel, nbytes):
        return
    if kernel is None:
        yield from fill_slot(seat, [nbytes])
    else:
        for peer in seat.peers:
            yield from copy(seat.cell(seat.index, peer), Place(SOURCE), nbytes)


def finish_combine(
    seat: Seat, kernel: int | None, nbytes: int, shared: Mapping[int, Place]
) -> Program:
    """All that follows the greeting. `shared` holds the inputs that peers can read in place."""
    me, in_area = seat.index, area_bytes(seat, kernel, nbytes)
    if in_area:
        if kernel is None:
            yield from fill_area(me * nbytes, [nbytes])
        else:
            yield from _reduce_into_area(seat, kernel, nbytes, shared)
        yield from commit()
        yield from copy(
            Place(TARGET), Place(AREA), in_area, in_area >= seat.stream_target_from_bytes
        )
        return
    yield from commit()
    if seat.size == 1:
        yield from copy(Place(TARGET), Place(SOURCE), nbytes)
    elif kernel is None:
        for member in range(seat.size):
            yield from copy(Place(TARGET, member * nbytes), seat.payload(member), nbytes)
    elif nbytes:
        inputs = [Place(SOURCE) if m == me else seat.cell(m, me) for m in range(seat.size)]
        yield from reduce(Place(TARGET), inputs, kernel, nbytes)
        yield Instruction(Code.SWAP)


def fill_slot(seat: Seat, part_sizes: Sequence[int]) -> Program:
    yield from _concatenate(seat.payload(seat.index), part_sizes)


def fill_area(at: int, part_sizes: Sequence[int]) -> Program:
    """Write this member's stretch of the area, and wait until all have written theirs."""
    yield from _concatenate(Place(AREA, at), part_sizes)
    yield from meet(GREETING_STEP + 1)


def _concatenate(target: Place, part_sizes: Sequence[int]) -> Program:
    for part, nbytes in enumerate(part_sizes):
        yield from copy(target, Place(SOURCE + part), nbytes)
        target = target.plus(nbytes)


def _reduce_into_area(seat: Seat, kernel: int, nbytes: int, shared: Mapping[int, Place]) -> Program:
    """In each round, every member passes each peer a piece, and reduces the pieces that it gets."""
    me, size = seat.index, seat.size
    most = min(seat.piece_bytes, seat.cell_bytes)
    steps = itertools.count(GREETING_STEP + 1)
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
        yield Instruction(Code.SWAP)
    yield from meet(next(steps))
