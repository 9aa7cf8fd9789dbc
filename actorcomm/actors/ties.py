"""Links and monitors. Each is a *tie* with two ends, which joins two lives and no later ones."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from actorcomm.actors.cell import Cell
from actorcomm.actors.inbox import on_loop, soon
from actorcomm.actors.ref import Ref
from actorcomm.actors.signals import Down, Exit, Reason


class End(Protocol):
    """What one end can tell the other, from any thread. Only the first thing told counts."""

    def exited(self, reason: Reason) -> None: ...
    def untied(self) -> None: ...


class Monitor:
    """What `monitor` and `monitor_node` return. It ends with the actor that asked for it."""

    __slots__ = ("_cell", "_end")

    def __init__(self, cell: Cell, end: Callable[[], None]) -> None:
        self._cell, self._end = cell, end

    def cancel(self) -> None:
        """Send nothing more. A message that is queued already is still handled."""
        self._cell.belongings.pop(self, None)
        self._end()

    def _outlive(self, reason: Reason) -> None:
        self._end()


class Tie:
    """An end at an actor in this process: of a link, a `monitor`, or neither if it is watched."""

    __slots__ = ("_cell", "_linked", "_loop", "_twins", "other", "watched")

    def __init__(self, loop: asyncio.AbstractEventLoop, linked: Ref[Any] | None) -> None:
        self._loop, self._linked = loop, linked
        self._cell: Cell | None = None  # until it is fastened, and once it is loose
        self._twins: list[Tie] = []  # Both actors have asked for the same link at once.
        self.other: End | None = None
        self.watched: tuple[Monitor, Ref[Any]] | None = None

    def fasten(self, cell: Cell | None) -> None:
        self._cell = cell
        if cell is None:
            self._outlive("noproc")
        elif isinstance(first := cell.belongings.get(self._linked), Tie):
            first._twins.append(self)
        else:
            cell.own(self, self._linked)

    def cut(self) -> None:
        for other in self._loosen():
            other.untied()

    def _outlive(self, reason: Reason) -> None:
        for other in self._loosen():
            # Nobody is told that a monitor's owner has ended.
            other.untied() if self.watched else other.exited(reason)

    def exited(self, reason: Reason) -> None:
        # Never at once, or a long chain of links would be as deep a recursion.
        soon(self._loop, self._hear, reason)

    def untied(self) -> None:
        on_loop(self._loop, self.cut)

    def _hear(self, reason: Reason) -> None:
        if (cell := self._cell) is None:
            return
        self.other = None
        self.cut()
        if self.watched is not None:
            cell.mailbox.put(Down(*self.watched, reason))
        elif self._linked is not None and cell.actor.trap_exits:
            cell.mailbox.put(Exit(self._linked, reason))
        elif self._linked is not None and reason != "normal":
            cell.kill(reason)

    def _loosen(self) -> list[End]:
        """This end and its twins. Returns the other ends that have yet to be told."""
        first: object = self
        if self._cell is not None:
            first = self._cell.belongings.pop(self._linked or self, self)
        assert isinstance(first, Tie)
        others = []
        for tie in {self: None, first: None} | dict.fromkeys(first._twins):
            others += [] if tie.other is None else [tie.other]
            tie._cell = tie.other = None
        return others


def link(cell: Cell, own: Ref[Any], ref: Ref[Any]) -> None:
    if ref not in cell.belongings and ref != own and cell.reason is None:
        _join(Tie(cell.loop, ref), cell, ref, own)


def unlink(cell: Cell, ref: Ref[Any]) -> None:
    if isinstance(tie := cell.belongings.get(ref), Tie):
        tie.cut()


def monitor(cell: Cell, ref: Ref[Any]) -> Monitor:
    near = Tie(cell.loop, None)
    near.watched = Monitor(cell, near.cut), ref
    if cell.reason is None:
        _join(near, cell, ref, None)
    return near.watched[0]


def _join(near: Tie, cell: Cell, ref: Ref[Any], linked: Ref[Any] | None) -> None:
    near.other = ref._tie(near, linked)
    near.fasten(cell)
