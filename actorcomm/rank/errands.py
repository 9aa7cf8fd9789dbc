"""Work on the disk that goes on beside the job, and that leaving waits for."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

from actorcomm.actors.platform import this_thread
from actorcomm.comm.operation import Operation
from actorcomm.errors import describe_reason

log = logging.getLogger("actorcomm")

T = TypeVar("T")


class Errands:
    """Each has a thread of its own, which cannot be stopped. Nobody waits for it past `limit_s`."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s, self._now = limit_s, this_thread.platform.now
        self._deadlines: dict[Operation[Any], float] = {}  # of those not yet collected

    def start(self, name: str, work: Callable[[], T]) -> Operation[T]:
        errand: Operation[T] = Operation(name)
        errand._seen = True

        def run() -> None:
            try:
                result = work()
            except Exception as error:
                errand._finish(error=error)
            else:
                errand._finish(result)

        self._deadlines[errand] = self._now() + self.limit_s
        this_thread.platform.start_thread("actorcomm errand", run)
        return errand

    def is_overdue(self, errand: Operation[Any]) -> bool:
        return self._now() >= self._deadlines[errand]

    def collect(self, errand: Operation[T]) -> T:
        """The result of one that is done, or its error."""
        del self._deadlines[errand]
        return errand.wait()

    async def wait(self, errand: Operation[Any], seconds: float = math.inf) -> None:
        seconds = min(seconds, self._deadlines.get(errand, 0) - self._now())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(errand._until_done(), max(0, seconds))

    async def wait_for_all(self) -> None:
        for errand in list(self._deadlines):
            await self.wait(errand)

    def warn_of_uncollected(self) -> None:
        for errand in list(self._deadlines):
            if not errand.done():
                log.warning("%s had not finished when this rank left", errand._name)
            elif errand._error is not None:
                log.warning("%s failed: %s", errand._name, describe_reason(errand._error))
