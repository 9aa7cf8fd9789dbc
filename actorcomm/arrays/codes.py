"""What a lane can be told to do. native/lane.h has the same numbers."""

from enum import IntEnum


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
