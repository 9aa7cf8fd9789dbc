"""An asyncio loop on the virtual clock. It has no descriptors."""

import asyncio
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from actorcomm.actors import Worker
from actorcomm.actors.platform import Platform
from actorcomm.testing.scheduler import Ended, Fiber, Scheduler

# Code that polls with sleep(0) must let the clock move, so a loop that never idles is made to.
MAX_BUSY_TURNS = 100
SHORTEST_BREAK_S, LONGEST_BREAK_S = 1e-6, 0.01
MAX_DYING_TURNS = 1000


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector, which is where the base class waits."""

    def __init__(self, scheduler: Scheduler, platform: Platform) -> None:
        super().__init__()
        self._scheduler, self._platform, self._selector = scheduler, platform, self
        self._sleeper: Fiber | None = None
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._busy_turns, self._break_s, self._dying_turns = 0, SHORTEST_BREAK_S, 0
        self.set_debug(False)  # It would take a turn that parks for a slow one.

    def time(self) -> float:
        return self._scheduler.now

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        self._tasks.add(task)
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: object, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        worker = Worker("executor")
        task = self.create_task(worker.run(func, *args))
        task.add_done_callback(lambda _: worker.stop())
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._platform.is_killed:
            super().call_exception_handler(context)

    def select(self, timeout: float | None) -> list[object]:
        if self._platform.is_killed:
            self._die(is_idle=timeout != 0)
        elif timeout != 0:
            self._busy_turns, self._break_s = 0, SHORTEST_BREAK_S
            self._sleep(math.inf if timeout is None else timeout)
        elif self._busy_turns < MAX_BUSY_TURNS:
            self._busy_turns += 1
        else:
            self._sleep(self._break_s)
            self._busy_turns, self._break_s = 0, min(2 * self._break_s, LONGEST_BREAK_S)
        self._clock_resolution = 4 * math.ulp(self.time())
        return []

    def _sleep(self, seconds: float) -> None:
        self._sleeper = self._scheduler.running
        try:
            self._scheduler.park(seconds)
        except Ended:
            self._die(is_idle=False)
        finally:
            self._sleeper = None

    def _die(self, is_idle: bool) -> None:
        """Tasks have to run to their end, or they would complain when they are collected."""
        tasks = [task for task in self._tasks if not task.done()]
        self._dying_turns += 1
        if (is_idle and not tasks) or self._dying_turns > MAX_DYING_TURNS:
            raise Ended
        for task in tasks:
            task.cancel()

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        if self._sleeper is not None:
            self._scheduler.wake(self._sleeper)
