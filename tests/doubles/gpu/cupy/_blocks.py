"""The pool behind device and pinned memory.

Blocks are never returned to the system, so work that outlives its memory corrupts data and does
not crash. There are no locks, because the garbage collector frees blocks at any moment.
"""

import bisect
import functools

import numpy as np

from cupy import _machine

GARBAGE = 0x7B  # A huge finite number in every type, so that no sum hides it.
ALIGNMENT = 512
GUARD_BYTES = 64  # Every block has at least these after its end.
HOST = -1  # In place of a device, for pinned memory.

_starts = []
_by_start = {}
_free = {}


class Block:
    def __init__(self, device, queue, capacity):
        self.device, self.queue, self.capacity = device, queue, capacity
        self.size = 0  # while it is free
        padded = np.full(capacity + GUARD_BYTES + ALIGNMENT, GARBAGE, np.uint8)
        self.bytes = padded[-padded.ctypes.data % ALIGNMENT :]
        self.start = self.bytes.ctypes.data
        self._spares = _free.setdefault((queue, capacity), [])
        _by_start[self.start] = self
        bisect.insort(_starts, self.start)

    def free(self):
        """Its stream may reuse it at once, so the next thing that stream does is to spoil it."""
        spoil = functools.partial(self.bytes[: self.size].fill, GARBAGE)
        self.size = 0
        if self.queue is None or self.queue.last().done:
            spoil()
        else:
            self.queue.append(spoil)
        self._spares.append(self)


def allocate(size, device, queue):
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 3, 0))
    capacity = -(-size // step) * step
    try:
        block = _free[queue, capacity].pop()
    except LookupError:
        block = Block(device, queue, capacity)
    block.size = size
    return block


def of_device(device):
    return [block for block in _by_start.copy().values() if block.device == device]


def find(address):
    """None for ordinary host memory."""
    while True:
        known = len(_starts)
        place = bisect.bisect_right(_starts, address)
        block = _by_start[_starts[place - 1]] if place else None
        if known == len(_starts):  # No block was added meanwhile.
            return block if block and address < block.start + block.capacity + GUARD_BYTES else None


def span(address, nbytes, device=None):
    """These bytes of a live allocation. Holding them does not keep it allocated."""
    block = find(address)
    if block is None or (block.device == HOST) != (device == HOST):
        raise _machine.misuse(f"{address:#x} is not in device memory")
    if device not in (None, block.device):
        raise _machine.misuse(f"device {device} was given memory of device {block.device}")
    if not block.size:
        raise _machine.misuse("the memory has been freed")
    if (offset := address - block.start) + nbytes > block.size:
        raise _machine.misuse(
            f"{nbytes} bytes from offset {offset} overrun an allocation of {block.size}"
        )
    return block.bytes[offset : offset + nbytes]
