"""Keeps a loop from sleeping while an answer, or the next call, is likely to come.

A call passes through several threads, and an idle core takes longer to wake than they take to run.
"""

import asyncio
import os
import time

AWAKE_S = 600e-6


class Vigil:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._until: float | None = None

    def extend(self) -> None:
        if self._until is None:
            self._loop.call_soon(self._keep)
        self._until = time.monotonic() + AWAKE_S

    def _keep(self) -> None:
        if self._until is not None and time.monotonic() < self._until:
            os.sched_yield()
            self._loop.call_soon(self._keep)
        else:
            self._until = None
