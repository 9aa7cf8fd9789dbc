"""Where actors and their blocking work run."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from actorcomm.actors.platform import this_thread

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on uvloop."""
    with asyncio.Runner(loop_factory=this_thread.platform.new_loop) as runner:
        return runner.run(main)


class LoopThread:
    """An event loop on a thread of its own, which the caller's compute cannot block."""

    def __init__(self, name: str) -> None:
        self.loop = this_thread.platform.new_loop()
        self._join = this_thread.platform.start_thread(name, self._run)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._join()

    def _run(self) -> None:
        # The runner cancels the tasks that are left, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()


class Worker:
    """Runs an actor's blocking jobs one after another, off the loop.

    A thread cannot be killed, so a job outlives the actor that began it. The worker is therefore
    kept by the supervisor: a restarted actor's first job queues behind the orphan, and sees its
    effects. Unlike an executor, it still works while the interpreter runs its exit handlers.
    """

    def __init__(self, name: str) -> None:
        self._put = this_thread.platform.start_worker(name)

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job that handles its own errors."""
        self._put(job)

    async def run(self, job: Callable[..., T], *args: Any) -> T:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T] = loop.create_future()

        def deliver(setter: Callable[[Any], None], value: object) -> None:
            if not result.done():
                setter(value)

        def attempt() -> None:
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = result.set_result, job(*args)
            except StopIteration as error:  # A future refuses it, and would never be done.
                failure = RuntimeError("a worker's job raised StopIteration")
                failure.__cause__ = error
                outcome = result.set_exception, failure
            except BaseException as error:
                outcome = result.set_exception, error
            with contextlib.suppress(RuntimeError):  # The loop closed in the meantime.
                loop.call_soon_threadsafe(deliver, *outcome)

        self.post(attempt)
        return await result

    def stop(self) -> None:
        self._put(None)
