"""Proves a schedule right for one size and number of members, by running it on symbols.

A byte of input is (member, region, offset), and a reduced byte the tuple of its inputs, so a loss
cannot cancel out a double count. Links have no buffer at all, which is the worst case for deadlock.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.program import SOURCE, TARGET, Code, Instruction


class ScheduleError(AssertionError):
    """A schedule is wrong, in the way that the message says."""


class _Input(NamedTuple):
    member: int
    region: int
    at: int


_Address = tuple[int, int]


def check(
    patterns: Sequence[Pattern], programs: Sequence[Iterable[Instruction]]
) -> Counter[tuple[int, int]]:
    """Take each member's pattern and program, and return the bytes sent by (sender, receiver)."""
    machine = _Machine(len(programs))
    running = {member: machine.run(member, iter(code)) for member, code in enumerate(programs)}
    while running:
        before = machine.steps
        for member, run in list(running.items()):
            if next(run, "done") == "done":
                del running[member]
        if running and machine.steps == before:
            raise ScheduleError(f"members {sorted(running)} wait for ever")
    for member, pattern in enumerate(patterns):
        for at, wanted in _expected(pattern, member, len(patterns)):
            value = machine.memory[member].get((TARGET, at))
            if sorted(_inputs(value)) != wanted:
                raise ScheduleError(f"byte {at} of member {member} is {value}, and not {wanted}")
            if pattern.kind is Kind.ALL_REDUCE and value != machine.memory[0][TARGET, at]:
                raise ScheduleError(f"member {member} reduces byte {at} in an order of its own")
    return machine.sent


def _expected(pattern: Pattern, member: int, size: int) -> Iterator[tuple[int, list[_Input]]]:
    if pattern.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
        block = member if pattern.kind is Kind.REDUCE_SCATTER else 0
        for at in range(pattern.counts[block]):
            yield at, [_Input(giver, SOURCE, pattern.starts[block] + at) for giver in range(size)]
        return
    region = SOURCE + member if pattern.kind is Kind.ALL_TO_ALL else SOURCE
    for giver, (start, count) in enumerate(zip(pattern.starts, pattern.counts, strict=True)):
        if giver != member or pattern.keeps_own:
            yield from ((start + at, [_Input(giver, region, at)]) for at in range(count))


def _inputs(value: Any) -> Iterator[_Input]:
    if isinstance(value, _Input):
        yield value
    elif value is not None:
        for operand in value:
            yield from _inputs(operand)


def _span(region: int, at: int, nbytes: int) -> list[_Address]:
    return [(region, at + offset) for offset in range(nbytes)]


class _Machine:
    def __init__(self, size: int) -> None:
        self.memory: list[dict[_Address, Any]] = [{} for _ in range(size)]
        self.sent: Counter[tuple[int, int]] = Counter()
        self.steps = 0
        self._links: dict[tuple[int, int], deque[_Address]] = defaultdict(deque)
        self._unsent: list[Counter[_Address]] = [Counter() for _ in range(size)]

    def run(self, member: int, program: Iterator[Instruction]) -> Iterator[None]:
        """Yields whenever the member has to wait."""
        unsent = self._unsent[member]
        for code, target, target_at, source, source_at, nbytes in program:
            self.steps += 1
            if code is Code.SEND:
                self._links[member, target].extend(_span(source, source_at, nbytes))
                unsent.update(_span(source, source_at, nbytes))
                continue
            if target >= SOURCE:
                raise ScheduleError(f"member {member} writes to its input")
            written = _span(target, target_at, nbytes)
            while any(unsent[address] for address in written):
                yield
            if code is Code.RECEIVE:
                for address in written:
                    while not self._links[source, member]:
                        yield
                    self.memory[member][address] = self._take(source, member)
                continue
            if code in (Code.REDUCE, Code.REDUCE_STREAMING):
                places = [step[3:5] for step in itertools.islice(program, source_at)]
                values: list[Any] = list(
                    zip(*(self._read(member, *place, nbytes) for place in places), strict=True)
                )
            else:
                values = self._read(member, source, source_at, nbytes)
            self.memory[member].update(zip(written, values, strict=True))
        while unsent.total():
            yield

    def _take(self, sender: int, receiver: int) -> Any:
        address = self._links[sender, receiver].popleft()
        self._unsent[sender][address] -= 1
        self.sent[sender, receiver] += 1
        self.steps += 1
        return self._read(sender, *address, 1)[0]

    def _read(self, member: int, region: int, at: int, nbytes: int) -> list[Any]:
        addresses = _span(region, at, nbytes)
        if region >= SOURCE:
            return [_Input(member, *address) for address in addresses]
        if not all(address in self.memory[member] for address in addresses):
            raise ScheduleError(f"member {member} reads region {region} at {at} before writing it")
        return [self.memory[member][address] for address in addresses]
