"""Joins the transfers of many pieces into one exchange, and takes apart what arrives.

Both happen on the compressor. Only `travel` runs on the communicator.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.pool import BufferPool
from actorcomm.comm import exchanges, offers
from actorcomm.comm.exchanges import digest, fit_text, pattern_of
from actorcomm.comm.procedure import Party, Steps, Summand
from actorcomm.comm.reductions import reduction_of
from actorcomm.compression.piece import Deal, Encoded, Form, Gather, Spread, Sum, Transfer
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.transports.base import Move

ALIGN_BYTES = 8


class Shipment(NamedTuple):
    travel: Callable[[Party], Steps]
    unpack: Callable[[Any], list[Any]]  # makes an answer for each transfer from the travel's value
    nbytes: int  # of the encodings


class Shipper(NamedTuple):
    signature: str
    algorithm: str
    place: int
    pool: BufferPool

    def ship(self, transfers: Sequence[Any], gpu: bool) -> Shipment:
        """They are of one `kind_of`."""
        ways = {Sum: self._sum, Gather: self._gather, Deal: self._deal, Spread: self._spread}
        return ways[type(transfers[0])](transfers, gpu)  # type: ignore[operator, no-any-return]

    def _sum(self, transfers: Sequence[Sum], gpu: bool) -> Shipment:
        flat = transfers[0].values
        edges = [*itertools.accumulate((each.values.size for each in transfers), initial=0)]
        spans = [slice(*ends) for ends in itertools.pairwise(edges)]
        if len(transfers) > 1:
            room = self._room(edges[-1] * flat.itemsize, gpu)
            flat = sides.view(room, 0, (edges[-1],), flat.dtype)
            for span, each in zip(spans, transfers, strict=True):
                sides.copy(flat[span], each.values)
        summand = Summand(
            reduction_of(transfers[0].op, flat.dtype, flat.shape, self.algorithm), flat, None, None
        )

        def travel(party: Party) -> Steps:
            return (yield exchanges.fixed(party, self.signature, exchanges.move_of(party, summand)))

        return Shipment(travel, lambda sums: [sums[span] for span in spans], flat.nbytes)

    def _gather(self, transfers: Sequence[Gather], gpu: bool) -> Shipment:
        packed = values.pack([each.encoded for each in transfers], "an encoding")
        travel = partial(offers.share, self.signature, packed, algorithm=self.algorithm)
        nbytes = sum(part.nbytes for each in transfers for part in each.encoded or ())
        return Shipment(travel, _by_transfer, nbytes)

    def _deal(self, transfers: Sequence[Deal], gpu: bool) -> Shipment:
        crates, me = _crates(transfers), self.place
        sends = tuple(crate.nbytes * (place != me) for place, crate in enumerate(crates))
        counts = tuple(crates[me].nbytes * (place != me) for place in range(len(crates)))
        pattern = pattern_of(Kind.ALL_TO_ALL, counts, sends=sends, longest=max(*sends, *counts))
        sources = [self._room(nbytes, gpu) for nbytes in sends]
        for place, (crate, source) in enumerate(zip(crates, sources, strict=True)):
            if place != me:
                crate.fill(source, [each.parts[place] for each in transfers])

        def unpack(target: Array) -> list[Any]:
            others = [at for place, at in enumerate(pattern.starts) if place != me]
            opened = [crates[me].open(target, at) for at in others]
            return [[each[number] for each in opened] for number in range(len(transfers))]

        return Shipment(self._travel(crates, pattern, sources, gpu), unpack, sum(sends))

    def _spread(self, transfers: Sequence[Spread], gpu: bool) -> Shipment:
        crates = _crates(transfers)
        counts = tuple(crate.nbytes for crate in crates)
        pattern = pattern_of(Kind.ALL_GATHER, counts, algorithm=self.algorithm)
        source = self._room(counts[self.place], gpu)
        crates[self.place].fill(source, [each.encoded for each in transfers])

        def unpack(target: Array) -> list[Any]:
            blocks = zip(crates, pattern.starts, strict=True)
            return _by_transfer([crate.open(target, at) for crate, at in blocks])

        return Shipment(self._travel(crates, pattern, [source], gpu), unpack, source.nbytes)

    def _travel(
        self, crates: Sequence["_Crate"], pattern: Pattern, sources: Sequence[Array], gpu: bool
    ) -> Callable[[Party], Steps]:
        # A user's codec may give other forms on another rank, and that must be a Mismatch.
        forms = digest(repr([crate.starts for crate in crates]).encode()).hex()
        signature = fit_text(f"{self.signature} in the form #{forms}")
        move = Move(pattern, self._room(pattern.nbytes, gpu), sources)

        def travel(party: Party) -> Steps:
            return (yield exchanges.fixed(party, signature, move))

        return travel

    def _room(self, nbytes: int, gpu: bool) -> Array:
        return sides.empty((nbytes,), BYTE, True) if gpu else self.pool.empty((nbytes,), BYTE)


def kind_of(transfer: Transfer) -> object:
    return (transfer.values.dtype, transfer.op) if isinstance(transfer, Sum) else type(transfer)


def on_side(answer: Any, gpu: bool) -> Any:
    if isinstance(answer, list | tuple):
        return type(answer)(on_side(each, gpu) for each in answer)
    return (
        answer if answer is None or sides.on_gpu(answer) == gpu else sides.convert(answer, gpu=gpu)
    )


class _Crate:
    """Encodings of known forms, one after another."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self._forms = forms
        sizes = (math.prod(shape) * dtype.itemsize for form in forms for dtype, shape in form)
        padded = (-(-nbytes // ALIGN_BYTES) * ALIGN_BYTES for nbytes in sizes)
        self.starts = [*itertools.accumulate(padded, initial=0)]
        self.nbytes = self.starts[-1]

    def open(self, buffer: Array, at: int) -> list[Encoded]:
        starts = iter(self.starts)
        return [
            tuple(sides.view(buffer, at + next(starts), shape, dtype) for dtype, shape in form)
            for form in self._forms
        ]

    def fill(self, buffer: Array, encodings: Sequence[Encoded]) -> None:
        buffer.fill(0)  # No stale memory may leave through the gaps.
        chained = itertools.chain.from_iterable
        for room, part in zip(chained(self.open(buffer, 0)), chained(encodings), strict=True):
            sides.copy(room, part)


def _crates(transfers: Sequence[Deal | Spread]) -> list[_Crate]:
    """One for each member."""
    return [_Crate(forms) for forms in zip(*(each.forms for each in transfers), strict=True)]


def _by_transfer(by_member: Sequence[Sequence[Any]]) -> list[Any]:
    return [list(column) for column in zip(*by_member, strict=True)]
