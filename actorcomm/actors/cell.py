"""One life of one actor: its mailbox, its task and its exit."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from actorcomm.errors import ActorDied, InvalidArgument, MailboxFull, Refuse

if TYPE_CHECKING:
    from actorcomm.actors.actor import Actor
    from actorcomm.actors.supervisor import Supervisor

log = logging.getLogger("actorcomm")

Reason = str | BaseException
"""Why an actor ended: "normal", "shutdown", "killed", or the exception that crashed it."""

MAILBOX_LIMIT = 1_000_000
MESSAGES_PER_TURN = 64  # A busy mailbox must not starve the loop.

_SHUTDOWN = object()
_living: set[Cell] = set()  # The loop holds tasks only weakly.


class Cell:
    """Runs an actor. Every method must be called on the cell's loop."""

    def __init__(
        self,
        name: str,
        actor: Actor[Any],
        supervisor: Supervisor | None = None,
        on_exit: Callable[[Cell], None] | None = None,
    ) -> None:
        self.name, self.actor, self.supervisor = name, actor, supervisor
        self.loop = asyncio.get_running_loop()
        self.reason: Reason | None = None
        self.ready = False
        self._on_exit = on_exit
        self._mailbox: deque[tuple[Any, asyncio.Future[Any] | None]] = deque()
        self._answering: asyncio.Future[Any] | None = None
        self._idle: asyncio.Future[None] | None = None
        self._stopping: Reason | None = None
        self._subtasks: set[asyncio.Task[object]] = set()
        self._changed = asyncio.Event()
        actor._cell = self
        self.task = self.loop.create_task(self._live(), name=f"actor {name}")
        # A task that is cancelled before its first step never runs a `finally`.
        self.task.add_done_callback(lambda _: self._exit("killed"))
        _living.add(self)

    def send(self, message: Any, reply: asyncio.Future[Any] | None = None) -> None:
        if len(self._mailbox) >= MAILBOX_LIMIT:
            raise MailboxFull(
                f"actor {self.name!r} has {MAILBOX_LIMIT:,} messages waiting, which is the "
                "limit. Use call() in place of cast(), so that the sender waits for it."
            )
        self.signal(message, reply)

    def signal(self, message: Any, reply: asyncio.Future[Any] | None = None) -> None:
        """Queue a message whatever the limit: an exit or a shutdown is never refused."""
        self._mailbox.append((message, reply))
        self._wake()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        if not asyncio.iscoroutine(work):
            raise InvalidArgument(f"spawn needs a coroutine, such as self.work(); got {work!r}")
        task = self.loop.create_task(self._contain(work))
        # A task that is cancelled before its first step would leave `work` never awaited.
        task.add_done_callback(lambda _: work.close())
        self._subtasks.add(task)
        task.add_done_callback(self._subtask_ended)
        if self.reason is not None:
            task.cancel()
        return task

    def stop_after_message(self, reason: Reason) -> None:
        if self._stopping is None:
            self._stopping = reason
            self._wake()

    def kill(self) -> None:
        """End the actor now. It counts as dead even if its code swallows the cancellation."""
        if self.reason is None:
            self.task.cancel()
            self._exit("killed")

    async def started(self) -> bool:
        """Wait for `on_start`, and say whether it succeeded."""
        while not self.ready and self.reason is None:
            await self._changed.wait()
        return self.ready

    async def ended(self) -> Reason:
        while self.reason is None:
            await self._changed.wait()
        return self.reason

    async def shut_down(self, timeout: float | None) -> None:
        """Let the actor finish its queue and `on_stop`; kill it when the time is up."""
        if timeout == 0:
            self.kill()
            return
        self.signal(_SHUTDOWN)
        try:
            async with asyncio.timeout(timeout):
                await self.ended()
        except TimeoutError:
            log.warning("actor %r did not stop in %g s, and was killed", self.name, timeout)
            self.kill()

    async def _live(self) -> None:
        reason = await self._guard(self._serve())
        assert reason is not None
        if self.ready and self.reason is None:
            self._stopping = reason
            self._cancel_subtasks()
            failure = await self._guard(self.actor.on_stop(reason))
            # The first exception is the cause, and a later one must not hide it.
            if failure is not None and isinstance(reason, str):
                reason = failure
        self._exit(reason)

    async def _guard(self, work: Coroutine[Any, Any, Reason | None]) -> Reason | None:
        """Run the actor's own code, and turn whatever escapes from it into a reason."""
        try:
            return await work
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            reason: Reason = error
            if isinstance(error, asyncio.CancelledError) and self.task.cancelling():
                self.task.uncancel()
                if not isinstance(self._stopping, BaseException):
                    self._exit("killed")
                    return "killed"
                reason = self._stopping
            assert isinstance(reason, BaseException)
            if self.ready and self.reason is None:
                log.error("actor %r crashed", self.name, exc_info=reason)
            return reason

    async def _serve(self) -> Reason:
        await self.actor.on_start()
        self.ready = self.reason is None
        self._announce()
        mailbox, handle, handled = self._mailbox, self.actor.handle, 0
        while self._stopping is None:
            if not mailbox:
                self._idle = self.loop.create_future()
                await self._idle
                handled = 0
            elif handled == MESSAGES_PER_TURN:
                await asyncio.sleep(0)
                handled = 0
            else:
                message, reply = mailbox.popleft()
                if message is _SHUTDOWN:
                    return "shutdown"
                handled += 1
                self._answering = reply
                try:
                    answer = await handle(message)
                except Refuse as refusal:
                    if reply is None:
                        log.warning("actor %r refused a cast: %s", self.name, refusal)
                    elif not reply.done():
                        reply.set_exception(refusal)
                else:
                    if reply is not None and not reply.done():
                        reply.set_result(answer)
                # An idle actor must not keep a large message or answer alive.
                self._answering = message = reply = answer = None
        return self._stopping

    def _wake(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None and not idle.done():
            idle.set_result(None)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _contain(self, work: Coroutine[Any, Any, object]) -> object:
        try:
            return await work
        except SystemExit as error:  # Out of a task, it would end the loop and all its actors.
            self._crash(error)
            raise asyncio.CancelledError from error

    def _subtask_ended(self, task: asyncio.Task[object]) -> None:
        self._subtasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        if self._stopping is None:
            self._stopping = error
            self.task.cancel()

    def _cancel_subtasks(self) -> None:
        for task in self._subtasks:
            task.cancel()

    def _exit(self, reason: Reason) -> None:
        if self.reason is not None:
            return
        self.reason = self._stopping = reason
        _living.discard(self)
        self._cancel_subtasks()
        self.actor._on_exit()
        # The supervisor hears first, so that a caller who tries again finds the new actor.
        if self._on_exit is not None:
            self._on_exit(self)
        self._announce()
        self._fail(self._answering, reason, delivered=True)
        while self._mailbox:
            self._fail(self._mailbox.popleft()[1], reason, delivered=False)

    def _fail(self, reply: asyncio.Future[Any] | None, reason: Reason, delivered: bool) -> None:
        if reply is not None and not reply.done():
            error = ActorDied(self.name, reason, delivered)
            error.__cause__ = reason if isinstance(reason, BaseException) else None
            reply.set_exception(error)
