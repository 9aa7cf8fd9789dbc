"""One life of one actor: its task, what it owns, and its exit."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from actorcomm.actors.mailbox import SIGNAL, Answer, Mailbox, Receipt
from actorcomm.actors.signals import Reason
from actorcomm.errors import ActorDied, InvalidArgument, Refuse

if TYPE_CHECKING:
    from actorcomm.actors.actor import Actor
    from actorcomm.actors.cycles import Waiting
    from actorcomm.actors.supervisor import Supervisor

log = logging.getLogger("actorcomm")

MESSAGES_PER_TURN = 64  # A busy mailbox must not starve the loop.

_SHUTDOWN = object()
# By their tasks, which the loop holds only weakly.
living: dict[asyncio.Task[Any] | None, Cell] = {}
# The tasks of killed actors, until they have unwound. Nothing that they send may follow a `Down`.
undead: set[asyncio.Task[Any] | None] = set()


def is_undead() -> bool:
    """Whether the running code is the handler of an actor that has been killed."""
    return bool(undead and asyncio._get_running_loop() and asyncio.current_task() in undead)


class Belonging(Protocol):
    """A timer, a link, a monitor, an unanswered call or a spawned actor."""

    def _outlive(self, reason: Reason) -> None:
        """Its actor has ended."""


class Cell:
    """Runs an actor. Every method must be called on the cell's loop.

    A *root* is a top supervisor or an actor without one, and paths count from it. The `supervisor`
    of a root is that of the actor that spawned it: it looks names up there, and ends with it.
    """

    __slots__ = (
        *("__weakref__", "_on_exit", "_stopping", "_subtasks", "_watchers", "actor", "answering"),
        *("belongings", "loop", "mailbox", "name", "path", "ready", "reason", "root", "supervisor"),
        *("is_to_stop", "task", "waiting"),
    )

    def __init__(
        self,
        name: str,
        actor: Actor[Any],
        supervisor: Supervisor | None = None,
        on_exit: Callable[[Cell], None] | None = None,
        limit: int | None = None,
    ) -> None:
        """With `on_exit`, it is that supervisor's child."""
        self.name, self.actor, self.supervisor = name, actor, supervisor
        parent = supervisor._cell if supervisor is not None and on_exit is not None else None
        self.root: Cell = self if parent is None else parent.root
        self.path: tuple[str, ...] = () if parent is None else (*parent.path, name)
        self.loop = asyncio.get_running_loop()
        self.mailbox = Mailbox(self, limit)
        self.reason: Reason | None = None
        self.ready = self.is_to_stop = False
        self.answering: Answer | None = None
        self.waiting: Waiting | None = None  # the call that its handler is in
        self.belongings: dict[object, Belonging] = {}
        self._on_exit = on_exit
        self._stopping: Reason | None = None
        self._subtasks: dict[asyncio.Task[object], None] = {}
        self._watchers: list[asyncio.Future[None]] = []
        actor._ac_cell = self
        self.task = self.loop.create_task(self._live(), name=f"actor {self.title}")
        # A task that is cancelled before its first step never runs a `finally`.
        self.task.add_done_callback(self._task_ended)
        living[self.task] = self
        if supervisor is not None and parent is None:
            supervisor._cell.own(self)

    @property
    def title(self) -> str:
        return "/".join(self.path) or self.name

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        if not asyncio.iscoroutine(work):
            raise InvalidArgument(f"spawn needs a coroutine, such as self.work(); got {work!r}")
        task = self.loop.create_task(self._contain(work))
        # A task that is cancelled before its first step would leave `work` never awaited.
        task.add_done_callback(lambda _: work.close())
        self._subtasks[task] = None
        task.add_done_callback(self._subtask_ended)
        if self.reason is not None:
            task.cancel()
        return task

    def own(self, belonging: Belonging, key: object = None) -> None:
        if self.reason is None:
            self.belongings[belonging if key is None else key] = belonging
        else:
            belonging._outlive(self.reason)

    def stop_after_message(self, reason: Reason) -> None:
        if self._stopping is None:
            self._stopping = reason
            self.mailbox.wake()
            self.foretell_stop()

    def kill(self, reason: Reason = "killed") -> None:
        """End the actor now. It counts as dead even if its code swallows the cancellation."""
        if self.reason is None:
            self.task.cancel()
            undead.add(self.task)
            self._exit(reason)

    def _outlive(self, reason: Reason) -> None:
        self.kill("shutdown")

    def ask_to_stop(self) -> None:
        """Behind the messages that it has."""
        self.mailbox.put(_SHUTDOWN)
        self.foretell_stop()

    def foretell_stop(self) -> None:
        """A supervisor has to know at once, since it may be waiting for a child's start."""
        self.is_to_stop = True
        self._announce()

    async def started(self, unless_stopping: Cell | None = None) -> bool:
        """Wait for `on_start`, or until that other actor is to stop. Says whether it succeeded."""
        while not self.ready and self.reason is None:
            if unless_stopping is None:
                await self.next_change()
            elif unless_stopping.is_to_stop:
                break
            else:
                await unless_stopping.next_change(self.next_change())
        return self.ready

    async def ended(self) -> Reason:
        while self.reason is None:
            await self.next_change()
        return self.reason

    def next_change(self, watcher: asyncio.Future[None] | None = None) -> asyncio.Future[None]:
        self._watchers = [*(each for each in self._watchers if not each.done())]
        self._watchers.append(watcher or self.loop.create_future())
        return self._watchers[-1]

    def _announce(self) -> None:
        while self._watchers:
            if not (watcher := self._watchers.pop(0)).done():
                watcher.set_result(None)

    async def _live(self) -> None:
        """It turns whatever escapes from the actor's own code into a reason."""
        reason: Reason
        try:
            await self.actor.on_start()
            self.ready = self.reason is None
            self._announce()
            reason = await self._serve()
        except BaseException as error:
            reason = self._reason_for(error)
        if self.ready and self.reason is None:
            self._stopping = reason
            self._cancel_subtasks()
            try:
                await self.actor.on_stop(reason)
            except BaseException as error:
                failure = self._reason_for(error)
                # The first exception is the cause, and a later one must not hide it.
                reason = failure if isinstance(reason, str) else reason
        self._exit(reason)

    def _reason_for(self, error: BaseException) -> Reason:
        if isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise error
        if isinstance(error, asyncio.CancelledError) and self.task.cancelling():
            self.task.uncancel()
            if not isinstance(self._stopping, BaseException):
                self._exit("killed")
                return "killed"
            error = self._stopping
        is_spawned = self.root is self and self.supervisor is not None
        if self.reason is None and (self.ready or is_spawned):  # Other starters report a failure.
            log.error("actor %r crashed", self.title, exc_info=error)
        return error

    async def _serve(self) -> Reason:
        mailbox, handle, handled = self.mailbox, self.actor.handle, 0
        queue = mailbox.queue
        while self._stopping is None:
            if not queue:
                mailbox.idle = self.loop.create_future()
                await mailbox.idle
                handled = 0
                continue
            if handled == MESSAGES_PER_TURN:
                await asyncio.sleep(0)
                handled = 0
                continue
            handled += 1
            message, enclosure = queue.popleft()
            if enclosure is not None:
                if not isinstance(enclosure, Receipt):
                    self.answering = enclosure
                elif message is _SHUTDOWN:
                    return "shutdown"
                else:
                    enclosure.close()
            if mailbox.parked:
                mailbox.admit()
            try:
                result = await handle(message)
            except Refuse as refusal:
                self._refuse(refusal, enclosure)
            else:
                if (answer := self.answering) is not None:
                    self.answering = None
                    if not answer.done():
                        answer.set_result(result)
            # An idle actor must not keep a large message or answer alive.
            message = enclosure = answer = result = None
        return self._stopping

    def _refuse(self, refusal: Refuse, enclosure: Answer | Receipt | None) -> None:
        self.answering = None
        if enclosure is None or isinstance(enclosure, Receipt):
            log.warning("actor %r refused a cast: %s", self.title, refusal)
            return
        self.belongings.pop(enclosure, None)  # It may have been deferred.
        if not enclosure.done():
            enclosure.set_exception(refusal)

    async def _contain(self, work: Coroutine[Any, Any, object]) -> object:
        try:
            return await work
        except SystemExit as error:  # Out of a task, it would end the loop and all its actors.
            self._crash(error)
            raise asyncio.CancelledError from error

    def _subtask_ended(self, task: asyncio.Task[object]) -> None:
        del self._subtasks[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self._crash(error)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        del living[task]
        undead.discard(task)
        self._exit("killed")

    def _crash(self, error: BaseException) -> None:
        if self._stopping is None:
            self._stopping = error
            self.task.cancel()
        else:
            log.error("a task of actor %r failed as the actor ended", self.title, exc_info=error)

    def _cancel_subtasks(self) -> None:
        for task in self._subtasks:
            task.cancel()

    def _exit(self, reason: Reason) -> None:
        if self.reason is not None:
            return
        self.reason = self._stopping = reason
        self.mailbox.close()
        self._cancel_subtasks()
        self.actor._ac_on_exit()
        # The supervisor hears first, so that a caller who tries again finds the new actor.
        if self._on_exit is not None:
            self._on_exit(self)
        elif self.supervisor is not None:
            self.supervisor._cell.belongings.pop(self, None)
        self._announce()
        answer, self.answering = self.answering, None
        if answer is not None:
            self.fail(answer, delivered=True)
        for message, enclosure in self.mailbox.empty():
            if enclosure is not None and not isinstance(enclosure, Receipt):
                self.fail(enclosure, delivered=False)
                continue
            (enclosure or SIGNAL).close()
            if self.supervisor is not None and (enclosure is None or enclosure.is_mail):
                self.supervisor._ac_bury(self.title, message, reason)
        belongings, self.belongings = self.belongings, {}
        for belonging in belongings.values():
            belonging._outlive(reason)

    def fail(self, answer: Answer, delivered: bool) -> None:
        """A call to this actor, which has ended."""
        assert self.reason is not None
        if not answer.done():
            error = ActorDied(self.title, self.reason, delivered)
            error.__cause__ = self.reason if isinstance(self.reason, BaseException) else None
            answer.set_exception(error)
