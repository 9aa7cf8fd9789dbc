"""Timeouts for calls, nearly all of which are answered long before.

A timer of the loop costs more than the rest of a call. So the calls of a loop share one, and only
those that are still open when it fires get their own.
"""

import asyncio
import math
import weakref
from collections.abc import Callable
from typing import Any

Deadline = tuple[float, Callable[..., None], float, object]
"""When, what to call with the future then, and two more arguments for that."""


class Deadlines:
    """A waiter puts its future in `open`, has it swept in time, and takes it out at the end."""

    __slots__ = ("next_sweep", "open")

    def __init__(self) -> None:
        self.open: dict[asyncio.Future[Any], Deadline] = {}
        self.next_sweep = math.inf

    def add(self, future: asyncio.Future[Any], deadline: Deadline) -> None:
        self.open[future] = deadline
        if deadline[0] < self.next_sweep:
            self.sweep_by(deadline[0])

    def sweep_by(self, when: float) -> None:
        self.next_sweep = when
        asyncio.get_running_loop().call_at(when, self._sweep, when)

    def _sweep(self, when: float) -> None:
        if when != self.next_sweep:  # An earlier one has taken its place.
            return
        self.next_sweep = math.inf
        for future, deadline in self.open.items():
            _set_timer(future, deadline)
        self.open.clear()


def _set_timer(future: asyncio.Future[Any], deadline: Deadline) -> None:
    when, expire, *arguments = deadline
    timer = future.get_loop().call_at(when, expire, future, *arguments)
    future.add_done_callback(lambda _: timer.cancel())


_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Deadlines]
_by_loop = weakref.WeakKeyDictionary()


def deadlines_of(loop: asyncio.AbstractEventLoop) -> Deadlines:
    return _by_loop.get(loop) or _by_loop.setdefault(loop, Deadlines())
