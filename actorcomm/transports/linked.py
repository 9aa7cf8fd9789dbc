"""The stages of an exchange that runs over links: a greeting, an algorithm, and a closing."""

import dataclasses
import struct
from itertools import chain
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import BYTE, Array, by_name, kernel_for
from actorcomm.arrays.loops import copy_dense
from actorcomm.arrays.pool import BufferPool
from actorcomm.schedules import meetings
from actorcomm.schedules.algorithms import Choice, reduces_once, schedule
from actorcomm.schedules.pattern import Pattern
from actorcomm.schedules.planner import Planner, must_widen
from actorcomm.schedules.program import AREA, Code, Instruction, commit, encode
from actorcomm.transports.base import Exchange, Headers, Move, Outcome, read_headers
from actorcomm.transports.stage import ProgramCache, Stage

KEPT_SCRATCH_BYTES = 8 << 20
_WIDE = by_name("float32")
_LONG_DOUBLE_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else 16
_CLOCKS = struct.Struct("qq")


class _Body(NamedTuple):
    code: bytes
    whole: bytes  # with the greeting before it
    peers: frozenset[int]
    bytes_sent: int
    scratch_bytes: int
    widens: bool
    divisor: int  # of a mean, if no kernel can do that


class LinkStages:
    def __init__(self, place: int, size: int, planner: Planner, pool: BufferPool) -> None:
        self._place, self._size, self._planner, self._pool = place, size, planner, pool
        self._bodies: ProgramCache[_Body] = ProgramCache()
        self._desk = bytearray(meetings.desk_bytes(size))
        self._scratch: Array = np.empty(0, BYTE)
        greeting = list(meetings.greet(place, size))
        self._greeting, self._neighbours = encode(greeting), _peers(greeting)
        self._greeting_alone = self._greeting + encode([Instruction(Code.PAUSE)])
        self._linked: frozenset[int] = self._neighbours

    def first(self, exchange: Exchange) -> Stage:
        at, move = meetings.header_at(self._place), exchange.move
        self._desk[at : at + len(exchange.header)] = exchange.header
        if move is not None:
            choice, body = self._body(move.pattern)
            # A peer that has made another call would never open its end of a new link.
            if body.peers <= self._linked:
                return self._stage(body.whole, move, choice, body)
        return Stage(self._greeting_alone, (self._desk,), None, self._neighbours)

    def headers(self) -> Headers:
        return read_headers(bytes(self._desk), [*map(meetings.header_at, range(self._size))])

    def rest(self, move: Move) -> Stage:
        choice, body = self._body(move.pattern)
        self._linked |= body.peers
        return self._stage(body.code, move, choice, body)

    def _stage(self, code: bytes, move: Move, choice: Choice, body: _Body) -> Stage:
        pattern, target, sources, _, private = move
        if body.widens:
            sources = [self._pool.empty(sources[0].shape, _WIDE)]
            np.copyto(sources[0], move.sources[0])
            target = self._pool.empty(target.shape, _WIDE)
        elif not private and pattern.longest:
            target = self._pool.empty(target.shape, pattern.dtype)

        def conclude() -> Outcome:
            if (body.divisor > 1 or body.widens) and target.size:
                _divide_into(move.target, target, body.divisor)
            elif target is not move.target and target.size:
                copy_dense(move.target, target)
            own_ns, slowest_ns = _CLOCKS.unpack_from(self._desk, meetings.clocks_at(self._size))
            self._planner.observe(pattern, max(1, slowest_ns) / 1e9)
            return Outcome(move, body.bytes_sent, choice.algorithm, own_ns / 1e9, slowest_ns / 1e9)

        regions = (self._desk, self._take_scratch(body.scratch_bytes), target, *sources)
        return Stage(code, regions, conclude, body.peers)

    def _take_scratch(self, nbytes: int) -> Array:
        if nbytes > KEPT_SCRATCH_BYTES:
            return self._pool.empty((nbytes,), BYTE)
        if nbytes > len(self._scratch):
            self._scratch = np.empty(nbytes, BYTE)
        return self._scratch

    def _body(self, pattern: Pattern) -> tuple[Choice, _Body]:
        choice = self._planner.choose(pattern)
        key = (pattern, choice.algorithm, self._planner.network)
        if (body := self._bodies.get(key)) is None:
            body = self._build(pattern, choice)
            self._bodies.keep(key, len(body.code) + len(body.whole), body)
        return choice, body

    def _build(self, pattern: Pattern, choice: Choice) -> _Body:
        widens, divisor = must_widen(pattern, choice.algorithm, self._size), 1
        if widens:
            doubled = tuple(2 * count for count in pattern.counts)
            pattern = dataclasses.replace(pattern, counts=doubled, dtype=_WIDE, longest=0)
        if pattern.op == "mean" and not reduces_once(choice.algorithm, self._size):
            pattern, divisor = dataclasses.replace(pattern, op="sum"), self._size
        steps = list(schedule(pattern, choice, self._place, kernel_for(pattern.op, pattern.dtype)))
        closing = meetings.close(self._place, self._size)
        code = encode(chain([Instruction(Code.START)], steps, closing))
        # With nothing to move, no closing is needed: a commit shows that the claims were equal.
        agreed = code if pattern.longest else encode(commit())
        whole = self._greeting + encode([meetings.pause_unless_agreed()]) + agreed
        sent = sum(step.nbytes for step in steps if step.code is Code.SEND)
        written = (step for step in steps if step.code is not Code.SEND and step.target == AREA)
        scratch = max((step.target_at + step.nbytes for step in written), default=0)
        return _Body(code, whole, _peers(steps) | self._neighbours, sent, scratch, widens, divisor)


@np.errstate(all="ignore")
def _divide_into(target: Array, sums: Array, divisor: int) -> None:
    if sums.dtype.kind == "c":  # As real numbers, or an inf in one part would spoil the other.
        target, sums = (array.reshape(-1).view(sums.real.dtype) for array in (target, sums))
    np.divide(sums, divisor, out=sums)
    if sums.dtype.itemsize > 8:  # numpy leaves anything in a long double's unused bytes.
        sums.reshape(-1, 1).view(BYTE)[:, _LONG_DOUBLE_BYTES:] = 0
    if sums.dtype == target.dtype:
        copy_dense(target, sums)
    else:
        np.copyto(target, sums, casting="unsafe")


def _peers(steps: list[Instruction]) -> frozenset[int]:
    takers = (step.target for step in steps if step.code is Code.SEND)
    return frozenset((*takers, *(step.source for step in steps if step.code is Code.RECEIVE)))
