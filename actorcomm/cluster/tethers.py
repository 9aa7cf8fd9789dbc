"""Links and monitors over one connection. On each node, a tether stands for the far end."""

from __future__ import annotations

import asyncio
import itertools
from typing import TYPE_CHECKING, Any

from actorcomm.actors import Reason
from actorcomm.actors.inbox import on_loop
from actorcomm.actors.ties import End
from actorcomm.cluster import payloads
from actorcomm.protocol import records

if TYPE_CHECKING:
    from actorcomm.cluster.connection import Connection

MAX_TIES = 100_000  # that each of the two nodes has asked for
TOO_MANY = f"system_limit: at most {MAX_TIES:,} links and monitors lead to one node"


class Tether:
    __slots__ = ("_linked", "_loop", "_path", "near", "number", "queue", "tethers")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, near: End | None, path: str, linked: str | None
    ) -> None:
        self._loop, self.near, self._path, self._linked = loop, near, path, linked
        self.queue: dict[Any, None] | None = None  # in which it waits for a connection
        self.tethers: Tethers | None = None
        self.number = 0

    def start(self, connection: Connection) -> None:
        if connection.tethers.add(self):
            connection.send(records.Tie(self.number, self._path, self._linked))
        elif self.near is not None:
            self.near.exited(TOO_MANY)

    def fail(self, why: str) -> None:
        if self.near is not None:
            self.near.exited("noconnection")

    def exited(self, reason: Reason) -> None:
        on_loop(self._loop, self._loosen, payloads.cause_of(reason))

    def untied(self) -> None:
        on_loop(self._loop, self._loosen, None)

    def _loosen(self, cause: records.Cause | None) -> None:
        if self.tethers is not None:
            self.tethers.loosen(self.number, cause)
        elif self.queue is not None and cause is None:
            self.queue.pop(self, None)
        elif self.queue is not None and cause is not None:  # The far actor must still hear of it.
            self.queue[_LateExit(self, cause)] = None


class _LateExit:
    def __init__(self, tether: Tether, cause: records.Cause) -> None:
        self._tether, self._cause = tether, cause

    def start(self, connection: Connection) -> None:
        connection.tethers.loosen(self._tether.number, self._cause)

    def fail(self, why: str) -> None:
        pass


class Tethers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._numbers = itertools.count(1)
        self._ours: dict[int, Tether] = {}
        self._theirs: dict[int, Tether] = {}  # by negative numbers

    def add(self, tether: Tether) -> bool:
        if len(self._ours) >= MAX_TIES:
            tether.queue = None
            return False
        tether.tethers, tether.number = self, next(self._numbers)
        self._ours[tether.number] = tether
        return True

    def loosen(self, number: int, cause: records.Cause | None) -> None:
        if self._pop(number) is not None:
            self._connection.send(records.Loosened(number, cause))

    def on_tie(self, tie: records.Tie) -> None:
        connection = self._connection
        if tie.number <= 0 or -tie.number in self._theirs or len(self._theirs) >= MAX_TIES:
            raise ValueError("a link or monitor is malformed, or past the limit")
        linked = None if tie.linked is None else connection.revive([connection.name, tie.linked])
        tether = self._theirs[-tie.number] = Tether(connection.loop, None, tie.path, None)
        tether.tethers, tether.number = self, -tie.number
        if (ref := connection.names.find(tie.path)) is None:
            tether.exited("noproc")
        else:
            tether.near = ref._tie(tether, linked)

    def on_loosened(self, loosened: records.Loosened) -> None:
        if (tether := self._pop(-loosened.number)) is None or tether.near is None:
            return  # Both ends let go at once.
        if loosened.cause is None:
            tether.near.untied()
        else:
            tether.near.exited(payloads.reason_of(loosened.cause))

    def fail(self, why: str) -> None:
        tethers, self._ours, self._theirs = self._ours | self._theirs, {}, {}
        for tether in tethers.values():
            tether.fail(why)

    def _pop(self, number: int) -> Tether | None:
        return (self._ours if number > 0 else self._theirs).pop(number, None)
