"""References: the only way to reach an actor."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actorcomm.errors import ActorDied, CallTimeout, InvalidArgument, require_number

if TYPE_CHECKING:
    from actorcomm.actors.cell import Cell
    from actorcomm.actors.supervisor import Supervisor

Message = TypeVar("Message", contravariant=True)

CRASHES_PER_MESSAGE = 3


class Ref(Generic[Message]):
    """Names an actor, and follows it through restarts. Any thread may use it."""

    __slots__ = ("_loop", "_path", "_supervisor", "name")

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self.name = name
        self._supervisor = supervisor
        self._path = tuple(name.split("/"))
        self._loop = supervisor._running().loop

    def __repr__(self) -> str:
        return f"<Ref {self.name!r}>"

    def cast(self, message: Message) -> None:
        """Send without waiting. The message is dropped if the actor is not running."""
        self._on_loop(self._cast, message)

    def kill(self) -> None:
        """Crash the actor at once, with the reason "killed" and without its `on_stop`."""
        self._on_loop(self._kill)

    async def call(self, message: Message, timeout: float | None = 5.0) -> Any:
        """Send, and wait for the answer. Raises `ActorDied`, `CallTimeout` or `Refuse`."""
        if timeout is not None:
            timeout = require_number("timeout", timeout, 0)
        cell = self._supervisor._find(self._path)
        if cell is None:
            raise ActorDied(self.name, "noproc", delivered=False)
        if asyncio.get_running_loop() is not self._loop:
            call = asyncio.run_coroutine_threadsafe(self.call(message, timeout), self._loop)
            return await asyncio.wrap_future(call)
        if asyncio.current_task() is cell.task:
            raise InvalidArgument(f"actor {self.name!r} cannot call itself; use cast()")
        reply: asyncio.Future[Any] = self._loop.create_future()
        cell.send(message, reply)
        if timeout is None:
            return await reply
        timer = self._loop.call_later(timeout, self._time_out, reply, timeout)
        try:
            return await reply
        finally:
            timer.cancel()

    def _time_out(self, reply: asyncio.Future[Any], timeout: float) -> None:
        if not reply.done():
            reply.set_exception(
                CallTimeout(
                    f"actor {self.name!r} did not answer in {timeout:g} s. It may still handle "
                    "the message; pass a longer timeout= if it is only slow."
                )
            )

    def _on_loop(self, action: Callable[..., None], *args: Any) -> None:
        if asyncio._get_running_loop() is self._loop:
            action(*args)
        else:
            with contextlib.suppress(RuntimeError):  # A closed loop has no actors left.
                self._loop.call_soon_threadsafe(action, *args)

    def _cast(self, message: Message) -> None:
        cell: Cell | None = self._supervisor._find(self._path)
        if cell is not None:
            cell.send(message)

    def _kill(self) -> None:
        cell = self._supervisor._find(self._path)
        if cell is not None:
            cell.kill()


async def call_until_answered(ref: Ref[Any], message: object) -> Any:
    """Call again after each restart. Handling the message twice must be harmless.

    Kills are retried for as long as the actor is restarted. A message that keeps crashing its
    actor is given up on.
    """
    crashes = 0
    while True:
        try:
            return await ref.call(message, timeout=None)
        except ActorDied as died:
            crashes += died.delivered and died.reason != "killed"
            if crashes == CRASHES_PER_MESSAGE or not ref._supervisor._keeps_alive(ref._path):
                raise
            if died.reason == "noproc":
                await asyncio.sleep(0.001)
