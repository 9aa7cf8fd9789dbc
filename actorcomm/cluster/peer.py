"""Another node as this one knows it, by a name or by an address, through its ups and downs."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from actorcomm.actors import NodeDown, NodeUp
from actorcomm.actors.inbox import soon
from actorcomm.cluster.outbound import Errand, Request
from actorcomm.cluster.tethers import Tether
from actorcomm.errors import Disconnected, MailboxFull
from actorcomm.protocol import window
from actorcomm.protocol.joining import Address

if TYPE_CHECKING:
    from actorcomm.cluster.connection import Connection
    from actorcomm.cluster.mesh import Mesh

SHORTEST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 1.0

Notify = Callable[[NodeUp | NodeDown], None]

log = logging.getLogger("actorcomm")


class Peer:
    """`label` is what it was asked for by. Its methods run on the mesh's loop, but for `cast`."""

    def __init__(self, mesh: Mesh, label: str, address: Address | None) -> None:
        self.mesh, self.label, self.address = mesh, label, address
        self.name = label  # That of an address is known once it has answered.
        self.hint: Address | None = None  # where the node of that name is said to be
        self.connection: Connection | None = None
        self._loop = mesh.loop
        self._backlog: dict[Errand, None] = {}
        self._queued = window.Window()  # the casts in the backlog
        self._attempt: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._pause, self._failed_at = SHORTEST_PAUSE_S, -LONGEST_PAUSE_S
        self._watchers: dict[object, tuple[Notify, type | None]] = {}  # and what each last heard
        self._has_warned = False
        self._lock = threading.Lock()
        self._crossing = self._crossing_bytes = 0  # casts on their way from other threads

    @property
    def busy_attempt(self) -> asyncio.Task[None] | None:
        """The attempt to connect, if casts wait for it."""
        return self._attempt if self._queued.count else None

    def cast(self, name: str, path: str, payload: bytes) -> None:
        if asyncio._get_running_loop() is self._loop:
            self._require_room(name, path)
            self._post(path, payload)
        elif self.mesh.is_closed:
            self._warn_of_casts(self.mesh.why_closed, 1)
        else:
            with self._lock:
                self._require_room(name, path)
                self._crossing += 1
                self._crossing_bytes += len(payload)
            soon(self._loop, self._land, path, payload)

    def submit(self, errand: Errand) -> None:
        if self.connection is not None:
            errand.start(self.connection)
            return
        self._backlog[errand] = None
        if isinstance(errand, Request | Tether):
            errand.queue = self._backlog
        self.connect()

    def watch(self, notify: Notify) -> Callable[[], None]:
        """A node that is watched is called again and again while it is down."""
        self._watchers[key := object()] = notify, None
        if self.connection is None:
            self.connect()
        else:
            self._loop.call_soon(self._tell, NodeUp(self.label))

        def end() -> None:
            self._watchers.pop(key, None)

        return end

    def connect(self) -> None:
        if self.mesh.is_closed:
            self.give_up(self.mesh.why_closed)
        elif self.connection is None and self._attempt is None:
            self._attempt = self.mesh.spawn(self._reach())

    def attach(self, connection: Connection) -> None:
        self._end_attempt()
        self.connection, self.name = connection, connection.name
        self._has_warned, self._pause = False, SHORTEST_PAUSE_S
        connection.peers.append(self)
        self._loop.call_soon(self._tell, NodeUp(self.label))
        for errand in self._take_backlog():
            errand.start(connection)

    def detach(self, why: str, has_warned: bool) -> None:
        self.connection, self._has_warned = None, has_warned
        self.give_up(why)

    def give_up(self, why: str) -> None:
        self._end_attempt()
        self._failed_at = self._loop.time()
        if self._queued.count:
            self._warn_of_casts(why, self._queued.count)
        for errand in self._take_backlog():
            errand.fail(why)
        # Links and monitors fire one turn later too, and so before this.
        self._loop.call_soon(self._tell, NodeDown(self.label, why))
        if self._watchers and not self.mesh.is_closed:
            self._retry = self._loop.call_later(self._pause, self.connect)
            self._pause = min(1.5 * self._pause, LONGEST_PAUSE_S)

    async def _reach(self) -> None:
        if (rest := self._failed_at + SHORTEST_PAUSE_S - self._loop.time()) > 0:
            await asyncio.sleep(rest)
        try:
            connection = await self.mesh.reach(self)
        except Disconnected as error:
            self.give_up(str(error))
        else:
            self.attach(connection) if connection.is_open else self.give_up("it hung up at once")

    def _end_attempt(self) -> None:
        for pending in self._attempt, self._retry:
            if pending is not None and pending is not asyncio.current_task():
                pending.cancel()
        self._attempt = self._retry = None

    def _take_backlog(self) -> dict[Errand, None]:
        backlog, self._backlog, self._queued = self._backlog, {}, window.Window()
        return backlog

    def _require_room(self, name: str, path: str) -> None:
        if (connection := self.connection) is not None:
            if connection.outbound.casts.has_room(path, self._crossing, self._crossing_bytes):
                return
        elif self._queued.has_room(path, self._crossing, self._crossing_bytes):
            return
        raise MailboxFull(
            f"the casts that actor {name!r} has yet to take are at their limit: "
            f"{window.ACTOR_MESSAGES:,} or {window.ACTOR_BYTES >> 20} MiB for one actor, and four "
            "times that for its node. Use `await send()` or call(), so that the sender waits."
        )

    def _post(self, path: str, payload: bytes) -> None:
        if self.connection is not None:
            self.connection.outbound.cast(path, payload)
        else:
            self._queued.add(path, len(payload))
            self.submit(_Cast(path, payload))

    def _land(self, path: str, payload: bytes) -> None:
        with self._lock:
            self._crossing -= 1
            self._crossing_bytes -= len(payload)
            if self.connection is None:
                self._post(path, payload)
            else:
                _Cast(path, payload).start(self.connection)

    def _warn_of_casts(self, why: str, count: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = "node %r is down (%s): dropped %d casts, and will drop all until it is back"
            log.warning(text, self.label, why, count)

    def _tell(self, news: NodeUp | NodeDown) -> None:
        for key, (notify, last) in list(self._watchers.items()):
            if last is not type(news) and key in self._watchers:
                self._watchers[key] = notify, type(news)
                notify(news)


class _Cast:
    """One whose sender is no longer here to take an error."""

    __slots__ = ("_path", "_payload")

    def __init__(self, path: str, payload: bytes) -> None:
        self._path, self._payload = path, payload

    def start(self, connection: Connection) -> None:
        if connection.outbound.casts.has_room(self._path):
            connection.outbound.cast(self._path, self._payload)
        else:  # Others took its room meanwhile. To leave a gap would be worse.
            connection.drop(f"the casts for {self._path!r} were past their limit")

    def fail(self, why: str) -> None:
        pass
