"""The transport within a host: it picks a schedule for each exchange, and runs it natively."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

from actorcomm.arrays._native import DONE, HELD, PAUSED
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.values import nbytes_of
from actorcomm.protocol.messages import Progress
from actorcomm.schedules import shared_memory as schedules
from actorcomm.schedules.program import Place, Program, encode
from actorcomm.transports.base import Combine, Exchange, Outcome, Pattern, Publish
from actorcomm.transports.broker import BrokerClient
from actorcomm.transports.memory import locate
from actorcomm.transports.segment import Header, Segment

SMALL_BYTES = 1 << 20  # A larger result is worth the two hops between threads.
WORKER_PATIENCE_NS = 10_000_000_000
PLAN_CACHE_BYTES = 16 << 20


class _Pace(NamedTuple):
    # Longer than those hops: a rank that took them must not push its peers into taking them too.
    caller_patience_ns: int
    awake_ns: int


_CROWDED = _Pace(250_000, 300_000)
# A virtual core that goes idle can take milliseconds to come back, by which time its peer sleeps
# too, round after round. So with a core for each rank, a wait stays awake for longer than that.
_ROOMY = _Pace(1_000_000, 20_000_000)


@dataclass(slots=True)
class _Run:
    """An exchange under way, and the program that it is in."""

    exchange: Exchange
    code: bytes
    header: bytes
    buffers: Sequence[object]  # the regions from TARGET on
    outcome: Outcome
    held: bool = False


class SharedMemoryTransport:
    """Implements `Transport`.

    An exchange starts with a cached program, which assumes that all headers will be the same as
    this member's. When they are not, it pauses after the greeting and the rest is planned anew.
    """

    def __init__(self, seat: schedules.Seat, broker: BrokerClient | None) -> None:
        self._seat = seat
        self._segment = Segment(seat, broker)
        self._lane = self._segment.lane
        pace = _CROWDED if seat.size > len(os.sched_getaffinity(0)) else _ROOMY
        self._caller_patience_ns, self._lane.awake_ns = pace
        self._small: dict[Pattern, tuple[bytes, bytes]] = {}
        self._plans: dict[Hashable, bytes] = {}
        self._plan_bytes = 0
        self._run: _Run | None = None
        self._halted = False

    @property
    def in_progress(self) -> bool:
        return self._lane.position > 0 or self._run is not None

    def attempt(self, pattern: Pattern, source: Array, target: Array) -> bool:
        plan = self._small.get(pattern)
        if plan is None:
            if target.nbytes > SMALL_BYTES:
                return False
            header = Header(pattern.signature, pattern.note).encode()
            plan = self._small[pattern] = self._whole_program(pattern, len(header)), header
        code, header = plan
        area = self._segment.area
        return (
            self._lane.run_briefly(code, self._caller_patience_ns, header, area, target, source)
            == DONE
        )

    def complete(self, exchange: Exchange) -> Outcome | None:
        if self._run is None:
            if isinstance(exchange, Combine):
                self._run = self._begin_combine(exchange)
            else:
                self._run = self._begin_publish(exchange)
        run = self._run
        while True:
            halted = self._halted
            status = self._lane.run(
                run.code, WORKER_PATIENCE_NS, run.header, self._segment.area, *run.buffers
            )
            if status == DONE:
                self._run = None
                return run.outcome
            if status == PAUSED:
                self._plan_rest(run)
                self._lane.position = 0
            elif status == HELD or halted:
                run.held = status == HELD
                return None

    def halt(self) -> None:
        self._halted = True
        self._lane.halt()

    def progress(self) -> Progress:
        finished = self._lane.finished
        return Progress(finished, finished + (self._run is not None and self._run.held))

    def roll_forward(self) -> Outcome:
        assert self._run is not None
        self._lane.allow_commit()
        outcome = self.complete(self._run.exchange)
        assert outcome is not None
        return outcome

    def absent(self) -> list[int]:
        return self._lane.behind()

    def _begin_combine(self, exchange: Combine) -> _Run:
        pattern, source, target = exchange
        seat, header = self._seat, Header(pattern.signature, pattern.note)
        worth_sharing = pattern.kernel is not None and seat.size > 1 and target.nbytes > SMALL_BYTES
        location = locate(source) if worth_sharing else None
        if location is not None:
            self._segment.offer(location.buffer)
            header = header._replace(extent=(location.buffer.serial, location.offset))
        encoded = header.encode()
        if location is None:
            code = self._whole_program(pattern, len(encoded))
        else:
            code = encode(schedules.greet(seat, len(encoded), (), pause=True))
        sent = pattern.nbytes if seat.size > 1 else 0
        outcome = Outcome([header.signature] * seat.size, [header.note] * seat.size, (), sent)
        return _Run(exchange, code, encoded, (target, source), outcome)

    def _begin_publish(self, exchange: Publish) -> _Run:
        sizes = [nbytes_of(part) for part in exchange.parts]
        header = Header(exchange.signature, exchange.note, sum(sizes))
        encoded = header.encode()
        opening = schedules.fill_slot(self._seat, sizes) if self._seat.fits_slot(sum(sizes)) else ()
        code = encode(schedules.greet(self._seat, len(encoded), opening, pause=True))
        outcome = Outcome((), (), (), sum(sizes) if self._seat.size > 1 else 0)
        return _Run(exchange, code, encoded, (b"", *exchange.parts), outcome)

    def _whole_program(self, pattern: Pattern, header_bytes: int) -> bytes:
        def build() -> Program:
            opening = schedules.open_combine(self._seat, pattern.kernel, pattern.nbytes)
            yield from schedules.greet(self._seat, header_bytes, opening, pause=False)
            yield from self._rest_of_combine(pattern, {})

        return self._cached(pattern, build)

    def _rest_of_combine(self, pattern: Pattern, shared: Mapping[int, Place]) -> Program:
        self._segment.reserve_area(schedules.area_bytes(self._seat, pattern.kernel, pattern.nbytes))
        return schedules.finish_combine(self._seat, pattern.kernel, pattern.nbytes, shared)

    def _plan_rest(self, run: _Run) -> None:
        headers = self._segment.headers()
        signatures = [header.signature for header in headers]
        run.outcome = run.outcome._replace(signatures=signatures, notes=[h.note for h in headers])
        if len(set(signatures)) > 1:
            run.code = encode(schedules.commit())
        elif isinstance(run.exchange, Combine):
            self._plan_combine(run, run.exchange.pattern, headers)
        else:
            self._plan_publish(run, run.exchange, headers)

    def _plan_combine(self, run: _Run, pattern: Pattern, headers: Sequence[Header]) -> None:
        buffers, shared = list(run.buffers), {}
        for member, header in enumerate(headers):
            if isinstance(header.extent, tuple) and member == self._seat.index:
                shared[member] = Place(schedules.SOURCE)
            elif isinstance(header.extent, tuple):
                serial, offset = header.extent
                shared[member] = Place(schedules.TARGET + len(buffers), offset)
                buffers.append(self._segment.peer_buffer(member, serial))
        run.buffers = buffers
        key = (pattern, *shared.items())
        run.code = self._cached(key, lambda: self._rest_of_combine(pattern, shared))

    def _plan_publish(self, run: _Run, exchange: Publish, headers: Sequence[Header]) -> None:
        seat, segment = self._seat, self._segment
        sizes = [header.extent for header in headers if isinstance(header.extent, int)]
        in_area = [0 if seat.fits_slot(nbytes) else nbytes for nbytes in sizes]
        starts = [0, *accumulate(in_area)]
        segment.reserve_area(starts[-1])
        payloads = [
            memoryview(segment.area)[starts[member] : starts[member + 1]]
            if in_area[member]
            else segment.read_slots(seat.payload(member), nbytes)
            for member, nbytes in enumerate(sizes)
        ]
        run.outcome = run.outcome._replace(payloads=payloads)
        own = [nbytes_of(part) for part in exchange.parts] if in_area[seat.index] else []
        filling = schedules.fill_area(starts[seat.index], own) if starts[-1] else ()
        run.code = encode(chain(filling, schedules.commit()))

    def _cached(self, key: Hashable, build: Callable[[], Program]) -> bytes:
        code = self._plans.get(key)
        if code is None:
            if self._plan_bytes > PLAN_CACHE_BYTES:
                self._plans.clear()
                self._small.clear()
                self._plan_bytes = 0
            code = self._plans[key] = encode(build())
            self._plan_bytes += len(code)
        return code
