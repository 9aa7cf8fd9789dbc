"""Runs schedules on symbols in place of bytes, with the members' steps in a random order.

A byte of input is (exchange, member, offset), and a reduced byte is the tuple of its inputs. So a
byte that was read too early, overwritten too soon, counted twice or taken out of order cannot
end up equal to the right one.
"""

import itertools
from typing import NamedTuple

from actorcomm.schedules import shared_memory as schedules
from actorcomm.schedules.program import Code, Place
from actorcomm.schedules.shared_memory import (
    AREA,
    BACK_CELLS,
    FRONT_CELLS,
    HEADER,
    SLOTS,
    SOURCE,
    TARGET,
)

KERNEL = 7
HEADER_BYTES = 2


class Call(NamedTuple):
    """One member's side of an exchange."""

    kernel: int | None
    nbytes: int
    shared: bool = False
    in_place: bool = False

    @property
    def signature(self):
        return self.kernel, self.nbytes


def symbols(exchange, member, nbytes):
    return [(exchange, member, offset) for offset in range(nbytes)]


def expected_result(exchange, calls):
    """What every target must hold in the end, or None if it must be untouched."""
    if len({call.signature for call in calls}) > 1:
        return None
    inputs = [symbols(exchange, member, call.nbytes) for member, call in enumerate(calls)]
    if calls[0].kernel is None or len(calls) == 1:
        return list(itertools.chain(*inputs))
    return list(zip(*inputs, strict=True))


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
            call = calls[self.index]
            source = self.host.inputs[number, self.index] = symbols(number, self.index, call.nbytes)
            result_bytes = call.nbytes * (self.seat.size if call.kernel is None else 1)
            target = source if call.in_place else [None] * result_bytes
            untouched = list(target)
            header = [(number, call.signature), call.shared]
            self.regions |= {SLOTS: self.host.slots[number % 2], HEADER: header}
            self.regions |= {TARGET: target, SOURCE: source}
            yield from self._exchange(call)
            assert self.committed
            expected = expected_result(number, calls)
            assert target == (untouched if expected is None else expected), (number, self.index)
            source[:] = target[:] = ["the caller's again"] * call.nbytes
            self.finished, self.committed = number + 1, False
            yield

    def _exchange(self, call):
        """Plan as the transport does: hope for equal headers, and plan anew after a pause."""
        seat, shared = self.seat, {}
        opening = () if call.shared else schedules.open_combine(seat, *call.signature)
        if not (yield from self._run(schedules.greet(seat, HEADER_BYTES, opening, call.shared))):
            headers = [self._read(seat.slot(member), HEADER_BYTES) for member in range(seat.size)]
            assert {number for (number, _), _ in headers} == {self.finished}
            if len({signature for signature, _ in headers}) > 1:
                yield from self._run(schedules.commit())
                return
            for member in (member for member, (_, is_shared) in enumerate(headers) if is_shared):
                shared[member] = Place(SOURCE if member == self.index else SOURCE + 1 + member)
                self.regions[SOURCE + 1 + member] = self.host.inputs[self.finished, member]
        area_bytes = schedules.area_bytes(seat, *call.signature)
        self.host.area.extend([None] * (area_bytes - len(self.host.area)))
        assert (yield from self._run(schedules.finish_combine(seat, *call.signature, shared)))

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
                    assert all(
                        at % schedules.LINE_BYTES == 0
                        for at in (target_at, *(step.source_at for step in steps))
                    )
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
        assert not (self.committed and region > SOURCE), "a peer's buffer is read after the commit"
        assert 0 <= at < at + nbytes <= len(self.regions[region])
        return self.regions[region][at : at + nbytes]

    def _write(self, place, data):
        assert place.region in (
            (TARGET,) if self.committed else (SLOTS, FRONT_CELLS, BACK_CELLS, AREA)
        )
        assert 0 <= place.at <= len(self.regions[place.region]) - len(data)
        self.regions[place.region][place.at : place.at + len(data)] = data
