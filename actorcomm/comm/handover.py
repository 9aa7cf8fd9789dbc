"""Moves state from donors to takers in checked chunks, so no step of it takes long.

A donor's arrays are read where they lie. A view change starts the handover again, from whichever
donors then live.
"""

import bisect
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.comm import offers
from actorcomm.comm.procedure import Party, Raised, Steps, Task
from actorcomm.errors import InvalidArgument, StateLost, name_ranks

CHUNK_BYTES = 8 << 20
MAX_TRIES = 3
MAX_DIRECT_TAKERS = 2  # For more, a broadcast takes less of the donor's link.

_OUTLINE = -1  # It counts as a chunk.


class Parcel:
    """A value, cut as if `values.pack` had joined its arrays. Raises `InvalidArgument`."""

    def __init__(self, value: object) -> None:
        writer = values.Writer()
        self.outline = writer.outline(value, "state")
        self.nbytes, self._on_gpu = writer.nbytes, writer.on_gpu
        self._arrays = [(at, array) for at, array in writer.arrays if array.nbytes]
        self._starts = [at for at, _ in self._arrays]
        self._open: tuple[int, Array] | None = None

    def chunk(self, number: int) -> Array | bytes:
        if number == _OUTLINE:
            return self.outline
        start, stop = _span(number, self.nbytes)
        first = max(0, bisect.bisect(self._starts, start) - 1)
        pieces = []
        for index in range(first, bisect.bisect_left(self._starts, stop)):
            at, array = self._arrays[index]
            low, high = max(start, at), min(stop, at + array.nbytes)
            if low < high:
                pieces.append((low - start, _slice(self._bytes_of(index), low - at, high - at)))
        if len(pieces) == 1 and pieces[0][1].nbytes == stop - start:
            return sides.convert(pieces[0][1], gpu=self._on_gpu)
        joined = sides.zeros((stop - start,), BYTE, self._on_gpu)
        for at, piece in pieces:
            sides.copy(_slice(joined, at, at + piece.nbytes), piece)
        return joined

    def _bytes_of(self, index: int) -> Array:
        """One that is not dense is copied once, and kept only while its chunks go."""
        if self._open is None or self._open[0] != index:
            self._open = index, sides.flat_bytes(sides.convert(self._arrays[index][1]))
        return self._open[1]


class Handover:
    """`donors` has the place from which each member takes its state, or None if it takes none."""

    def __init__(self, door: str, party: Party, donors: Sequence[int | None]) -> None:
        self._door, self._party, self._donors = door, party, donors
        takers = Counter(donor for donor in donors if donor is not None)
        self._is_broadcast = {
            donor: count > MAX_DIRECT_TAKERS or count == len(donors) - 1
            for donor, count in takers.items()
        }
        self._parcel: Parcel | None = None
        self._reader: values.Reader | None = None
        self._data = values.NO_DATA
        self._damaged: list[int] = []

    def run(self, parcel: Parcel | InvalidArgument | None) -> Steps:
        """Returns what this member has taken, in a list of one or none. It may be `Raised`."""
        party = self._party
        self._parcel = parcel if isinstance(parcel, Parcel) else None
        claim = str(parcel) if isinstance(parcel, InvalidArgument) else parcel and parcel.nbytes
        sizes = yield from offers.tell(self._door, claim, party)
        for rank, complaint in zip(party.ranks, sizes, strict=True):
            if isinstance(complaint, str):
                return Raised(InvalidArgument(f"on rank {rank}, {complaint}"))
        due = {
            donor: [*range(_OUTLINE, -(-sizes[donor] // CHUNK_BYTES))]
            for donor in self._is_broadcast
        }
        for _ in range(MAX_TRIES if due else 0):
            for number in sorted(set().union(*due.values())):
                yield from self._pass(number, [donor for donor in due if number in due[donor]])
            reports = yield from offers.tell(self._door, self._damaged, party)
            due, self._damaged = {}, []
            for donor, damaged in zip(self._donors, reports, strict=True):
                if damaged and donor is not None:
                    due.setdefault(donor, []).extend(damaged)
            if not due:
                break
        if due:
            return Raised(_damaged(name_ranks(party.ranks[donor] for donor in due)))
        return [] if self._reader is None else [self._reader.read(self._data, 0)]

    def _pass(self, number: int, senders: list[int]) -> Steps:
        party, own = self._party, values.NOTHING
        me, source = party.place, self._donors[party.place]
        if me in senders:
            assert self._parcel is not None
            chunk = self._parcel.chunk(number)
            own = values.pack((_checksum(chunk), chunk), "state")
        for is_broadcast in sorted({self._is_broadcast[donor] for donor in senders}):
            given = own if self._is_broadcast.get(me) is is_broadcast else values.NOTHING
            if is_broadcast:
                begin = partial(offers.publish, self._door, given)
            else:
                parts = [given if donor == me else values.NOTHING for donor in self._donors]
                begin = partial(offers.deal, self._door, parts, None)
            arrivals = yield from Task(self._door, begin).procedure(party)
            if source is not None and arrivals[source] is not None:
                self._take(number, *arrivals[source])

    def _take(self, number: int, checksum: int, chunk: Any) -> None:
        if _checksum(chunk) != checksum or (number != _OUTLINE and self._reader is None):
            self._damaged.append(number)
        elif number != _OUTLINE:
            sides.copy(_slice(self._data, *_span(number, self._data.nbytes)), chunk)
        elif self._reader is None:
            self._reader = values.reader(chunk)
            self._data = sides.empty((self._reader.nbytes,), BYTE, self._reader.goes_to_gpu)


def _span(number: int, nbytes: int) -> tuple[int, int]:
    return number * CHUNK_BYTES, min(nbytes, (number + 1) * CHUNK_BYTES)


def _slice(data: Array, start: int, stop: int) -> Array:
    return sides.view(data, start, (stop - start,), BYTE)


def _checksum(chunk: Array | bytes) -> int:
    return zlib.crc32(chunk if isinstance(chunk, bytes) else sides.convert(chunk, gpu=False).data)


def _damaged(donors: str) -> StateLost:
    return StateLost(
        f"the state from {donors} failed its checksum {MAX_TRIES} times. Either a thread changes "
        "it during sync(), or memory or the network is faulty."
    )
