"""The handle that a call returns."""

import asyncio
import contextlib
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.loops import Handle
from actorcomm.errors import Disconnected
from actorcomm.telemetry.meter import Meter

T = TypeVar("T", covariant=True)


class Operation(Handle, Generic[T]):
    """A call that has started. `await` it, or call `wait()`, for its result.

    Its inputs and `out` belong to it until it is done. Cancelling a wait, or Ctrl-C, abandons
    only the wait. Once it is done, `contributors` holds the ranks whose data is in the result,
    `bytes_sent` the payload that this rank gave to others, and `algorithm` the one that ran.
    After an error they are (), 0 and "".
    """

    __slots__ = ("_meter", "_platform")

    def done(self) -> bool:
        """Whether it has committed or failed, so that `wait()` would not block."""
        return self._wakers is None

    def wait(self) -> T:
        """Block until the operation is done, and return its result or raise its error."""
        self._seen = True
        if self._wakers is not None:
            self._block()
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, T]:
        self._seen = True
        yield from self._until_done().__await__()
        return self.wait()

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "failed" if self._error else "done"
        return f"<Operation {self._name}, {state}>"

    def _begin(self) -> None:
        """For one that is made without its result."""
        self.contributors, self.bytes_sent, self.algorithm = (), 0, ""
        self._wakers, self._platform = [], this_thread.platform
        self._meter: Meter | None = None  # if it waits for peers, and not for an actor

    def _on_forgotten(self) -> None:
        if hasattr(self, "_platform") and self._platform.is_killed:
            return
        # That the rank has left since is an effect of the omission, and would mislead.
        is_news = self._error is not None and not isinstance(self._error, Disconnected)
        failed = f" It failed: {self._error}" if is_news else ""
        warnings.warn(
            f"nobody waited for {self._name}; `await` it or call .wait().{failed}",
            RuntimeWarning,
            stacklevel=2,
        )

    def _block(self) -> None:
        if self._wakers is not None:
            with self._waiting():
                this_thread.platform.wait(self._on_done)

    def _waiting(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if self._meter is None else self._meter.blocking()

    async def _until_done(self) -> None:
        loop = this_thread.platform.running_loop()
        done = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
                loop.call_soon_threadsafe(done.set)

        if self._on_done(wake):
            with self._waiting():
                await done.wait()
        else:
            await asyncio.sleep(0)

    def _on_done(self, wake: Callable[[], object]) -> bool:
        """Arrange a call from the finishing thread. False means that it is done already."""
        wakers = self._wakers
        if wakers is not None:
            wakers.append(wake)
        # `_finish` takes the list away before reading it, so one of the two sees the other.
        return self._wakers is not None

    def _finish(self, value: object = None, error: BaseException | None = None) -> None:
        self._value, self._error = value, error
        wakers, self._wakers = self._wakers, None
        for wake in wakers or ():
            wake()


class Receipt(Operation[T]):
    """A `recv`. Once it is done, `source` is the sender's rank.

    Cancelling its wait, or Ctrl-C, withdraws it, and its message waits for the next one.
    """

    __slots__ = ("_waits", "_withdraw", "source")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.source: int | None = None
        self._withdraw: Callable[[], object] | None = None
        self._waits: dict[object, Generator[Any, None, T]] = {}  # by the task that runs each

    def __await__(self) -> Generator[Any, None, T]:
        self._seen = True
        try:
            yield from self._until_done().__await__()
        except BaseException:
            self._give_up()
            raise
        return self.wait()

    def wait(self) -> T:
        self._seen = True
        try:
            if self._wakers is not None:
                self._block()
        except BaseException:
            self._give_up()
            raise
        self._withdraw = None
        return super().wait()

    # These three make it a coroutine. Anything else gets a wrapper from asyncio, and a task that
    # is cancelled before its first step, as by `wait_for(…, 0)`, would never reach the receipt.

    def send(self, value: None) -> Any:
        return self._step(lambda wait: wait.send(value))

    def throw(self, *error: Any) -> Any:
        self.close()
        return self._step(lambda wait: wait.throw(*error))

    def close(self) -> None:
        self._seen = True
        self._give_up()

    def _step(self, advance: Callable[[Generator[Any, None, T]], Any]) -> Any:
        task = asyncio.current_task()
        awaited = advance(wait := self._waits.pop(task, None) or self.__await__())
        self._waits[task] = wait
        return awaited

    def _give_up(self) -> None:
        withdraw, self._withdraw = self._withdraw, None
        if withdraw is not None:
            withdraw()
