"""References: the only way to reach an actor, in this process or on another node."""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actorcomm.actors.cell import Cell, is_undead, living, undead
from actorcomm.actors.crossing import Begun, Crossing, Withdraw
from actorcomm.actors.deadlines import deadlines_of
from actorcomm.actors.inbox import on_loop, soon
from actorcomm.errors import ActorDied, CallTimeout, require_number

if TYPE_CHECKING:
    import typing_extensions

    from actorcomm.actors.ties import End

    Message = typing_extensions.TypeVar("Message", contravariant=True, default=Any)
else:
    Message = TypeVar("Message", contravariant=True)

GRACE_S = 0.25  # for another loop to report a timeout, which alone knows what was delivered


class Ref(ABC, Generic[Message]):
    """Names an actor, and follows it through restarts. Any thread may use it."""

    __slots__ = ("_deadlines", "_loop", "name")

    def __init__(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self.name, self._loop, self._deadlines = name, loop, deadlines_of(loop)

    def __repr__(self) -> str:
        return f"<Ref {self.name!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __deepcopy__(self, memo: object) -> Ref[Message]:
        return self

    @abstractmethod
    def cast(self, message: Message) -> None:
        """Send without waiting. It is a dead letter if the actor is not running."""

    async def send(self, message: Message, timeout: float | None = 60.0) -> None:
        """As `cast`, but wait while the actor is far behind. Raises `ActorDied`, `CallTimeout`."""
        if timeout is not None and not (type(timeout) is float and timeout >= 0):
            timeout = require_number("timeout", timeout, 0)
        if undead and is_undead():
            raise asyncio.CancelledError
        if _get_running_loop() is not self._loop:
            offer = self._prepare_offer(message)
            await self._across(lambda: (offer(), lambda: True), timeout)
        elif (admitted := self._offer(message)) is not None:
            with self._waiting_for(admitted):
                await self._await(admitted, timeout, lambda: True)

    async def call(self, message: Message, timeout: float | None = 5.0) -> Any:
        """Send, and wait for the answer. Raises `ActorDied`, `CallTimeout` or `Refuse`."""
        if timeout is not None and not (type(timeout) is float and timeout >= 0):
            timeout = require_number("timeout", timeout, 0)
        if undead and is_undead():
            raise asyncio.CancelledError
        if _get_running_loop() is not (loop := self._loop):
            return await self._call_across(message, timeout)
        answer: asyncio.Future[Any] = loop.create_future()
        caller = living.get(current_task(loop))
        try:
            return await self._await(answer, timeout, self._request(message, answer, caller))
        finally:
            if caller is not None and caller.waiting is not None:
                caller.waiting.close()

    def kill(self) -> None:
        """Crash the actor at once, with the reason "killed" and without its `on_stop`."""
        on_loop(self._loop, self._kill)

    @property
    @abstractmethod
    def _identity(self) -> Hashable: ...

    # These three run on `_loop`.

    @abstractmethod
    def _offer(self, message: Message) -> asyncio.Future[None] | None:
        """None if it is on its way. Otherwise the future is done when it is, unless that has been
        cancelled or failed before."""

    @abstractmethod
    def _request(
        self, message: Message, answer: asyncio.Future[Any], caller: Cell | None
    ) -> Withdraw | None:
        """It opens a `Waiting` for the `caller`, the actor whose handler makes the call."""

    @abstractmethod
    def _kill(self) -> None: ...

    @abstractmethod
    def _tie(self, near: End, linked: Ref[Any] | None) -> End:
        """From any thread: join `near` to the actor's present life, and return the other end.

        `linked` is the actor at `near` if the tie is a link, and None if it is a monitor.
        """

    def _waiting_for(self, room: asyncio.Future[None]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    # These run on the loop of a sender that is not on `_loop`. What they return runs on `_loop`.

    def _prepare_offer(self, message: Message) -> Callable[[], asyncio.Future[None] | None]:
        return lambda: self._offer(message)

    def _prepare_request(
        self, message: Message, caller: Cell | None
    ) -> Callable[[asyncio.Future[Any]], Withdraw | None]:
        return lambda answer: self._request(message, answer, None)

    def _require_loop(self) -> None:
        """Raise `ActorDied` if `_loop` may never run again."""
        if self._loop.is_closed():
            raise ActorDied(self.name, "noproc", delivered=False)

    async def _call_across(self, message: Message, timeout: float | None) -> Any:
        def begin() -> Begun:
            return (answer := self._loop.create_future()), request(answer)

        caller = living.get(current_task())
        try:
            request = self._prepare_request(message, caller)
            return await self._across(begin, timeout)
        finally:
            if caller is not None and caller.waiting is not None:
                caller.waiting.close()

    async def _across(self, begin: Callable[[], Begun], timeout: float | None) -> Any:
        """It crosses as casts and exits do, and so keeps its place among them."""
        self._require_loop()
        here = asyncio.get_running_loop()
        crossing, deadlines = Crossing(outcome := here.create_future()), deadlines_of(here)
        soon(self._loop, self._arrive, crossing, begin, timeout)
        if timeout is not None:  # The other loop may be blocked, so this one keeps the time too.
            deadlines.add(
                outcome, (here.time() + timeout + GRACE_S, self._give_up, timeout, crossing)
            )
        try:
            return await outcome
        except asyncio.CancelledError:
            soon(self._loop, crossing.abandon)
            raise
        finally:
            deadlines.open.pop(outcome, None)

    def _arrive(
        self, crossing: Crossing, begin: Callable[[], Begun], timeout: float | None
    ) -> None:
        future, withdraw = crossing.start(begin)
        if future is not None and timeout is not None:
            self._deadlines.add(
                future, (self._loop.time() + timeout, self._time_out, timeout, withdraw)
            )
            future.add_done_callback(lambda done: self._deadlines.open.pop(done, None))

    def _give_up(self, outcome: asyncio.Future[Any], timeout: float, crossing: Crossing) -> None:
        if not outcome.done():
            soon(self._loop, crossing.abandon)
            outcome.set_exception(
                CallTimeout(
                    f"actor {self.name!r} did not answer in {timeout:g} s, because its event loop "
                    "is blocked. It may still handle the message."
                )
            )

    async def _await(
        self, future: asyncio.Future[Any], timeout: float | None, withdraw: Withdraw | None
    ) -> Any:
        deadlines = self._deadlines
        if timeout is not None:
            when = self._loop.time() + timeout
            deadlines.open[future] = when, self._time_out, timeout, withdraw
            if when < deadlines.next_sweep:
                deadlines.sweep_by(when)
        try:
            return await future
        except asyncio.CancelledError:
            if withdraw is not None:
                withdraw()
            raise
        finally:
            deadlines.open.pop(future, None)

    def _time_out(
        self, future: asyncio.Future[Any], timeout: float, withdraw: Withdraw | None
    ) -> None:
        if future.done():
            return
        if withdraw is not None and withdraw():
            text = f"could not take the message in {timeout:g} s, so it was never delivered"
            future.set_exception(CallTimeout(f"actor {self.name!r} {text}", delivered=False))
        else:
            future.set_exception(
                CallTimeout(
                    f"actor {self.name!r} did not answer in {timeout:g} s. It may still handle "
                    "the message; pass a longer timeout= if it is only slow."
                )
            )
