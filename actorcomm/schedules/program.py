"""The instructions of a schedule, and their encoding for arrays/native/lane.c."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

# The regions that a program is run with. The lane supplies the first three. More may follow SOURCE.
SLOTS, FRONT_CELLS, BACK_CELLS, HEADER, AREA, TARGET, SOURCE = range(7)

STREAM_FROM_BYTES = 8 << 20  # A target this large would only push other data out of the cache.


class Code(IntEnum):
    COPY = 0
    COPY_STREAMING = 1  # bypasses the cache
    REDUCE = 2  # combines the INPUT instructions that follow it, in their order
    REDUCE_STREAMING = 3
    INPUT = 4
    SWAP = 5  # exchanges the front and back cells, for later programs too
    SIGNAL = 6  # tells the other members that this one has reached a step
    WAIT = 7  # until all other members have signalled that step
    MATCH = 8  # pauses the program unless all members' headers are the same
    PAUSE = 9
    COMMIT = 10  # after this, no instruction may wait; before it, none may write a caller's buffer
    SEND = 11  # only queues the bytes; a later write to them waits until they have gone
    RECEIVE = 12  # waits for the next bytes from a member
    START = 13  # starts the clock
    HOLD = 14  # notes that this member has its whole result, and writes down the clock


class Place(NamedTuple):
    """A byte offset within one of the regions of memory that a program is run with."""

    region: int
    at: int = 0

    def plus(self, nbytes: int) -> "Place":
        return Place(self.region, self.at + nbytes)


class Instruction(NamedTuple):
    code: Code
    target: int = 0  # for SIGNAL and WAIT, the step; for SEND, the member
    target_at: int = 0
    source: int = 0  # for REDUCE, the kernel; for RECEIVE, the member
    source_at: int = 0  # for REDUCE, the number of inputs; for MATCH, the stride of the headers
    nbytes: int = 0


Program = Iterator[Instruction]


def copy(target: Place, source: Place, nbytes: int, stream: bool = False) -> Program:
    if nbytes:
        yield Instruction(Code.COPY_STREAMING if stream else Code.COPY, *target, *source, nbytes)


def reduce(
    target: Place, inputs: Sequence[Place], kernel: int, nbytes: int, stream: bool = False
) -> Program:
    if nbytes:
        code = Code.REDUCE_STREAMING if stream else Code.REDUCE
        yield Instruction(code, *target, kernel, len(inputs), nbytes)
        for place in inputs:
            yield Instruction(Code.INPUT, 0, 0, *place)


def send(member: int, source: Place, nbytes: int) -> Program:
    if nbytes:
        yield Instruction(Code.SEND, member, 0, *source, nbytes)


def receive(member: int, target: Place, nbytes: int) -> Program:
    if nbytes:
        yield Instruction(Code.RECEIVE, *target, member, 0, nbytes)


def commit() -> Program:
    yield Instruction(Code.COMMIT)


def meet(step: int) -> Program:
    yield Instruction(Code.SIGNAL, step)
    yield Instruction(Code.WAIT, step)


def encode(program: Iterable[Instruction]) -> bytes:
    return array("q", itertools.chain.from_iterable(program)).tobytes()
