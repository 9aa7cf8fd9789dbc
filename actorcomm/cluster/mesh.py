"""A node's place among others: it finds them by name, and refers to their actors."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from actorcomm.actors import NodeUp, Ref, Supervisor
from actorcomm.actors.local import LocalRef
from actorcomm.actors.vigil import Vigil
from actorcomm.cluster.addresses import parse_address
from actorcomm.cluster.connection import Connection
from actorcomm.cluster.exchange import FAREWELL_S, Exchange
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.line import Rejected
from actorcomm.cluster.names import Names, require_node, require_path
from actorcomm.cluster.peer import SHORTEST_PAUSE_S, Notify, Peer
from actorcomm.cluster.refs import GoneRef, RemoteRef
from actorcomm.cluster.secret import Keys
from actorcomm.errors import Disconnected, InvalidArgument, require_number
from actorcomm.protocol import records
from actorcomm.protocol.joining import Address

ATTACHED = "#"  # begins the name of a process that is no node
MAX_REMEMBERED = 4096  # addresses of nodes that are down, and warnings that were given
# Nodes that start together have found each other by then, so a name is not given up on earlier.
STARTUP_S = 2.0

Result = TypeVar("Result")


class Mesh:
    """The `Remote` of a node, on the running loop. Without a `gate` it only calls others.

    It keeps calling `peers`. A node is down once it is silent for `timeout` seconds (the gate's,
    if that node called), or cannot be reached in that time. `say` gets what an operator must know.
    """

    def __init__(
        self,
        name: str,
        keys: Keys,
        gate: Gate | None,
        peers: Sequence[Address],
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self.name, self.loop, self.names = require_node(name), asyncio.get_running_loop(), Names()
        self._timeout = require_number("timeout", timeout, 0, above=True)
        self.vigil = Vigil(self.loop)
        self._gate, self._say, self.is_closed = gate, say, False
        is_node = not name.startswith(ATTACHED)
        self.why_closed = f"node {name!r} has stopped" if is_node else "attach() has been left"
        self._settled_at = self.loop.time() + is_node * min(STARTUP_S, timeout / 2)
        self._peers: weakref.WeakValueDictionary[str, Peer] = weakref.WeakValueDictionary()
        self._last_seen_at: dict[str, Address] = {}
        self._said: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._exchange = Exchange(self, keys, None if gate is None else gate.address, timeout)
        if gate is not None:
            gate.on_line = self._exchange.accept
        self._listed = [self.peer(str(address)) for address in peers]
        for peer in self._listed:
            peer.watch(lambda news: None)

    def serve(self, top: Supervisor, services: Mapping[str, Ref[Any]]) -> None:
        """Call it before entering `top`. The name of each service begins with "#"."""
        top._nodes = self
        self.names.top, self.names.services = top, services

    def nodes(self) -> dict[str, Address | None]:
        """The connected nodes, and where each listens. Attached processes are left out."""
        connections = sorted(self._exchange.by_name.items())
        return {name: each.address for name, each in connections if not name.startswith(ATTACHED)}

    def lookup(self, node: str, path: str) -> Ref[Any]:
        if node != self.name:
            return RemoteRef(self.peer(node), require_path(path))
        return self.names.find(path) or GoneRef(f"{path}@{node}", self.loop)

    def watch_node(self, node: str, notify: Notify) -> Callable[[], None]:
        if node != self.name:
            return self.peer(node).watch(notify)
        notify(NodeUp(node))
        return lambda: None

    async def close(self) -> None:
        """Wait briefly for the others to have read all, and hang up. The gate stays open."""
        if self.is_closed:
            return
        if self._gate is not None:
            self._gate.on_line = None
        try:
            await self._finish_errands()
            self.is_closed = True
            for task in (tasks := list(self._tasks)):
                task.cancel()
            await self._exchange.say_bye(self.why_closed)
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            self.is_closed = True
            for task in self._tasks:
                task.cancel()
            self._exchange.close(self.why_closed)
            for peer in list(self._peers.values()):
                peer.give_up(self.why_closed)

    # The rest is for the other parts of this package.

    def peer(self, node: str) -> Peer:
        if not isinstance(node, str) or (peer := self._peers.get(node)) is None:
            is_address = isinstance(node, str) and ":" in node
            address = parse_address("a node's address", node) if is_address else None
            label = node if is_address else require_node(node)
            peer = self._peers.setdefault(label, Peer(self, label, address))
        return peer

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def warn(self, text: str) -> None:
        """Once, since a node that is turned away keeps calling."""
        if text not in self._said and len(self._said) < MAX_REMEMBERED:
            self._said.add(text)
            self._say(text)

    def welcome(self, connection: Connection) -> None:
        if connection.address is not None:
            self._last_seen_at.pop(connection.name, None)
            self._last_seen_at[connection.name] = connection.address
            if len(self._last_seen_at) > MAX_REMEMBERED:
                del self._last_seen_at[next(iter(self._last_seen_at))]
        self.peer(connection.name).attach(connection)

    def forget(self, connection: Connection) -> None:
        self._exchange.forget(connection)

    def describe(self, ref: Ref[Any]) -> list[Any]:
        """A reference for the wire, from any thread: its node, its path, and perhaps an address."""
        if isinstance(ref, LocalRef):
            return [self.name, self.names.path_of(ref)]
        if isinstance(ref, RemoteRef):
            address = ref.peer.mesh._last_seen_at.get(ref.peer.name) or ref.peer.hint
            return [ref.peer.name, ref.path, *(address or ())]
        if isinstance(ref, GoneRef):
            return [self.name, ref.name.rpartition("@")[0]]
        raise InvalidArgument(f"{ref!r} cannot be sent to another node")

    def revive(self, node: str, path: str, hint: Address | None) -> Ref[Any]:
        ref = self.lookup(node, require_path(path))
        if hint is not None and isinstance(ref, RemoteRef):
            ref.peer.hint = parse_address("a node's address", str(hint))
        return ref

    def locate(self, where: records.Where, asker: Connection) -> records.There:
        wanted = self._exchange.by_name.get(where.node)
        if wanted is not None and wanted.address is None and asker.address is not None:
            wanted.send(records.CallUp(asker.address))
            return records.There(where.number, None, True)
        return records.There(where.number, None if wanted is None else wanted.address, False)

    async def reach(self, peer: Peer) -> Connection:
        """Raises `Disconnected`. A node that turns up by its name cancels this."""
        if peer.address is not None:
            try:
                return await self._exchange.dial(peer.address)
            except Rejected as error:
                self.warn(f"cannot connect to {error}")
                raise
        troubles: dict[str, None] = {}
        try:
            async with asyncio.timeout(self._timeout):
                await self._search(peer, troubles)
                while self.loop.time() < self._settled_at and peer.name not in self._last_seen_at:
                    await asyncio.sleep(2 * SHORTEST_PAUSE_S)
                    await self._search(peer, troubles)
        except TimeoutError:
            troubles[f"the search took more than {self._timeout:g} s"] = None
        if peer.name not in self._last_seen_at and not peer.name.startswith(ATTACHED):
            troubles["check the name, and list that node's address under `join`"] = None
        raise Disconnected("; ".join((f"found no node {peer.name!r}", *troubles)))

    async def _search(self, peer: Peer, troubles: dict[str, None]) -> None:
        """Try every way once, and all at the same time."""

        async def ask(connection: Connection) -> None:
            there = await connection.ask_where(peer.name)
            if there.address is not None:
                await self._exchange.dial(connection.from_here(there.address))
            elif there.will_call:
                await asyncio.sleep(self._timeout)

        async def call(address: Address) -> None:
            await ask(await self._exchange.dial(address))

        addresses = [self._last_seen_at.get(peer.name), peer.hint]
        addresses += [each.address for each in self._listed if each.connection is None]
        ways = [call(address) for address in dict.fromkeys(addresses) if address is not None]
        ways += [ask(connection) for connection in self._exchange.by_name.values()]
        for outcome in await asyncio.gather(*ways, return_exceptions=True):
            if isinstance(outcome, Disconnected):
                troubles[str(outcome)] = None
            elif outcome is not None:
                raise outcome

    async def _finish_errands(self) -> None:
        """Casts from other threads, and those that wait for a connection, still get out."""
        await asyncio.sleep(0)
        if attempts := [each for peer in self._peers.values() if (each := peer.busy_attempt)]:
            await asyncio.wait(attempts, timeout=FAREWELL_S)
