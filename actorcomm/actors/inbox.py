"""What other threads hand to a loop. It runs in order, with one wake-up for all that waits."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

# On the loop itself, since what waits refers to it: a weak dictionary would never let go.
_ATTRIBUTE = "_actorcomm_inbox"


class _Inbox:
    """It has no lock, since a signal handler or a finalizer may use it in the middle of a `put`."""

    __slots__ = ("_actions", "_loop", "_wake_up")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._actions: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._wake_up: list[bool] = []  # the last one, emptied as it begins to run

    def put(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._actions.append((action, args))
        if not self._wake_up:
            self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            self._loop.call_soon_threadsafe(self._run, wake_up := [True])
            self._wake_up = wake_up  # Only now may others rely on it.

    def _run(self, wake_up: list[bool]) -> None:
        wake_up.clear()
        try:
            for _ in range(len(self._actions)):  # A fast sender must not starve the loop.
                action, args = self._actions.popleft()
                action(*args)
        except BaseException:
            self._wake()
            raise


def soon(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *args: Any) -> None:
    """In a later turn of that loop, and behind all that this thread has handed to it before."""
    if asyncio._get_running_loop() is loop:
        loop.call_soon(action, *args)
    elif not loop.is_closed():  # A closed loop has no actors left.
        inbox = getattr(loop, _ATTRIBUTE, None) or vars(loop).setdefault(_ATTRIBUTE, _Inbox(loop))
        inbox.put(action, args)


def on_loop(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *args: Any) -> None:
    """At once if this is its thread."""
    if asyncio._get_running_loop() is loop:
        action(*args)
    else:
        soon(loop, action, *args)
