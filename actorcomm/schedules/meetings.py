"""What comes before and after an algorithm that runs over links.

The *greeting* gives every member every header. The *closing* is a barrier that a member enters
once it holds its whole result, so one that comes out of it may commit. Both take log n rounds
between the same pairs. They work on the *desk*: a private HEADER region.
"""

from actorcomm.arrays.dtypes import by_name, kernel_for
from actorcomm.schedules import flows
from actorcomm.schedules.pattern import CLAIM_BYTES, HEADER_BYTES
from actorcomm.schedules.program import (
    HEADER,
    Code,
    Instruction,
    Place,
    Program,
    commit,
    copy,
    receive,
    reduce,
    send,
)

CLOCK_BYTES = 8
_LONGER = kernel_for("max", by_name("int64"))


def header_at(member: int) -> int:
    return member * HEADER_BYTES


def clocks_at(size: int) -> int:
    """After the headers lie this member's nanoseconds, the slowest member's, and room for one."""
    return size * HEADER_BYTES


def desk_bytes(size: int) -> int:
    return clocks_at(size) + 3 * CLOCK_BYTES


def greet(member: int, size: int) -> Program:
    """The tree flow, in whole runs of headers, so that building it takes log n steps."""
    for [outward], [inward] in flows.tree(member, size):
        for transfer, (peer, first, count) in ((send, outward), (receive, inward)):
            before_end = min(count, size - first % size)
            for start, length in ((first % size, before_end), (0, count - before_end)):
                yield from transfer(peer % size, Place(HEADER, header_at(start)), header_at(length))


def pause_unless_agreed() -> Instruction:
    return Instruction(Code.MATCH, 0, 0, HEADER, HEADER_BYTES, CLAIM_BYTES)


def close(member: int, size: int) -> Program:
    """The barrier's token is the longest time since START, so all members learn the same one."""
    own, slowest, heard = (Place(HEADER, clocks_at(size) + n * CLOCK_BYTES) for n in range(3))
    yield Instruction(Code.HOLD, *own, nbytes=CLOCK_BYTES)
    yield from copy(slowest, own, CLOCK_BYTES)
    for reach in flows.doublings(size):
        yield from send((member - reach) % size, slowest, CLOCK_BYTES)
        yield from receive((member + reach) % size, heard, CLOCK_BYTES)
        yield from reduce(slowest, [slowest, heard], _LONGER, CLOCK_BYTES)
    yield from commit()
