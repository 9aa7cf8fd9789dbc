"""Runs a schedule's programs over simulated streams, as arrays/native/lane.c does over links."""

import random
import struct
from collections.abc import Callable, Set
from functools import cache
from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.loops import DONE, FLAG_BYTES, PAUSED, STALLED, Lane
from actorcomm.schedules.program import HEADER, Code
from actorcomm.testing.fabric import Stream
from actorcomm.testing.process import Latch, Process

_INSTRUCTION = struct.Struct("6q")
_COPIES = {Code.COPY, Code.COPY_STREAMING}
_REDUCTIONS = {Code.REDUCE, Code.REDUCE_STREAMING}
GREETING_SHARE = 0.25  # of the deaths in an exchange whose greeting is a program of its own


class SimulatedLane:
    """Implements `Runner` and `Links`.

    A program that waits is taken further by the arrival that it waits for, not by its own thread,
    which saves a switch of threads for each packet.
    """

    met_ns = 0  # Only traces need it, and a simulation takes none.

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
        self._process, self._scheduler, self._size = process, process.scheduler, size
        self._rng, self._die, self._used = rng, die, list[Stream]()

        def open_stream(sender: int, receiver: int) -> Stream:
            self._used.append(stream(sender, receiver))
            return self._used[-1]

        self._to = cache(lambda member: open_stream(place, member))
        self._from = cache(lambda member: open_stream(member, place))
        self._arithmetic = Lane(bytearray(FLAG_BYTES), 0, 1, 0, 0)
        self.finished, self.in_progress, self.held = 0, False, False
        self._program, self._position, self._received = b"", 0, 0
        self._regions: list[Array] = []
        self._fatal_position = -1
        self._started_at = 0.0
        self._halted = False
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

    def run(self, program: bytes, patience_ns: int, /, *regions: Any) -> int:
        if not self.in_progress or program != self._program:
            self._program, self._position = program, 0
            self._fatal_position = self._draw_fatal_position()
        self._regions = [np.frombuffer(region, np.uint8) for region in regions]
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
        length = len(self._program) // _INSTRUCTION.size
        if self._instruction(length - 1)[0] == Code.PAUSE:
            return self._rng.randrange(length) if self._rng.random() < GREETING_SHARE else -1
        return self._rng.randint(0, length)

    def _instruction(self, position: int) -> tuple[int, ...]:
        return _INSTRUCTION.unpack_from(self._program, position * _INSTRUCTION.size)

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
        length = len(self._program) // _INSTRUCTION.size
        while True:
            if self._position == self._fatal_position:
                self._die()
                return None
            if self._position == length:
                break
            code, target, target_at, source, source_at, nbytes = self._instruction(self._position)
            if code == Code.SEND:
                data = self._locate(source, source_at, nbytes).copy()
                self._to(target).send(self._process, data, nbytes)
            elif code == Code.RECEIVE:
                if self._halted:
                    return STALLED
                if not self._receive(self._from(source), self._locate(target, target_at, nbytes)):
                    return None
            elif code in _COPIES or code in _REDUCTIONS:
                start, count = (
                    self._position * _INSTRUCTION.size,
                    1 + source_at * (code not in _COPIES),
                )
                piece = self._program[start : start + count * _INSTRUCTION.size]
                self._arithmetic.run_briefly(piece, 0, *self._regions)
            elif code == Code.START:
                self._started_at = self._scheduler.now
            elif code == Code.HOLD:
                elapsed_ns = round((self._scheduler.now - self._started_at) * 1e9)
                struct.pack_into("q", self._locate(target, target_at, nbytes).data, 0, elapsed_ns)
                self.held = True
            elif code == Code.MATCH:
                headers = self._locate(source, 0, self._size * source_at).reshape(-1, source_at)
                if (headers[:, :nbytes] != headers[0, :nbytes]).any():
                    return PAUSED
            elif code == Code.PAUSE:
                return PAUSED
            elif code == Code.COMMIT:
                self.held = True
                if self._halted:
                    return STALLED
            elif code != Code.INPUT:
                raise ValueError(f"{Code(code).name} needs shared memory, which is not simulated")
            self._position += 1
        self.finished, self.in_progress, self.held = self.finished + 1, False, False
        self._process.exchanges_to_live -= 1
        return DONE

    def _locate(self, region: int, at: int, nbytes: int) -> Array:
        if region < HEADER or at < 0 or at + nbytes > len(self._regions[region - HEADER]):
            raise ValueError(f"instruction {self._position} is invalid")
        return self._regions[region - HEADER][at : at + nbytes]

    def _receive(self, stream: Stream, target: Array) -> bool:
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
