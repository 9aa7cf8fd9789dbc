"""The stages of an exchange among members that all share one host's memory."""

from collections.abc import Mapping, Sequence
from functools import partial

from actorcomm.arrays.dtypes import kernel_for
from actorcomm.schedules import shared_memory as schedules
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.program import HEADER, SOURCE, Place, encode
from actorcomm.transports.base import Attempt, Exchange, Move, Outcome
from actorcomm.transports.segment import NOWHERE, Segment
from actorcomm.transports.shared_arrays import locate
from actorcomm.transports.stage import ProgramCache, Stage

ALGORITHM = "shm"
# More than this is worth the two hops between threads.
SMALL_BYTES = 4 << 20
SMALL_ALL_REDUCE_BYTES = 1 << 20


class HostStages:
    def __init__(self, seat: schedules.Seat, segment: Segment) -> None:
        self._seat, self.segment = seat, segment
        self._programs: ProgramCache[tuple[bytes, int]] = ProgramCache()  # and the bytes sent
        self.headers = segment.headers

    def takes(self, pattern: Pattern) -> bool:
        """A named algorithm runs over links instead."""
        return pattern.algorithm == "auto" or self._seat.size == 1

    def is_small(self, pattern: Pattern) -> bool:
        limit = SMALL_ALL_REDUCE_BYTES if pattern.kind is Kind.ALL_REDUCE else SMALL_BYTES
        fits = max(pattern.longest, pattern.nbytes, sum(pattern.sends)) <= limit
        return fits and pattern.brief and self.takes(pattern)

    def bind(self, header: bytes, pattern: Pattern, patience_ns: int) -> Attempt | None:
        if not self.is_small(pattern):
            return None
        segment, padded = self.segment, NOWHERE + header
        code, _ = self.whole(pattern, len(padded))
        run = partial(segment.lane.run_briefly, code, patience_ns, padded)
        if schedules.area_bytes(self._seat, pattern):  # It is mapped anew when it grows.
            return lambda *arrays: run(segment.area, *arrays)
        return partial(run, b"")

    def first(self, exchange: Exchange) -> Stage:
        move, where = exchange.move, NOWHERE
        if move is not None and move.pattern.longest > SMALL_ALL_REDUCE_BYTES:
            where = self._offer(move)
        header = where + exchange.header
        if move is None or where is not NOWHERE or not self.takes(move.pattern):
            return Stage(self.whole(None, len(header))[0], (header,), None)
        code, sent = self.whole(move.pattern, len(header))
        return self._stage(
            code, sent, move, (header, self.segment.area, move.target, *move.sources)
        )

    def rest(self, move: Move) -> Stage:
        pattern, shared = move.pattern, {}
        regions: list[object] = [b"", b"", move.target, *move.sources]
        if schedules.area_bytes(self._seat, pattern):
            for member, (serial, offset) in self.segment.offers().items():
                if member == self._seat.index:
                    shared[member] = Place(SOURCE)
                else:
                    shared[member] = Place(HEADER + len(regions), offset)
                    regions.append(self.segment.peer_buffer(member, serial))
        key = (pattern, *shared.items())
        if (program := self._programs.get(key)) is None:
            code = encode(schedules.after_pause(self._body(pattern, shared), pattern))
            program = self._programs.keep(key, len(code), (code, self._sent(pattern)))
        regions[1] = self.segment.area
        return self._stage(*program, move, regions)

    def whole(self, pattern: Pattern | None, header_bytes: int) -> tuple[bytes, int]:
        """The code from the greeting on, or without a pattern only that, and the bytes sent."""
        key = (header_bytes, pattern)
        if (program := self._programs.get(key)) is None:
            body = None if pattern is None else self._body(pattern, {})
            code = encode(schedules.greet(self._seat, header_bytes, body))
            program = self._programs.keep(
                key, len(code), (code, self._sent(pattern) if pattern else 0)
            )
        return program

    def _stage(self, code: bytes, sent: int, move: Move, regions: Sequence[object]) -> Stage:
        return Stage(code, regions, lambda: Outcome(move, sent, ALGORITHM))

    def _offer(self, move: Move) -> bytes:
        in_area = schedules.area_bytes(self._seat, move.pattern) and self.takes(move.pattern)
        location = locate(move.sources[0]) if in_area else None
        return NOWHERE if location is None else self.segment.offer(location)

    def _body(self, pattern: Pattern, shared: Mapping[int, Place]) -> schedules.Body:
        self.segment.reserve_area(schedules.area_bytes(self._seat, pattern))
        return schedules.body(self._seat, pattern, kernel_for(pattern.op, pattern.dtype), shared)

    def _sent(self, pattern: Pattern) -> int:
        return 0 if self._seat.size == 1 else pattern.given_by(self._seat.index)
