"""The supervisor: an actor whose messages are the exits of its children."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from actorcomm.actors import policy
from actorcomm.actors.actor import Actor
from actorcomm.actors.cell import Cell, Reason
from actorcomm.actors.child import Child
from actorcomm.actors.ref import Ref
from actorcomm.errors import (
    InvalidArgument,
    StartFailed,
    SupervisorGaveUp,
    describe_reason,
    require_choice,
    require_count,
    require_number,
)

log = logging.getLogger("actorcomm")

DEFAULT_SHUTDOWN_S = 5.0


@dataclass(frozen=True, slots=True)
class _Exited:
    cell: Cell


@dataclass(frozen=True, slots=True)
class _Retry:
    child: Child
    reason: Reason


class Supervisor(Actor[object]):
    """Starts its children in order, restarts them, and stops them in reverse order.

    Use it with `async with`, or as a `Child` of another. It gives up when more than
    `max_restarts` restarts fall within `period` seconds.
    """

    def __init__(
        self,
        children: Iterable[Child],
        strategy: policy.Strategy = "one_for_one",
        max_restarts: int = 1,
        period: float = 5.0,
    ) -> None:
        require_choice("strategy", strategy, policy.STRATEGIES)
        self._strategy = strategy
        self._budget = policy.RestartBudget(
            require_count("max_restarts", max_restarts, 0),
            require_number("period", period, 0, above=True),
        )
        self._children: dict[str, Child] = {}
        for child in children:
            if not isinstance(child, Child):
                raise InvalidArgument(f"each child must be a Child(name, actor); got {child!r}")
            if child.name in self._children:
                raise InvalidArgument(f"two children are named {child.name!r}; rename one")
            self._children[child.name] = child
        self._cells: dict[str, Cell] = {}
        self._retrying: set[str] = set()
        self._finished: set[str] = set()  # They have ended, and no restart is due.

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
            await self._cell.shut_down(None)
        finally:
            self._cell.kill()

    def __contains__(self, name: str) -> bool:
        return name.partition("/")[0] in self._children

    def __getitem__(self, name: str) -> Ref[Any]:
        """Refer to a child, or with "pool/worker" to a child of a child."""
        supervisor: Actor[Any] | None = self
        for part in name.split("/"):
            if supervisor is None:  # It is restarting, so the rest cannot be checked now.
                break
            known = list(supervisor._children) if isinstance(supervisor, Supervisor) else []
            if not isinstance(supervisor, Supervisor) or part not in known:
                raise InvalidArgument(f"no child {name!r}; the names at that level are {known}")
            cell = supervisor._cells.get(part)
            supervisor = None if cell is None else cell.actor
        return Ref(self, name)

    async def wait(self) -> None:
        """Return when the supervisor has stopped. Raises `SupervisorGaveUp` if it gave up."""
        reason = await self._running().ended()
        if isinstance(reason, BaseException):
            raise reason

    async def on_start(self) -> None:
        for child in list(self._children.values()):
            failure = await self._start(child)
            if failure is not None:
                await self._stop(list(self._children.values()))
                raise StartFailed(
                    f"child {child.name!r} failed to start: {describe_reason(failure)}"
                ) from (failure if isinstance(failure, BaseException) else None)

    async def handle(self, message: object) -> None:
        match message:
            case _Exited(cell):
                # A child that was stopped on purpose has already been taken off the list.
                if self._cells.get(cell.name) is cell:
                    assert cell.reason is not None
                    del self._cells[cell.name]
                    child = self._children[cell.name]
                    if policy.is_due_a_restart(child, cell.reason):
                        await self._restart(child, cell.reason)
                    else:
                        self._finished.add(child.name)
            case _Retry(child, reason):
                if child.name in self._retrying:
                    await self._restart(child, reason)
            case _:
                await super().handle(message)

    async def on_stop(self, reason: Reason) -> None:
        await self._stop(list(self._children.values()))

    def _on_exit(self) -> None:
        while self._cells:
            self._cells.popitem()[1].kill()

    def _keeps_alive(self, path: Sequence[str]) -> bool:
        """Whether that actor is running, or may be about to be restarted."""
        if self._cell.reason is not None or path[0] in self._finished:
            return False
        cell = self._find(path[:1])
        if len(path) > 1 and cell is not None and isinstance(cell.actor, Supervisor):
            return cell.actor._keeps_alive(path[1:])
        return True

    def _find(self, path: Sequence[str]) -> Cell | None:
        cell = self._cells.get(path[0])
        if cell is None or cell.reason is not None:
            return None
        if len(path) == 1:
            return cell
        return cell.actor._find(path[1:]) if isinstance(cell.actor, Supervisor) else None

    async def _restart(self, ended: Child, reason: Reason) -> None:
        if not self._budget.spend(self._cell.loop.time()):
            self._give_up(ended, reason)
            return
        log.info("restarting actor %r after: %s", ended.name, describe_reason(reason))
        group = policy.restarted_together(self._strategy, list(self._children.values()), ended)
        # This restart replaces any retry that is queued for a child of the group.
        self._retrying -= {child.name for child in group}
        self._finished -= {child.name for child in group if child.restart != "temporary"}
        self._finished |= {child.name for child in group if child.restart == "temporary"}
        await self._stop(group)
        for child in group:
            failure = None if child.restart == "temporary" else await self._start(child)
            if failure is not None:
                log.error("actor %r failed to restart: %s", child.name, describe_reason(failure))
                self._retrying.add(child.name)
                # As a message, so that a shutdown is served between the tries.
                self._cell.signal(_Retry(child, failure))
                return

    def _give_up(self, ended: Child, reason: Reason) -> None:
        error = SupervisorGaveUp(
            f"{self._cell.name!r} gave up: it allows {self._budget.max_restarts} restarts in "
            f"{self._budget.period:g} s, and child {ended.name!r} needed one more after: "
            f"{describe_reason(reason)}"
        )
        error.__cause__ = reason if isinstance(reason, BaseException) else None
        log.error("%s", error)
        self._cell.stop_after_message(error)

    async def _start(self, child: Child) -> Reason | None:
        """Start one child, and return why it failed, if it did."""
        try:
            actor = child.actor(**child.kwargs)
        except (Exception, SystemExit) as error:
            return error
        if not isinstance(actor, Actor):
            return InvalidArgument(f"{type(actor).__name__} must derive from Actor")
        cell = Cell(child.name, actor, self, lambda ended: self._cell.signal(_Exited(ended)))
        self._cells[child.name] = cell
        if await cell.started():
            return None
        self._cells.pop(child.name, None)
        return cell.reason

    async def _stop(self, children: Sequence[Child]) -> None:
        for child in reversed(children):
            cell = self._cells.get(child.name)
            if cell is not None:
                limit = child.shutdown
                if limit is None and not isinstance(cell.actor, Supervisor):
                    limit = DEFAULT_SHUTDOWN_S
                await cell.shut_down(None if limit == math.inf else limit)
                self._cells.pop(child.name, None)
