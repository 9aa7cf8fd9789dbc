"""What a program's instructions mean, wherever its bytes travel: over links, or in a simulation."""

import struct
from abc import ABC, abstractmethod

from actorcomm.arrays.codes import Code
from actorcomm.arrays.fallback.reductions import reduce
from actorcomm.arrays.fallback.views import Array

DONE, STALLED, PAUSED = range(3)

INSTRUCTION = struct.Struct("6q")
_COPIES = {Code.COPY, Code.COPY_STREAMING}
_REDUCTIONS = {Code.REDUCE, Code.REDUCE_STREAMING}
_FILLS = {*_COPIES, *_REDUCTIONS, Code.RECEIVE, Code.HOLD}
_STOPS = {Code.MATCH, Code.PAUSE, Code.COMMIT}


class Interpreter(ABC):
    """One member's place in a program. `Lane` in _native.pyi documents the attributes."""

    def __init__(self, size: int) -> None:
        self.finished, self.in_progress, self.held, self.met_ns = 0, False, False, 0
        self._size, self._halted, self._started_ns = size, False, 0
        self._program, self._position = b"", 0
        self._regions: list[Array] = []  # of bytes, by the numbers that instructions give them

    @abstractmethod
    def _now_ns(self) -> int: ...

    @abstractmethod
    def _send(self, member: int, source: Array) -> None: ...

    @abstractmethod
    def _receive(self, member: int, target: Array) -> bool:
        """False if it is not full yet. The next call then goes on where this one stopped."""

    @abstractmethod
    def _release(self, target: Array | None) -> bool:
        """Whether no send still has to read from there, or with None, from anywhere."""

    def _meet(self, code: int) -> None:
        raise ValueError(f"{Code(code).name} needs shared memory")

    @property
    def _length(self) -> int:
        return len(self._program) // INSTRUCTION.size

    def _instruction(self, position: int) -> tuple[int, ...]:
        return INSTRUCTION.unpack_from(self._program, position * INSTRUCTION.size)

    def _step(self) -> int:
        """Carry out the next instruction. Unless that is DONE, it stays the next."""
        code, target, target_at, source, source_at, nbytes = self._instruction(self._position)
        if code == Code.SEND:
            self._send(target, self._locate(source, source_at, nbytes))
        elif code in _FILLS:
            place = self._locate(target, target_at, nbytes)
            if not self._release(place) or not self._fill(code, place, source, source_at):
                return STALLED
        elif code in _STOPS:
            if not self._release(None):
                return STALLED
            if code == Code.COMMIT:
                self.held = True
                if self._halted:
                    return STALLED
            else:
                self.met_ns = self.met_ns or self._now_ns()
                if code == Code.PAUSE or not self._match(source, source_at, nbytes):
                    return PAUSED
        elif code == Code.START:
            self._started_ns = self._now_ns()
        elif code != Code.INPUT:
            self._meet(code)
        self._position += 1
        return DONE

    def _finish(self) -> None:
        # One statement without a call, which neither another thread nor a Ctrl-C can cut in two.
        self.finished, self.in_progress, self.held = self.finished + 1, False, False

    def _fill(self, code: int, target: Array, source: int, source_at: int) -> bool:
        if code == Code.RECEIVE:
            return not self._halted and self._receive(source, target)
        if code in _COPIES:
            target[...] = self._locate(source, source_at, target.size)
        elif code in _REDUCTIONS:
            self._reduce(source, target, source_at)
        else:
            struct.pack_into("q", target.data, 0, self._now_ns() - self._started_ns)
            self.held = True
        return True

    def _reduce(self, kernel: int, target: Array, count: int) -> None:
        inputs = (self._instruction(self._position + 1 + i) for i in range(count))
        reduce(kernel, target, [self._locate(each[3], each[4], target.size) for each in inputs])

    def _match(self, region: int, stride: int, nbytes: int) -> bool:
        span = self._locate(region, 0, (self._size - 1) * stride + nbytes).tobytes()
        return all(span.startswith(span[:nbytes], n * stride) for n in range(1, self._size))

    def _locate(self, region: int, at: int, nbytes: int) -> Array:
        regions = self._regions
        if not 0 <= region < len(regions) or not 0 <= at < at + nbytes <= len(regions[region]):
            raise ValueError(f"instruction {self._position} is invalid")
        return regions[region][at : at + nbytes]
