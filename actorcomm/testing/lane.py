"""Runs a schedule's programs over simulated streams, as arrays/native/lane.c does over links."""

import random
from collections.abc import Callable, Set
from functools import cache

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.fallback.interpreter import DONE, INSTRUCTION, STALLED, Interpreter
from actorcomm.arrays.fallback.views import flat
from actorcomm.arrays.loops import FLAG_BYTES, Lane
from actorcomm.schedules.program import HEADER, Code
from actorcomm.testing.fabric import Stream
from actorcomm.testing.process import Latch, Process

GREETING_SHARE = 0.25  # of the deaths in an exchange whose greeting is a program of its own


class SimulatedLane(Interpreter):
    """Implements `Runner` and `Links`.

    A program that waits is taken further by the arrival that it waits for, not by its own thread,
    which saves a switch of threads for each packet.
    """

    def __init__(
        self,
        process: Process,
        place: int,
        size: int,
        stream: Callable[[int, int], Stream],
        rng: random.Random,
        die: Callable[[], None],
    ) -> None:
        """`stream` gives the one from a member to another."""
        super().__init__(size)
        self._process, self._scheduler = process, process.scheduler
        self._rng, self._die, self._used = rng, die, list[Stream]()

        def open_stream(sender: int, receiver: int) -> Stream:
            self._used.append(stream(sender, receiver))
            return self._used[-1]

        self._to = cache(lambda member: open_stream(place, member))
        self._from = cache(lambda member: open_stream(member, place))
        self._arithmetic = Lane(bytearray(FLAG_BYTES), 0, 1, 0, 0)
        self._received, self._fatal_position = 0, -1
        self._awaited: Stream | None = None
        self._outcome: int | Exception = STALLED
        self._returned = Latch(self._scheduler)

    @property
    def moved(self) -> int:
        return sum(stream.moved() for stream in self._used)

    @property
    def severed(self) -> list[int]:
        return []

    def connect(self, peers: Set[int]) -> bool:
        return True

    def halt(self) -> None:
        self._halted = True
        if self._awaited is not None:
            self._go_on()

    def run(self, program: bytes, patience_ns: int, /, *regions: object) -> int:
        if not self.in_progress or program != self._program:
            self._program, self._position = program, 0
            self._fatal_position = self._draw_fatal_position()
        self._regions = [*[flat(b"")] * HEADER, *map(flat, regions)]
        self.in_progress, self._returned = True, Latch(self._scheduler)
        self._go_on()
        self._returned.wait()
        self._regions = []
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _draw_fatal_position(self) -> int:
        if self._process.exchanges_to_live > 0:
            return -1
        length = self._length
        if self._instruction(length - 1)[0] == Code.PAUSE:
            return self._rng.randrange(length) if self._rng.random() < GREETING_SHARE else -1
        return self._rng.randint(0, length)

    def _go_on(self) -> None:
        if self._process.owner.is_stopped:
            if self._awaited is not None:
                self._process.owner.backlog.append(self._go_on)
        elif self._regions:
            try:
                outcome: int | Exception | None = self._interpret()
            except Exception as error:
                outcome = error
            if outcome is not None:
                self._outcome = outcome
                self._returned.open()
        if self._awaited is not None:
            self._awaited.on_arrival = None if self._process.owner.is_stopped else self._go_on

    def _interpret(self) -> int | None:
        """None if it has to wait, or the process has died."""
        if self._awaited is not None:
            self._awaited.on_arrival = None
            self._awaited = None
        length = self._length
        while self._position != self._fatal_position:
            if self._position == length:
                self._finish()
                self._process.exchanges_to_live -= 1
                return DONE
            if (status := self._step()) != DONE:
                return status if self._awaited is None else None
        self._die()
        return None

    def _now_ns(self) -> int:
        return round(self._scheduler.now * 1e9)

    def _send(self, member: int, source: Array) -> None:
        self._to(member).send(self._process, source.copy(), source.size)

    def _reduce(self, kernel: int, target: Array, count: int) -> None:
        """With the kernels that a real job would use."""
        start = self._position * INSTRUCTION.size
        piece = self._program[start : start + (1 + count) * INSTRUCTION.size]
        self._arithmetic.run_briefly(piece, 0, *self._regions[HEADER:])

    def _release(self, target: Array | None) -> bool:
        return True

    def _receive(self, member: int, target: Array) -> bool:
        stream = self._from(member)
        while stream.arrived:
            packet = stream.arrived.popleft()
            count = min(len(packet), len(target) - self._received)
            target[self._received : self._received + count] = packet[:count]
            self._received += count
            if count < len(packet):
                stream.arrived.appendleft(packet[count:])
            if self._received == len(target):
                self._received = 0
                return True
        self._awaited = stream
        return False
