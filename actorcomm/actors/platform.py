"""Where threads, event loops and blocking waits come from. `actorcomm.testing` has its own."""

import asyncio
import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import uvloop

SIGNAL_CHECK_S = 0.25

Action = Callable[[], object]


class Platform:
    """The operating system's."""

    is_killed = False  # Only a simulated process has objects that outlive its death.

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return uvloop.new_event_loop()

    def running_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    if TYPE_CHECKING:

        def now(self) -> float: ...

    else:
        now = staticmethod(time.monotonic)  # Every operation reads it twice.

    def new_lock(self) -> AbstractContextManager[object]:
        """One that may be held across a wait."""
        return threading.Lock()

    def start_thread(self, name: str, body: Action) -> Action:
        """Returns what waits for its end."""
        thread = threading.Thread(target=body, name=name, daemon=True)
        thread.start()
        return thread.join

    def start_worker(self, name: str) -> Callable[[Action | None], None]:
        """Returns what queues a job for a new thread. None ends the thread."""
        jobs: queue.SimpleQueue[Action | None] = queue.SimpleQueue()

        def serve() -> None:
            while (job := jobs.get()) is not None:
                job()
                del job  # An idle worker must not keep the last job's arrays alive.

        self.start_thread(name, serve)
        return jobs.put

    def wait(self, arrange: Callable[[Action], bool]) -> None:
        """Block until the action given to `arrange` is called, unless that returns False."""
        done = threading.Lock()
        done.acquire()
        if arrange(done.release):
            # A Ctrl-C that lands just before the thread sleeps does not wake it.
            while not done.acquire(timeout=SIGNAL_CHECK_S):
                pass

    def wait_for(self, future: concurrent.futures.Future[Any]) -> None:
        def arrange(wake: Action) -> bool:
            future.add_done_callback(lambda _: wake())
            return not future.done()

        self.wait(arrange)


class _ThisThread(threading.local):
    platform = Platform()


this_thread = _ThisThread()
