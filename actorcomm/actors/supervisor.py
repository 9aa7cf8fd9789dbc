"""The supervisor: an actor whose messages are the exits of its children, and changes to them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from actorcomm.actors import policy
from actorcomm.actors.actor import Actor
from actorcomm.actors.cell import Cell
from actorcomm.actors.child import Child
from actorcomm.actors.local import MAILBOX_FULL, LocalRef
from actorcomm.actors.ref import Ref
from actorcomm.actors.remote import Remote
from actorcomm.actors.signals import DeadLetter, Exit, Reason
from actorcomm.actors.slot import Retry, Slot, Status, stop_together
from actorcomm.errors import (
    ActorDied,
    Ignore,
    InvalidArgument,
    Refuse,
    StartFailed,
    SupervisorGaveUp,
    describe_reason,
    require_choice,
    require_count,
    require_number,
)

log = logging.getLogger("actorcomm")
_dice = random.SystemRandom()  # The global generator is the user's, who may have seeded it.

MAX_CHILDREN = 1_000_000
MAX_LISTED_NAMES = 20

_Verb = Literal["terminate", "restart", "delete", "renew"]


@dataclass(frozen=True, slots=True)
class _Change:
    verb: _Verb
    name: str


class Supervisor(Actor[object]):
    """Starts its children in order, restarts them, and stops them in reverse order.

    Use it with `async with`, or as a `Child` of another. It gives up when more than
    `max_restarts` restarts fall within `period` seconds. `auto_shutdown` says whether it ends with
    any or with all of its significant children. The child named `dead_letters` gets a `DeadLetter`
    for each cast that an actor below this supervisor has missed.
    """

    trap_exits = _ac_has_children = True
    _nodes: Remote | None = None  # on the top supervisor of a node

    def __init__(
        self,
        children: Iterable[Child],
        *,
        strategy: policy.Strategy = "one_for_one",
        max_restarts: int = 1,
        period: float = 5.0,
        auto_shutdown: policy.AutoShutdown = "never",
        dead_letters: str | None = None,
    ) -> None:
        require_choice("strategy", strategy, policy.STRATEGIES)
        require_choice("auto_shutdown", auto_shutdown, policy.AUTO_SHUTDOWNS)
        self._strategy, self._auto_shutdown = strategy, auto_shutdown
        self._budget = policy.RestartBudget(
            require_count("max_restarts", max_restarts, 0),
            require_number("period", period, 0, above=True),
        )
        self._slots: dict[str, Slot] = {}
        for child in children:
            self._check(child)
            if child.name in self._slots:
                raise InvalidArgument(f"two children are named {child.name!r}; rename one")
            self._slots[child.name] = Slot(child)
        self._first_names = frozenset(self._slots)
        if dead_letters is not None:
            require_choice("dead_letters, the name of a child,", dead_letters, self._slots)
        self._undertaker, self._buried, self._overflows = dead_letters, 0, 0

    @property
    def _cell(self) -> Cell:
        return self._ac_cell

    async def __aenter__(self) -> Self:
        if hasattr(self, "_cell"):
            raise InvalidArgument("this Supervisor has already run; make a new one")
        cell = Cell("supervisor", self)
        try:
            if await cell.started():
                return self
        except BaseException:
            cell.kill()
            raise
        raise cell.reason if isinstance(cell.reason, BaseException) else StartFailed(cell.reason)

    async def __aexit__(self, *exception: object) -> None:
        try:
            self._cell.ask_to_stop()
            await self._cell.ended()
        finally:
            self._cell.kill()

    def __contains__(self, name: str) -> bool:
        return name.partition("/")[0] in self._slots

    def __getitem__(self, name: str) -> Ref[Any]:
        """Refer to a child, or with "pool/worker" to a child of a child."""
        own, parts = self._ac_running(), _require_text(name).split("/")
        actor: Actor[Any] | None = self
        for part in parts:
            if actor is None:  # It is restarting, so the rest cannot be checked now.
                break
            if not isinstance(actor, Supervisor) or not actor._knows(part):
                known = list(getattr(actor, "_slots", ()))[:MAX_LISTED_NAMES]
                raise InvalidArgument(f"no child {name!r}; the names at that level are {known}")
            actor = cell.actor if (cell := actor._ac_child_cell(part)) else None
        return LocalRef(own.root, (*own.path, *parts))

    async def wait(self) -> None:
        """Return when the supervisor has stopped. Raises `SupervisorGaveUp` if it gave up."""
        if (cell := self._ac_running()).loop is asyncio.get_running_loop():
            await cell.ended()
        with contextlib.suppress(ActorDied):  # Its loop has ended.
            while cell.reason is None:
                await self.myself()._across(
                    lambda: (cell.next_change() if cell.reason is None else None, None), None
                )
        if isinstance(cell.reason, BaseException):
            raise cell.reason

    def status(self) -> Status:
        """The whole tree as it is now. Any thread may ask."""
        cell = self._ac_running()
        return Status(
            cell.name,
            type(self).__name__,
            "stopped" if cell.reason is not None else "running" if cell.ready else "starting",
            0,
            len(cell.mailbox.queue),
            *self._ac_status_below(),
        )

    async def start_child(self, child: Child | Mapping[str, Any], *, under: str = "") -> Ref[Any]:
        """Add a child, last in order, here or `under` a nested supervisor. A pool takes kwargs.

        Raises `StartFailed`, or `Refuse` with "already_started" or "already_present".
        """
        ref: Ref[Any] = await self._ask(under, child)
        return ref

    async def terminate_child(self, name: str) -> None:
        """Stop a child, or cancel its pending restart. It stays listed, unless it is temporary."""
        await self._change("terminate", name)

    async def restart_child(self, name: str) -> None:
        """Start a stopped child. Raises `Refuse` with "running", "restarting" or "not_found"."""
        await self._change("restart", name)

    async def delete_child(self, name: str) -> None:
        """Forget a stopped child and its checkpoint. It refuses as `restart_child` does."""
        await self._change("delete", name)

    async def on_start(self) -> None:
        for slot in list(self._slots.values()):
            if self._cell.is_to_stop:
                return
            if (failure := await self._start(slot)) is not None:
                await self._stop_all()
                raise _start_failed(slot, failure)

    async def handle(self, message: object) -> object:
        match message:
            case Cell(name=name, reason=reason):
                # A child that was stopped on purpose has already been taken off its slot.
                if (slot := self._slots.get(name)) and slot.cell is message and reason is not None:
                    await self._after_exit(slot, reason)
            case Retry(slot, reason):
                if slot.retry is message:
                    await self._restart(slot, reason)
            case Exit():
                pass
            case _Change(verb, name):
                await self._apply(verb, name)
            case _:
                return await self._add(message)
        return None

    async def on_stop(self, reason: Reason) -> None:
        await self._stop_all()

    def _knows(self, name: str) -> bool:
        """A temporary child that it began with is no typing mistake once it has ended."""
        return name in self._slots or name in self._first_names

    def _check(self, child: object) -> None:
        if not isinstance(child, Child):
            raise InvalidArgument(f"each child must be a Child(name, actor); got {child!r}")
        if child.significant and self._auto_shutdown == "never":
            raise InvalidArgument(
                f"child {child.name!r} is significant, but its supervisor's auto_shutdown is "
                "never; make that any_significant or all_significant"
            )

    async def _change(self, verb: _Verb, path: str) -> None:
        under, _, name = _require_text(path).rpartition("/")
        await self._ask(under, _Change(verb, name))

    async def _ask(self, under: str, request: object) -> Any:
        """An error comes back as a refusal's cause, since any other would crash the supervisor."""
        ref = self[under] if under else self.myself()
        assert isinstance(ref, LocalRef)
        if (cell := ref.find()) is not None and not isinstance(cell.actor, Supervisor):
            raise InvalidArgument(f"{under!r} is no supervisor, so it has no children")
        try:
            return await ref.call(request, timeout=None)
        except Refuse as refusal:
            if isinstance(error := refusal.__cause__, InvalidArgument | StartFailed):
                raise error from error.__cause__
            raise

    async def _add(self, child: Any) -> Ref[Any]:
        try:
            self._check(child)
        except InvalidArgument as error:
            raise Refuse("invalid", str(error)) from error
        if (taken := self._slots.get(child.name)) is not None:
            reason = "already_present" if taken.cell is None else "already_started"
            raise Refuse(reason, f"there is a child {child.name!r}; choose another name")
        if len(self._slots) >= MAX_CHILDREN:
            raise Refuse("full", f"a supervisor has at most {MAX_CHILDREN:,} children")
        slot = self._slots[child.name] = Slot(child)
        if (failure := await self._start(slot)) is not None:
            del self._slots[child.name]
            raise _as_refusal(_start_failed(slot, failure))
        return LocalRef(self._cell.root, (*self._cell.path, child.name))

    async def _apply(self, verb: str, name: str) -> None:
        if (slot := self._slots.get(name)) is None:
            raise Refuse("not_found", f"{self._cell.title!r} has no child {name!r}")
        if verb == "terminate":
            await self._terminate(slot)
        elif verb == "renew" and slot.state != "restarting":
            # For an operator: in its place, at no cost, and with no moment at which it is stopped.
            slot.retry = Retry(slot, "shutdown")
            await self._stop([slot])
            slot.restarts += 1
            if (failure := await self._start(slot)) is not None:
                self._rest(slot)
                raise _as_refusal(_start_failed(slot, failure))
        elif slot.state != "stopped":
            reason = "restarting" if slot.state == "restarting" else "running"
            raise Refuse(reason, f"child {name!r} is {reason}; call terminate_child() first")
        elif verb == "delete":
            del self._slots[name]
        elif (failure := await self._start(slot)) is not None:
            raise _as_refusal(_start_failed(slot, failure))
        else:
            slot.restarts += 1

    async def _terminate(self, slot: Slot) -> None:
        waiting = []
        if (retry := slot.retry) is not None and retry.slot is slot:
            waiting = [s for s in self._group_of(slot) if s.retry is retry and s is not slot]
        await self._stop([slot])
        self._rest(slot)
        if slot.child.backoff:  # They were stopped only to sit out its delay.
            await self._start_group(waiting)
        else:
            for other in waiting:
                self._rest(other)

    async def _after_exit(self, slot: Slot, reason: Reason) -> None:
        slot.cell = None
        if not policy.is_due_a_restart(slot.child, reason):
            self._rest(slot)
            if slot.child.significant and not self._awaits_others():
                self._cell.stop_after_message("shutdown")
        elif slot.child.backoff:
            retry = Retry(slot, reason)
            await self._stop_group(retry)
            self._schedule(retry)
        else:
            await self._restart(slot, reason)

    def _awaits_others(self) -> bool:
        others = (slot for slot in self._slots.values() if slot.state != "stopped")
        is_any = self._auto_shutdown == "any_significant"
        return not is_any and any(slot.child.significant for slot in others)

    async def _restart(self, ended: Slot, reason: Reason) -> None:
        if not self._budget.spend(self._cell.loop.time()):
            self._give_up(ended, reason)
            return
        if self._cell.is_to_stop:  # The others then stop in their order, and not as its group.
            return
        log.info("restarting actor %r after: %s", ended.child.name, describe_reason(reason))
        await self._start_group(await self._stop_group(Retry(ended, reason)))

    async def _start_group(self, group: Sequence[Slot]) -> None:
        for place, slot in enumerate(group):
            if self._cell.is_to_stop:
                return
            slot.restarts += 1
            if (failure := await self._start(slot)) is not None:
                name = slot.child.name
                log.error("actor %r failed to restart: %s", name, describe_reason(failure))
                retry = Retry(slot, failure)
                for later in group[place:]:
                    later.retry = retry
                self._schedule(retry)
                return

    def _schedule(self, retry: Retry) -> None:
        """As a message, so that requests and a shutdown are served between the tries."""
        slot = retry.slot
        if not slot.child.backoff:
            self._cell.mailbox.put(retry)
            return
        lived_s = self._cell.loop.time() - slot.started_at
        slot.backoff_s = policy.next_backoff(slot.child, slot.backoff_s, lived_s)
        self.send_after(slot.backoff_s * (1 - policy.JITTER * _dice.random()), retry)

    def _group_of(self, slot: Slot) -> list[Slot]:
        names = policy.restarted_together(self._strategy, self._slots, slot.child.name)
        return [self._slots[name] for name in names]

    async def _stop_group(self, retry: Retry) -> list[Slot]:
        """Returns those that start again. This restart replaces any that they waited for."""
        group = self._group_of(retry.slot)
        for slot in group:
            slot.retry = retry
        await self._stop(group)
        for slot in group:
            if slot.child.restart == "temporary":
                self._rest(slot)
        return [slot for slot in group if slot.retry is retry]

    def _give_up(self, ended: Slot, reason: Reason) -> None:
        error = SupervisorGaveUp(
            f"{self._cell.title!r} gave up: it allows {self._budget.max_restarts} restarts in "
            f"{self._budget.period:g} s, and child {ended.child.name!r} needed one more after: "
            f"{describe_reason(reason)}"
        )
        error.__cause__ = reason if isinstance(reason, BaseException) else None
        log.error("%s", error)
        self._cell.stop_after_message(error)

    async def _start(self, slot: Slot) -> Reason | None:
        """Returns why it failed, if it did."""
        failure = await slot.start(self, self._cell.mailbox.put)
        if isinstance(failure, Ignore):
            self._rest(slot)
            return None
        slot.retry = None
        return failure

    def _rest(self, slot: Slot) -> None:
        """It is not running, and no restart is due."""
        slot.retry = None
        if slot.child.restart == "temporary":
            del self._slots[slot.child.name]

    async def _stop(self, slots: Sequence[Slot]) -> None:
        for slot in reversed(slots):
            await stop_together([slot], self._cell)

    async def _stop_all(self) -> None:
        await self._stop(list(self._slots.values()))

    def _ac_scopes(self) -> list[Supervisor]:
        return [self, *super()._ac_scopes()]

    def _ac_on_exit(self) -> None:
        for slot in reversed(list(self._slots.values())):
            cell, slot.cell, slot.retry = slot.cell, None, None
            if cell is not None:
                cell.kill()

    def _ac_child_cell(self, name: str) -> Cell | None:
        cell = slot.cell if (slot := self._slots.get(name)) else None
        return cell if cell is not None and cell.reason is None else None

    def _ac_keeps_alive(self, path: Sequence[str]) -> bool:
        if not path or self._cell.reason is not None:
            return self._cell.reason is None
        if (slot := self._slots.get(path[0])) is None or slot.state == "stopped":
            return False
        cell = self._ac_child_cell(path[0])
        # The children of one that is starting, or stopping for a restart, only seem stopped.
        if cell is None or not cell.ready or slot.retry is not None:
            return True
        return cell.actor._ac_keeps_alive(path[1:])

    def _ac_status_below(self) -> tuple[int, tuple[Status, ...]]:
        return self._buried, tuple(slot.status() for slot in list(self._slots.values()))

    def _ac_bury(self, to: str, message: object, reason: Reason) -> None:
        self._buried += 1
        self._overflows += reason == MAILBOX_FULL
        is_loud = reason == MAILBOX_FULL and self._overflows.bit_count() == 1
        text = "a message (%s) for actor %r was never handled (%s)"
        level = logging.WARNING if is_loud else logging.INFO
        log.log(level, text, type(message).__name__, to, describe_reason(reason))
        for scope in self._ac_scopes() if not isinstance(message, DeadLetter) else ():
            if scope._undertaker and (cell := scope._ac_child_cell(scope._undertaker)) is not None:
                if not cell.mailbox.is_full:
                    cell.mailbox.put(DeadLetter(to, message, reason), None)
                return


def _require_text(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgument(f"a child's name must be text; got {name!r}")
    return name


def _start_failed(slot: Slot, failure: Reason) -> StartFailed:
    error = StartFailed(f"child {slot.child.name!r} failed to start: {describe_reason(failure)}")
    error.__cause__ = failure if isinstance(failure, BaseException) else None
    return error


def _as_refusal(error: StartFailed) -> Refuse:
    refusal = Refuse("start_failed", str(error))
    refusal.__cause__ = error
    return refusal
