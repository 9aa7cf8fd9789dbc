"""Timers and deferred replies, which end with their actor."""

from __future__ import annotations

import asyncio
import math
import threading
from typing import Any

from actorcomm.actors.cell import Cell
from actorcomm.actors.inbox import on_loop
from actorcomm.actors.mailbox import Answer, Signal
from actorcomm.actors.signals import Reason
from actorcomm.errors import Refuse

LONGEST_DELAY_S = 1e9


class _Tick(Signal):
    __slots__ = ("is_queued",)

    def __init__(self) -> None:
        self.is_queued = False

    def close(self) -> None:
        self.is_queued = False


class Timer:
    """What `send_after` and `send_every` return. It ends with its actor."""

    __slots__ = ("_cell", "_due", "_handle", "_interval", "_message", "_tick")

    def __init__(self, cell: Cell, message: Any, seconds: float, repeats: bool) -> None:
        seconds = min(seconds, LONGEST_DELAY_S)
        self._cell, self._message, self._interval = cell, message, seconds if repeats else None
        self._due, self._tick = cell.loop.time() + seconds, _Tick()
        self._handle: asyncio.TimerHandle = cell.loop.call_later(seconds, self._fire)
        cell.own(self)

    def cancel(self) -> None:
        """Send nothing more. A message that is queued already is still handled."""
        self._handle.cancel()
        self._cell.belongings.pop(self, None)

    def _outlive(self, reason: Reason) -> None:
        self._handle.cancel()

    def _fire(self) -> None:
        if not self._tick.is_queued:  # Ticks do not pile up behind a slow handler.
            self._tick.is_queued = True
            self._cell.mailbox.put(self._message, self._tick)
        if (interval := self._interval) is None:
            self.cancel()
            return
        now = self._cell.loop.time()
        self._due += interval * max(1, math.floor((now - self._due) / interval) + 1)
        self._handle = self._cell.loop.call_later(self._due - now, self._fire)


class Reply:
    """A call that its handler has left open. Any thread may answer it, and the first answer counts.

    If the actor ends first, the caller gets `ActorDied`.
    """

    __slots__ = ("_answer", "_cell", "_turn")

    def __init__(self, cell: Cell, answer: Answer | None) -> None:
        self._cell, self._answer = cell, answer
        self._turn = threading.Lock()  # The first answer takes it for good.
        if answer is not None:
            cell.own(self, answer)
            if isinstance(answer, asyncio.Future):  # The caller may time out.
                answer.add_done_callback(lambda done: cell.belongings.pop(done, None))

    def send(self, result: Any) -> None:
        """Have the call return `result`."""
        self._give(result, None)

    def refuse(self, reason: object) -> None:
        """Have the call raise `Refuse(reason)`."""
        self._give(None, Refuse(reason))

    def _give(self, result: Any, refusal: Refuse | None) -> None:
        # Or an answer on the loop could overtake an earlier one from another thread.
        if self._turn.acquire(blocking=False):
            on_loop(self._cell.loop, self._settle, result, refusal)

    def _outlive(self, reason: Reason) -> None:
        if self._answer is not None:
            self._cell.fail(self._answer, delivered=True)

    def _settle(self, result: Any, refusal: Refuse | None) -> None:
        answer, self._answer = self._answer, None
        self._cell.belongings.pop(answer, None)
        if answer is not None and not answer.done():
            answer.set_result(result) if refusal is None else answer.set_exception(refusal)
