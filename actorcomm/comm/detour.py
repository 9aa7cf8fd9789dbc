"""Exchanges whose data is on a GPU, or goes through a library.

Such an exchange becomes several of our own transport's: the greeting, a muster that settles the
route and the turn, and a last one that commits. A library works between those, on a private target.
So the commit and the view change are the same as ever, and an abort only has to be survived.
"""

from collections.abc import Callable, Generator
from typing import Any

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.comm import exchanges, folding
from actorcomm.comm.muster import NO_SEAT, Entry, Reach, Way, choose_route
from actorcomm.comm.procedure import (
    Detour,
    Interruption,
    Party,
    Pending,
    Raised,
    Request,
    Steps,
)
from actorcomm.comm.staging import on_side, room_on_side
from actorcomm.errors import Unavailable
from actorcomm.schedules.crossing import is_folding_cheaper
from actorcomm.schedules.pattern import Kind
from actorcomm.telemetry import ring
from actorcomm.telemetry.meter import Meter
from actorcomm.transports.base import Move
from actorcomm.transports.carry import Carrier
from actorcomm.transports.library import Library


def with_detours(steps: Steps, pending: Pending, party: Party, group: str, meter: Meter) -> Steps:
    """The same steps, but for each `Detour` that they would be answered with."""
    if pending.marks:
        this_rank.require().follow(pending.marks)
    value, has_detoured = None, False
    while not isinstance(value, Raised):
        try:
            request = steps.send(value)
        except StopIteration as end:
            value = end.value
            break
        if isinstance(value := (yield request), Detour):
            value = yield from _Trip(value, pending, party, group, meter).make()
            has_detoured = True
    if has_detoured and this_rank.gpu is not None:
        this_rank.require().drain()
    return value


class _Trip:
    def __init__(
        self, detour: Detour, pending: Pending, party: Party, group: str, meter: Meter
    ) -> None:
        this_rank.work_here()  # Another thread may have found the GPU since this one began.
        self._signature, self._move = detour.signature, detour.plan()
        self._pending, self._party, self._group, self._meter = pending, party, group, meter
        self._uses_gpu = any(map(sides.on_gpu, (self._move.target, *self._move.sources)))
        self._stamp = 0

    def make(self) -> Steps:
        pattern, target, sources, finish, _ = self._move
        if pattern.longest and len(self._party.ranks) == 1:
            sides.copy(
                *(sides.view(each, 0, (pattern.longest,), BYTE) for each in (target, sources[0]))
            )
        elif pattern.longest:
            result = yield from self._travel()
            if isinstance(result, Raised):
                return result
            if result is not target:
                sides.copy(sides.flat_bytes(target), sides.flat_bytes(result))
        return target if finish is None else finish(target)

    def _travel(self) -> Steps:
        """Returns the target's bytes, wherever they have landed."""
        party, pattern = self._party, self._move.pattern
        library, reach = self._find_library()
        seat = exchanges.digest(library.seat) if library and library.seat else NO_SEAT
        with party.fabric.queueing(self._group) as stamp:
            note = Entry(stamp, self._uses_gpu, reach, seat).encode()
            notes = yield exchanges.swapping(party, self._signature, note)
            entries = [*map(Entry.decode, notes)]
            route = choose_route(party.fabric.choice.transport, party.ranks, entries)
            if isinstance(route, Unavailable):
                return Raised(route)
            self._stamp = max(entry.stamp for entry in entries)
            is_mixed = route.way is Way.MIXED
            folds = is_mixed and is_folding_cheaper(party.planner, pattern, route.places)
            if route.notice and self._uses_gpu:
                party.fabric.choice.say_once(
                    f"GPU arrays cross the host's memory, because {route.notice}"
                )
            if route.way is Way.LIBRARY:
                assert library is not None
                result = yield from self._through(library, route.places)
            elif folds:
                fold = folding.Fold(self._move, self._signature, party, route.places)
                yield from fold.gather_shares()
                if library is not None:
                    yield from self._call(library, route.places, fold.reduce_on_gpus)
        if route.way is Way.LIBRARY:
            assert library is not None
            yield exchanges.direct(party, self._signature, exchanges.nothing_but(None))
            self._pending.bytes_sent += pattern.given_by(party.place)
            self._pending.algorithm = library.name
        elif folds:
            result = yield from fold.spread_shares()
            self._pending.bytes_sent += 0 if library is None else pattern.nbytes
            self._pending.algorithm = folding.ALGORITHM
        else:
            result = yield from self._over_own_links()
        return result

    def _find_library(self) -> tuple[Library | None, Reach]:
        choice = self._party.fabric.choice
        if choice.transport == "auto" and this_rank.available() is None:
            return None, Reach.NO
        if isinstance(library := choice.get(), Unavailable):
            return None, Reach.BROKEN
        return library, Reach.NO if library is None else Reach.YES

    def _over_own_links(self) -> Steps:
        pattern, target, sources, _, private = self._move
        staged = {id(source): source for source in sources}
        staged = {key: on_side(source, gpu=False) for key, source in staged.items()}
        if sides.on_gpu(target):
            target, private = room_on_side(target, False, self._party.pool), True
        move = Move(pattern, target, [staged[id(source)] for source in sources], None, private)
        return (yield exchanges.direct(self._party, self._signature, move))

    def _through(self, library: Library, places: tuple[int, ...]) -> Steps:
        (pattern, target, sources, _, private), party = self._move, self._party
        if sides.on_gpu(target) != library.on_gpu or not private:
            target = room_on_side(sides.flat_bytes(target), library.on_gpu, party.pool)
        is_dealt = pattern.kind is Kind.ALL_TO_ALL
        lengths = pattern.sends if is_dealt else [sources[0].nbytes]
        if pattern.kind is Kind.ALL_GATHER:
            lengths = [pattern.counts[party.place]]
        given: list[Array] = [
            on_side(sides.view(source, 0, (length,), BYTE), library.on_gpu)
            for source, length in zip(sources, lengths, strict=True)
        ]
        flat = sides.flat_bytes(target)
        yield from self._call(library, places, lambda carrier: carrier.carry(pattern, flat, given))
        return target

    def _call(
        self, library: Library, places: tuple[int, ...], work: Callable[[Carrier], None]
    ) -> Generator[Request, Any, None]:
        party = self._party
        ranks, place = tuple(party.ranks[each] for each in places), places.index(party.place)
        party.is_in_library, began = True, self._meter.now()
        try:
            is_done = party.fabric.run(
                self._group,
                self._stamp,
                library,
                ranks,
                place,
                lambda clique: work(Carrier(library, clique, place, len(ranks))),
            )
        finally:
            party.is_in_library = False
        self._meter.span(ring.Kind.WIRE, library.name, began)
        if not is_done:
            yield Interruption()
