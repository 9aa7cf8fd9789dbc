"""Notices that a process has been killed, without waiting for the kernel to free its memory.

That takes a good part of a second for a large rank, and only then does `wait` return. The last
thread to exit does it, so of any two threads, one exits at once. Linux 6.9 and later tell of that.
"""

import contextlib
import os
import select
import signal
from pathlib import Path

from actorcomm.syscalls import pidfd_open

LOOK_AGAIN_MS = 250  # for threads, while the process has too few
_PIDFD_THREAD = os.O_EXCL
_WATCHED = 2


def await_kill(pid: int) -> bool:
    """Block until the process has got SIGKILL.

    False means that it has exited, or that the kernel cannot tell: wait for it as usual.
    """
    with contextlib.suppress(OSError):
        while not _has_exited_after_wait(pid):
            # This field also shows the signal of a stop, and a debugger stops at any other.
            if int(Path(f"/proc/{pid}/stat").read_bytes().split()[-1]) == signal.SIGKILL:
                return True
    return False


def _has_exited_after_wait(pid: int) -> bool:
    """The wait also ends when one of its threads does."""
    with contextlib.ExitStack() as stack:
        poll = select.poll()

        def watch(task: int, flags: int) -> int:
            stack.callback(os.close, fd := pidfd_open(task, flags))
            poll.register(fd, select.POLLIN)
            return fd

        whole = watch(pid, 0)
        # The first thread reports only after all others.
        threads = [tid for tid in map(int, os.listdir(f"/proc/{pid}/task")) if tid != pid]
        try:
            for tid in threads[:_WATCHED]:
                watch(tid, _PIDFD_THREAD)
        except (ProcessLookupError, FileNotFoundError):
            return False
        return whole in dict(poll.poll(LOOK_AGAIN_MS if len(threads) < _WATCHED else None))
