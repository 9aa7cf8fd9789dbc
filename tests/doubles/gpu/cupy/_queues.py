"""The work behind streams. It runs only when somebody asks whether it has, and on their thread.

Nothing here waits for a lock, because the garbage collector may call in at any moment.
"""

import contextlib
import itertools
import threading
import time
from collections import deque

import numpy as np

from cupy import _machine

DEPTH = 4096  # A queue that gets longer than this starts to run by itself.
NAP_S = 0.0002
LEGACY = 1  # The null stream's other handle.

_handles = itertools.count(0x5000_0000, 16)
_by_handle = {}
_nulls = {}


class Work:
    """`step` returns False while it has to wait, and is then called again."""

    def __init__(self, queue, step):
        self.queue, self.step, self.done = queue, step, False

    def poll(self):
        return self.done or self.queue.advance(self)

    def wait(self):
        while not self.poll():
            time.sleep(NAP_S)


NOTHING = Work(None, None)
NOTHING.done = True


class Queue:
    def __init__(self, device, blocking, handle):
        self.device, self.blocking, self.handle = device, blocking, handle
        self.destroyed = False
        self._pending = deque()
        self._running = threading.Lock()

    def put(self, step):
        self._follow_implicitly()
        work = self.append(step)
        if len(self._pending) > DEPTH:
            work.poll()
        return work

    def append(self, step):
        work = Work(self, step)
        self._pending.append(work)
        return work

    def follow(self, work):
        if not work.done and work.queue is not self:
            self.append(work.poll)

    def last(self):
        try:
            return self._pending[-1]
        except IndexError:
            return NOTHING

    def mark(self):
        """What an event recorded now stands for."""
        self._follow_implicitly()
        return self.last()

    def advance(self, goal):
        if not self._running.acquire(blocking=False):
            return False
        try:
            with np.errstate(all="ignore"):
                while not goal.done and self._run_first():
                    pass
        finally:
            self._running.release()
        return goal.done

    def _run_first(self):
        work, is_over = self._pending[0], True  # An exception ends it too.
        try:
            is_over = work.step() is not False
        finally:
            if is_over:
                work.done, work.step = True, None
                self._pending.popleft()
        return is_over

    def _follow_implicitly(self):
        """The null stream and the blocking streams wait for each other."""
        if not self.handle:
            for other in of_device(self.device):
                if other.blocking:
                    self.follow(other.last())
        elif self.blocking:
            self.follow(null(self.device).last())


def create(device, blocking):
    queue = Queue(device, blocking, next(_handles))
    _by_handle[queue.handle] = queue
    return queue


def null(device):
    return _nulls.get(device) or _nulls.setdefault(device, Queue(device, True, 0))


def of_device(device):
    return [null(device), *(each for each in _by_handle.copy().values() if each.device == device)]


def find(handle, device=None):
    if handle in (0, LEGACY):
        return null(_machine.current_device() if device is None else device)
    if (queue := _by_handle.get(handle)) is None or queue.destroyed:
        raise _machine.misuse(f"{handle!r} is not a live stream", _machine.INVALID_HANDLE)
    return queue


@contextlib.contextmanager
def on_device(device):
    before = _machine.current_device()
    _machine.set_device(device)
    try:
        yield
    finally:
        _machine.set_device(before)
