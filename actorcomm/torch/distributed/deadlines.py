"""torch's timeouts, of which each group and each call can have its own.

The engine has one for the whole rank, and it removes the rank that is late. In torch, the one that
waits gives up.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actorcomm.comm.channel import Channel
from actorcomm.comm.operation import Operation
from actorcomm.errors import CallTimeout, name_ranks
from actorcomm.torch.distributed.delivery import when_done

TICK_S = 0.1


@dataclass(slots=True)
class _Watch:
    seconds: float
    queue: Channel | None  # None for a message, which waits behind nothing
    ticks: int = -1  # The first comes after less than a whole one.


class Deadlines:
    """Counts ticks, so that the time during which the job is suspended does not count."""

    def __init__(self) -> None:
        self._watches: dict[Operation[Any], _Watch] = {}  # oldest first

    def __bool__(self) -> bool:
        return bool(self._watches)

    def watch(self, operation: Operation[Any], seconds: float, queue: Channel | None) -> None:
        """Its time runs while it is the first in its queue."""
        if not operation.done() and operation not in self._watches:
            self._watches[operation] = _Watch(seconds, queue)
            when_done(operation, lambda: self._watches.pop(operation, None))

    async def enforce(self, give_up: Callable[[CallTimeout], None]) -> None:
        """On the rank's loop."""
        while (overdue := self._tick()) is None:
            await asyncio.sleep(TICK_S)
        give_up(overdue)

    def _tick(self) -> CallTimeout | None:
        busy: set[Channel] = set()
        for operation, watch in self._watches.copy().items():
            if operation.done() or watch.queue in busy:
                continue
            if watch.queue is not None:
                busy.add(watch.queue)
            watch.ticks += 1
            if watch.ticks * TICK_S >= watch.seconds:
                wait = None if watch.queue is None else watch.queue.observe_wait()
                is_known = wait is not None and wait.absent and not wait.is_moving
                whom = f", waiting for {name_ranks(wait.absent)}" if wait and is_known else ""
                return CallTimeout(
                    f"{operation._name} reached its timeout of {watch.seconds:g} s{whom}"
                )
        return None
