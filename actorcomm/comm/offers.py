"""Exchanges of values whose sizes only their senders know.

Each member's note holds the outline of what it offers, and all work out the same move from the
notes. A member guesses that they will be as they were last time, and if all guess alike and are
right about their own, the exchange runs without a pause. An outline too long for a note is
gathered in an exchange of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack
import numpy as np

from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.values import ALIGN_BYTES, NO_DATA, Packed, Reader
from actorcomm.comm import exchanges
from actorcomm.comm.exchanges import MAX_NOTE_BYTES, digest, header_of, pattern_of
from actorcomm.comm.procedure import Finish, Party, Raised, Steps, Task
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.transports.base import Exchange, Move

MAX_GUESSES = 1024
MAX_GUESSED_BYTES = 64 << 10  # of all members' outlines
_TOO_LONG = b"\xc1"  # No msgpack begins with it.
_NOTHING = Reader(0, False, None, lambda data, start: None)


class Recipe(NamedTuple):
    pattern: Pattern
    finish: Callable[..., Any]  # takes the target, after the source if that is not copied to it
    on_gpu: bool

    def move(self, party: Party, sources: Sequence[Array]) -> Move:
        form = (self.pattern.nbytes,), NO_DATA.dtype
        target = sides.empty(*form, True) if self.on_gpu else party.pool.empty(*form)
        finish = self.finish if self.pattern.keeps_own else partial(self.finish, sources[0])
        return Move(self.pattern, target, sources, finish)


Cook = Callable[[Party, Sequence[bytes]], Recipe | Raised]  # from each member's outline


def offer(
    signature: str, outline: bytes, sources: Sequence[Array], cook: Cook, party: Party
) -> Exchange:
    """`cook` must depend on nothing but the signature and its own arguments."""
    note = outline
    if len(outline) > MAX_NOTE_BYTES:
        note = _TOO_LONG + digest(outline) + len(outline).to_bytes(8, "little")

    def move_for(notes: Sequence[bytes], outlines: Sequence[bytes]) -> Move:
        recipe = cook(party, outlines)
        if isinstance(recipe, Raised):
            return exchanges.nothing_but(recipe)
        if len(party.guesses) >= MAX_GUESSES:
            party.guesses.clear()
        if sum(map(len, outlines)) <= MAX_GUESSED_BYTES:
            header = header_of(signature, note, digest(msgpack.packb(notes)))
            party.guesses[signature, note] = header, recipe
        return recipe.move(party, sources)

    def plan(notes: tuple[bytes, ...]) -> Move:
        if not any(each.startswith(_TOO_LONG) for each in notes):
            return move_for(notes, notes)
        return _gather_outlines(
            notes,
            outline,
            lambda outlines: exchanges.fixed(party, signature, move_for(notes, outlines)),
        )

    if (guess := party.guesses.get((signature, note))) is None:
        header = header_of(signature, note, b"?")
        return exchanges.planned(party, signature, header, None, plan, sources)
    return exchanges.planned(party, signature, guess[0], guess[1].move(party, sources), plan)


def _gather_outlines(
    notes: Sequence[bytes], own: bytes, then: Callable[[list[bytes]], Exchange]
) -> Move:
    counts = [int.from_bytes(n[-8:], "little") if n.startswith(_TOO_LONG) else 0 for n in notes]
    pattern = pattern_of(Kind.ALL_GATHER, tuple(counts), brief=False)

    def finish(data: Array) -> Exchange:
        blocks = zip(notes, pattern.starts, counts, strict=True)
        return then([data[at : at + count].tobytes() or note for note, at, count in blocks])

    target = np.empty(pattern.nbytes, NO_DATA.dtype)
    return Move(pattern, target, (np.frombuffer(own, NO_DATA.dtype),), finish)


def reader_of(outline: bytes) -> Reader:
    return values.reader(outline) if outline else _NOTHING


def spreading(party: Party, readers: Sequence[Reader], algorithm: str, only: int | None) -> Recipe:
    """Every member gets every value: as a list, or just that of the place `only`."""
    me, copies = party.place, not readers[party.place].is_joined
    counts = tuple(reader.nbytes for reader in readers)
    pattern = pattern_of(
        Kind.ALL_GATHER, counts, algorithm=algorithm, align=ALIGN_BYTES, keeps_own=copies
    )

    blocks = [(reader.read, at) for reader, at in zip(readers, pattern.starts, strict=True)]
    on_gpu = any(reader.goes_to_gpu for reader in readers)
    if copies:
        return Recipe(pattern, _reading(blocks, only), on_gpu)

    def finish(own: Array, target: Array) -> Any:
        blocks_here = [*blocks[:me], (lambda *_: readers[me].read(own, 0), 0), *blocks[me + 1 :]]
        return _reading(blocks_here, only)(target)

    return Recipe(pattern, finish, on_gpu)


def _reading(blocks: Sequence[tuple[Callable[..., Any], int]], only: int | None) -> Finish:
    if only is None:
        return lambda target: [read(target, at) for read, at in blocks]
    read, start = blocks[only]
    return lambda target: read(target, start)


def publish(signature: str, packed: Packed, party: Party, algorithm: str = "auto") -> Exchange:
    """Its value is the list of all members' values."""

    def cook(party: Party, outlines: Sequence[bytes]) -> Recipe:
        return spreading(party, [*map(reader_of, outlines)], algorithm, None)

    return offer(signature, packed.outline, (packed.data,), cook, party)


def share(signature: str, packed: Packed, party: Party, algorithm: str = "auto") -> Steps:
    """The same as a step of a procedure."""
    return Task(signature, partial(publish, signature, packed, algorithm=algorithm)).procedure(
        party
    )


def tell(signature: str, value: object, party: Party) -> Steps:
    return share(signature, values.pack(value, "news"), party)


def deal(signature: str, parts: Sequence[Packed], only: int | None, party: Party) -> Exchange:
    """Give each member its part. Its value is the list of those got, or that from place `only`."""
    outlines = [part.outline for part in parts]
    outline = msgpack.packb(outlines if len(set(outlines)) > 1 else outlines[:1])
    sources = [part.data for part in parts]
    return offer(signature, outline, sources, partial(_dealing, only), party)


def _dealing(only: int | None, party: Party, outlines: Sequence[bytes]) -> Recipe:
    rows = [msgpack.unpackb(outline) for outline in outlines]
    known = {part: reader_of(part) for part in {part for row in rows for part in row}}
    readers = [known[row[party.place % len(row)]] for row in rows]
    own = rows[party.place]
    pattern = pattern_of(
        Kind.ALL_TO_ALL,
        tuple(reader.nbytes for reader in readers),
        align=ALIGN_BYTES,
        sends=tuple(known[own[place % len(own)]].nbytes for place in range(len(rows))),
        longest=max(reader.nbytes for reader in known.values()),
    )
    blocks = [(reader.read, at) for reader, at in zip(readers, pattern.starts, strict=True)]
    return Recipe(pattern, _reading(blocks, only), any(each.goes_to_gpu for each in readers))
