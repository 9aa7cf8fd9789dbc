"""The stacks of a rank that cannot answer, as when a call into C holds the GIL.

A signal makes `faulthandler` write them, which needs no GIL, to a pipe that the node opens.
"""

import asyncio
import contextlib
import faulthandler
import functools
import os
import signal
from pathlib import Path

DUMP_SIGNAL = getattr(signal, "SIGRTMAX", 64) - 2  # macOS has none, and must get to its refusal.
PATIENCE_S = 1.0
PAUSE_S = 0.05
PIPE_BYTES = 64 << 10


@functools.cache
def offer_dumps() -> int:
    """In the rank. Returns the descriptor to read from, which is open until the process ends."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    faulthandler.register(DUMP_SIGNAL, writing)
    return reading


async def fetch_dump(pid: int, thread: int, descriptor: int) -> list[str]:
    """In the node, for its rank `pid`. Empty if that is frozen, or out of the node's sight.

    The signal goes to the `thread` of the rank's tree, so it interrupts no call of the user's.
    """
    text = b""
    with contextlib.suppress(OSError):
        if not os.path.exists(f"/proc/{pid}/task/{thread}") and os.getpgid(thread) != pid:
            return []
        if Path(f"/proc/{thread}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt":
            return []  # It would dump once it runs again, when its stacks are changing.
        pipe = os.open(f"/proc/{thread}/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            _read(pipe)  # A dump that came too late.
            os.kill(thread, DUMP_SIGNAL)
            for _ in range(round(PATIENCE_S / PAUSE_S)):
                await asyncio.sleep(PAUSE_S)
                if not (part := _read(pipe)) and text:
                    break
                text += part
        finally:
            os.close(pipe)
    lines = text.decode(errors="replace").replace("Current thread", "Thread").splitlines()
    return [line for line in lines if line]


def _read(pipe: int) -> bytes:
    try:
        return os.read(pipe, PIPE_BYTES)
    except BlockingIOError:
        return b""
