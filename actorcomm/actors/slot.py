"""A child's place in its supervisor, which lasts through its lives: starting and stopping those."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from actorcomm.actors.actor import Actor
from actorcomm.actors.cell import Cell
from actorcomm.actors.child import Child
from actorcomm.actors.cycles import Waiting
from actorcomm.actors.policy import is_orderly
from actorcomm.actors.signals import Reason
from actorcomm.errors import InvalidArgument, describe_reason

if TYPE_CHECKING:
    from actorcomm.actors.supervisor import Supervisor

log = logging.getLogger("actorcomm")

DEFAULT_SHUTDOWN_S = 5.0

State = Literal["starting", "running", "restarting", "stopped"]


@dataclass(frozen=True, slots=True)
class Status:
    """An actor at one moment. Only a supervisor has `children`, and counts `dead_letters`."""

    name: str
    actor: str
    state: State
    restarts: int
    mailbox: int
    dead_letters: int = 0
    children: tuple[Status, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Retry:
    """A restart that is due, because of this child. All that wait for it point to it."""

    slot: Slot
    reason: Reason


@dataclass(slots=True, eq=False)
class Slot:
    child: Child
    cell: Cell | None = None  # until the supervisor has dealt with its exit
    retry: Retry | None = None
    restarts: int = 0
    checkpoint: tuple[object] | None = None
    started_at: float = 0.0
    backoff_s: float = 0.0

    @property
    def state(self) -> State:
        if (cell := self.cell) is None:
            return "stopped" if self.retry is None else "restarting"
        return "restarting" if cell.reason is not None else "running" if cell.ready else "starting"

    def status(self) -> Status:
        cell, child = self.cell, self.child
        kind = getattr(child.actor, "__name__", "") if cell is None else type(cell.actor).__name__
        if cell is None:
            return Status(child.name, kind, self.state, self.restarts, 0)
        depth, below = len(cell.mailbox.queue), cell.actor._ac_status_below()
        return Status(child.name, kind, self.state, self.restarts, depth, *below)

    async def start(self, supervisor: Supervisor, on_exit: Callable[[Cell], None]) -> Reason | None:
        """Returns why it failed, if it did."""
        child, self.started_at = self.child, supervisor._cell.loop.time()
        try:
            actor = child.actor(**child.kwargs)
        except (Exception, SystemExit) as error:
            return error
        if not isinstance(actor, Actor):
            return InvalidArgument(f"{type(actor).__name__} must derive from Actor")
        cell = self.cell = Cell(child.name, actor, supervisor, on_exit, child.mailbox)
        with contextlib.closing(Waiting(supervisor._cell, cell)):
            if not await cell.started(unless_stopping=supervisor._cell) and cell.reason is None:
                await _limit_start(cell, _shutdown_s(child, cell))
        if cell.ready:
            return None
        self.cell = None
        return cell.reason


def _shutdown_s(child: Child, cell: Cell) -> float:
    if child.shutdown is not None:
        return child.shutdown
    return math.inf if cell.actor._ac_has_children else DEFAULT_SHUTDOWN_S


async def _limit_start(cell: Cell, limit: float) -> None:
    """Its supervisor is to stop. If it starts in time, it is stopped in its turn."""
    cell.foretell_stop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if limit == math.inf else limit):
            await cell.started()
    if not cell.ready and cell.reason is None:
        text = "actor %r was still starting %g s after the request to stop, and was killed"
        log.warning(text, cell.title, limit)
        cell.kill()


async def stop_together(slots: Collection[Slot], supervisor: Cell) -> None:
    """Each finishes its queue and `on_stop`, or is killed at the first one's deadline."""
    running = [(slot, slot.cell) for slot in slots if slot.cell is not None]
    if not running:
        return
    first, first_cell = running[0]
    limit = _shutdown_s(first.child, first_cell)
    asked = [cell for _, cell in running if limit and cell.reason is None]
    if asked:
        for cell in asked:
            cell.ask_to_stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if limit == math.inf else limit):
                for cell in asked:
                    with contextlib.closing(Waiting(supervisor, cell)):
                        await cell.ended()
    for cell in asked:
        if cell.reason is None:
            log.warning("actor %r did not stop in %g s, and was killed", cell.title, limit)
        elif not is_orderly(cell.reason):
            why = describe_reason(cell.reason)
            log.warning("actor %r was asked to stop, and ended with: %s", cell.title, why)
    for slot, cell in running:
        cell.kill()
        slot.cell = None
