"""Runs schedules on symbols in place of bytes, with the members' steps in a random order.

A byte of input is (exchange, member, source, offset), and a reduced byte is the tuple of its
inputs. So a byte that was read too early, overwritten too soon, counted twice or taken out of order
cannot end up equal to the right one.
"""

import itertools
from typing import NamedTuple

from actorcomm.schedules import shared_memory as schedules
from actorcomm.schedules.pattern import CLAIM_BYTES, LINE_BYTES, Kind, Pattern
from actorcomm.schedules.program import (
    AREA,
    BACK_CELLS,
    FRONT_CELLS,
    HEADER,
    SLOTS,
    SOURCE,
    TARGET,
    Code,
    Place,
)

KERNEL = 7
HEADER_BYTES = schedules.LOCATION_BYTES + CLAIM_BYTES
PEERS_INPUTS = 100  # the first of those regions
NO_MOVE = Pattern(Kind.ALL_REDUCE, (0,))


class Call(NamedTuple):
    """One member's side of an exchange. An all-to-all has a row of counts for each giver."""

    kind: Kind
    counts: tuple
    shared: bool = False
    in_place: bool = False
    guesses: bool = True  # Otherwise it knows its move only after the greeting.

    @property
    def signature(self):
        return self.kind, self.counts

    def pattern(self, member):
        if self.kind is not Kind.ALL_TO_ALL:
            return Pattern(self.kind, self.counts)
        column, longest = tuple(row[member] for row in self.counts), max(map(max, self.counts))
        return Pattern(self.kind, column, sends=self.counts[member], longest=longest)

    def sources(self, exchange, member):
        pattern = self.pattern(member)
        own = [pattern.counts[member]] if self.kind is Kind.ALL_GATHER else [pattern.nbytes]
        lengths = enumerate(pattern.sends or own)
        return [[(exchange, member, n, at) for at in range(length)] for n, length in lengths]

    def result(self, exchange, member, size):
        given = [self.sources(exchange, giver) for giver in range(size)]
        if self.kind in (Kind.ALL_GATHER, Kind.ALL_TO_ALL):
            return [byte for parts in given for byte in parts[member % len(parts)]]
        total = list(zip(*(parts[0] for parts in given), strict=True)) if size > 1 else given[0][0]
        pattern, block = self.pattern(member), member * (self.kind is Kind.REDUCE_SCATTER)
        return total[pattern.starts[block] :][: pattern.counts[block]]


class Host:
    """The memory that members share, and the exchanges that they go through."""

    def __init__(self, seats, exchanges):
        seat = seats[0]
        self.exchanges = exchanges
        self.slots = [[None] * (seat.size * seat.slot_bytes) for _ in range(2)]
        self.cells = [[None] * seat.cells_bytes for _ in range(2)]
        self.area = []
        self.inputs = {}
        self.members = [Member(self, seat) for seat in seats]

    def run(self, rng, frozen_after_commit_of=None):
        """Run all members to the end. Or, at the first commit of an exchange, run each alone."""
        # Uneven speeds let one member get as far ahead as the schedule allows.
        speeds = [rng.choice([1, 1, 30, 1000]) for _ in self.members]
        while unfinished := [member for member in self.members if not member.done]:
            ready = [member for member in unfinished if member.can_step()]
            assert ready, "deadlock"
            [member] = rng.choices(ready, [speeds[member.index] for member in ready])
            member.step()
            if member.committed and member.finished == frozen_after_commit_of:
                assert all(other.can_finish_alone(frozen_after_commit_of) for other in self.members)
                frozen_after_commit_of = None
            if rng.random() < 0.01:
                rng.shuffle(speeds)


class Member:
    def __init__(self, host, seat):
        self.host, self.seat, self.index = host, seat, seat.index
        self.progress, self.awaited = (0, 0), (0, 0)
        self.finished, self.committed, self.done = 0, False, False
        self.regions = {FRONT_CELLS: host.cells[0], BACK_CELLS: host.cells[1], AREA: host.area}
        self._life = self._live()

    def can_step(self):
        others = (member for member in self.host.members if member is not self)
        return all(member.progress >= self.awaited for member in others)

    def step(self):
        self.done = next(self._life, True) is True

    def can_finish_alone(self, exchange):
        """Run to the end of the exchange, on the signals that others had given before."""
        before = self.progress
        while self.finished == exchange and self.can_step():
            self.step()
        return self.finished > exchange and self.progress == before

    def _live(self):
        for number, calls in enumerate(self.host.exchanges):
            self.call = call = calls[self.index]
            sources = call.sources(number, self.index)
            self.host.inputs[number, self.index] = sources[0]
            expected = call.result(number, self.index, self.seat.size)
            target = sources[0] if call.in_place else [None] * len(expected)
            untouched = list(target)
            header = [(number, call.signature), call.shared, call.guesses]
            header += [None] * (HEADER_BYTES - len(header))
            self.regions |= {SLOTS: self.host.slots[number % 2], HEADER: header, TARGET: target}
            self.regions |= dict(enumerate(sources, SOURCE))
            yield from self._exchange(call)
            assert self.committed
            agreed = len({other.signature for other in calls}) == 1
            assert target == (expected if agreed else untouched), (number, self.index)
            for buffer in (target, *sources):
                buffer[:] = ["the caller's again"] * len(buffer)
            self.finished, self.committed = number + 1, False
            yield

    def _exchange(self, call):
        """Plan as the transport does: hope for equal claims, and plan anew after a pause."""
        seat, pattern, shared = self.seat, call.pattern(self.index), {}
        self.host.area.extend([None] * (schedules.area_bytes(seat, pattern) - len(self.host.area)))
        hoped = (
            schedules.body(seat, pattern, KERNEL, {}) if call.guesses and not call.shared else None
        )
        if (yield from self._run(schedules.greet(seat, HEADER_BYTES, hoped))):
            return
        headers = [self._read(seat.slot(member), 2) for member in range(seat.size)]
        assert {number for (number, _), _ in headers} == {self.finished}
        if len({signature for signature, _ in headers}) > 1:
            pattern, headers = NO_MOVE, []
        for member in (member for member, (_, is_shared) in enumerate(headers) if is_shared):
            shared[member] = Place(SOURCE if member == self.index else PEERS_INPUTS + member)
            self.regions[PEERS_INPUTS + member] = self.host.inputs[self.finished, member]
        body = schedules.body(seat, pattern, KERNEL, shared)
        assert (yield from self._run(schedules.after_pause(body, pattern)))

    def _run(self, program):
        """Yield before each instruction. Return false at a pause."""
        program, regions = iter(program), self.regions
        for code, target, target_at, source, source_at, nbytes in program:
            yield
            match code:
                case Code.COPY | Code.COPY_STREAMING:
                    self._write(Place(target, target_at), self._read((source, source_at), nbytes))
                case Code.REDUCE | Code.REDUCE_STREAMING:
                    steps = list(itertools.islice(program, source_at))
                    assert (source, {step.code for step in steps}) == (KERNEL, {Code.INPUT})
                    inputs = [self._read((step.source, step.source_at), nbytes) for step in steps]
                    assert target_at % LINE_BYTES == 0
                    self._write(Place(target, target_at), list(zip(*inputs, strict=True)))
                case Code.SWAP:
                    front, back = regions[FRONT_CELLS], regions[BACK_CELLS]
                    regions[FRONT_CELLS], regions[BACK_CELLS] = back, front
                case Code.SIGNAL:
                    assert (self.finished, target) > self.progress
                    self.progress = self.finished, target
                case Code.WAIT:
                    assert not self.committed, "a wait after the commit"
                    self.awaited = self.finished, target
                case Code.MATCH:
                    places = [(source, member * source_at) for member in range(self.seat.size)]
                    if len({tuple(self._read(place, nbytes)) for place in places}) > 1:
                        return False
                case Code.PAUSE:
                    return False
                case Code.COMMIT:
                    self.committed = True
                case _:
                    raise AssertionError(f"a stray {code!r}")
            if code == Code.WAIT:
                yield  # The wait is over only when this member is next allowed a step.
        return True

    def _read(self, place, nbytes):
        region, at = place
        assert not (self.committed and region >= PEERS_INPUTS), (
            "a peer's buffer is read after the commit"
        )
        assert 0 <= at < at + nbytes <= len(self.regions[region])
        return self.regions[region][at : at + nbytes]

    def _write(self, place, data):
        if place.region == TARGET:
            assert self.committed or self.call.kind is not Kind.ALL_REDUCE
        else:
            assert not self.committed
            assert place.region in (SLOTS, FRONT_CELLS, BACK_CELLS, AREA)
        assert 0 <= place.at <= len(self.regions[place.region]) - len(data)
        self.regions[place.region][place.at : place.at + len(data)] = data
