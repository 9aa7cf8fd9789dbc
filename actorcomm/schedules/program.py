"""The instructions of a schedule, and their encoding for arrays/native/lane.c."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from actorcomm.arrays.codes import Code as Code

# The regions that a program is run with. The lane supplies the first three. More may follow SOURCE.
SLOTS, FRONT_CELLS, BACK_CELLS, HEADER, AREA, TARGET, SOURCE = range(7)

STREAM_FROM_BYTES = 8 << 20  # A target this large would only push other data out of the cache.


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
