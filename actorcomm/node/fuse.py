"""Has the kernel kill a node that stays frozen, and so its ranks too.

The job goes on without a silent node. A frozen one cannot end its ranks, which would run on.
"""

import ctypes
import os
import signal
import threading

from actorcomm.node.console import start_thread

RESETS_PER_TIMEOUT = 10

_CLOCK_BOOTTIME = 7  # It counts the time for which the host was suspended.
_SIGEV_SIGNAL = 0


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_byte * 64),
    )


class Fuse:
    """A timer that sends SIGKILL. A thread of its own resets it, so a busy loop is no cause."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = _SignalEvent(None, signal.SIGKILL, _SIGEV_SIGNAL)
        arguments = ctypes.byref(event), ctypes.byref(self._timer)
        if self._library.timer_create(_CLOCK_BOOTTIME, *arguments):
            raise OSError(ctypes.get_errno(), f"timer_create: {os.strerror(ctypes.get_errno())}")
        self._closed = threading.Event()
        self._reset()
        start_thread(self._keep_resetting)

    def close(self) -> None:
        self._closed.set()

    def _keep_resetting(self) -> None:
        while not self._closed.wait(self._timeout / RESETS_PER_TIMEOUT):
            self._reset()
        self._library.timer_delete(self._timer)

    def _reset(self) -> None:
        # An itimerspec: no interval, and then the time left, each in seconds and nanoseconds.
        once = (ctypes.c_long * 4)(0, 0, *divmod(int(self._timeout * 1e9), 10**9))
        self._library.timer_settime(self._timer, 0, once, None)
