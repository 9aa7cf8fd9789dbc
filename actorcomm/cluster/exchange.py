"""Opens connections to other nodes and takes theirs, keeping one for each name."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from typing import TYPE_CHECKING

import zmq

from actorcomm.cluster import wire
from actorcomm.cluster.addresses import is_ip, is_loopback, is_wildcard, local_end, look_up
from actorcomm.cluster.connection import Connection
from actorcomm.cluster.line import DialedLine, Line, Rejected
from actorcomm.cluster.names import require_node
from actorcomm.cluster.secret import Keys
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.joining import Address, Knock
from actorcomm.protocol.messages import PROTOCOL_VERSION
from actorcomm.protocol.records import Hello, Verdict

if TYPE_CHECKING:
    from actorcomm.cluster.mesh import Mesh

MAX_CONNECTIONS = 1024  # with those that are still opening
SOCKETS_PER_LINE = 3  # its own, and both ends of its monitor
REDIAL_PAUSE_S = 0.05
FAREWELL_S = 2.0


class Exchange:
    """`own` is where this node listens, if it does."""

    def __init__(self, mesh: Mesh, keys: Keys, own: Address | None, timeout: float) -> None:
        self.by_name: dict[str, Connection] = {}
        self._mesh, self._keys, self._own, self._timeout = mesh, keys, own, timeout
        self._incarnation = secrets.token_hex(12)
        self._connections: set[Connection] = set()  # with those of this node to itself
        self._opening: set[Line] = set()
        self._dials: dict[Address, asyncio.Task[Connection | Disconnected]] = {}
        self._context: wire.Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 2 * SOCKETS_PER_LINE * MAX_CONNECTIONS)

    async def dial(self, address: Address) -> Connection:
        """The connection to the node there, whichever of the two opened it."""
        if (dial := self._dials.get(address)) is None:
            dial = self._dials[address] = self._mesh.spawn(self._dial(address))
        if isinstance(outcome := await asyncio.shield(dial), Disconnected):
            raise type(outcome)(f"{address}: {outcome}")
        return outcome

    def accept(self, line: Line) -> None:
        if (objection := self._crowding()) is not None:
            self._mesh.warn(f"turned away a node: {line.refuse(objection)}")
            line.close()
        else:
            self._opening.add(line)
            self._mesh.spawn(self._accept(line))

    def forget(self, connection: Connection) -> None:
        self._connections.remove(connection)
        if self.by_name.get(connection.name) is connection:
            del self.by_name[connection.name]

    async def say_bye(self, why: str) -> None:
        for connection in (connections := list(self._connections)):
            connection.say_bye(why)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FAREWELL_S):
                for connection in connections:
                    await connection.ended.wait()

    def close(self, why: str) -> None:
        for connection in list(self._connections):
            connection.drop(why)
        while self._opening:
            (line := self._opening.pop()).refuse(why)
            line.close()
        self._context.term()

    def _crowding(self) -> str | None:
        if len(self._connections) + len(self._opening) < MAX_CONNECTIONS:
            return None
        return f"node {self._mesh.name!r} has {MAX_CONNECTIONS:,} connections, which is its limit"

    async def _dial(self, address: Address) -> Connection | Disconnected:
        try:
            async with asyncio.timeout(self._timeout):
                troubles = []
                for ip in await look_up(address.host):
                    try:
                        return await self._call(Address(ip, address.port))
                    except Disconnected as error:
                        troubles.append(error)
                # Of a name's several addresses, the one that got furthest says the most.
                return max(troubles, key=lambda error: isinstance(error, Rejected))
        except TimeoutError:
            return Disconnected(
                f"it did not answer in {self._timeout:g} s; check that it is an actorcomm node "
                "and is not stopped or blocked, or raise the timeout"
            )
        except (OSError, zmq.ZMQError) as error:
            return Disconnected(f"it cannot be called ({error.strerror}); check the address")
        finally:
            del self._dials[address]

    async def _call(self, address: Address) -> Connection:
        while True:
            if (objection := self._crowding()) is not None:
                raise Rejected(objection)
            own = self._own_address_for(address)
            self._opening.add(line := DialedLine(self._context, self._keys, address, self._timeout))
            line.send(wire.encode(Knock(PROTOCOL_VERSION)))
            hello, connection = await self._meet(line, own, address)
            if connection is None and hello.name not in self.by_name:
                # The other node keeps another line, which is still opening here, or has broken.
                await asyncio.sleep(REDIAL_PAUSE_S)
            if (connection := connection or self.by_name.get(hello.name)) is not None:
                return connection

    def _own_address_for(self, peer: Address) -> Address | None:
        if (own := self._own) is None or (is_loopback(own.host) and not is_loopback(peer.host)):
            return None
        return own._replace(host=local_end(peer)) if is_wildcard(own.host) else own

    async def _accept(self, line: Line) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._meet(line, None, None)
        except Rejected as error:
            self._mesh.warn(f"a node that called did not get in: {error}")
        except Disconnected:
            pass
        except TimeoutError:
            line.refuse(f"the handshake took more than {self._timeout:g} s")

    async def _meet(
        self, line: Line, own: Address | None, dialed: Address | None
    ) -> tuple[Hello, Connection | None]:
        """The same on both ends. The line is closed unless it becomes the connection."""
        connection = None
        try:
            line.send(wire.encode(Hello(self._mesh.name, self._incarnation, own)))
            hello: Hello = await line.receive(Hello)
            hello = Hello(hello.name, hello.incarnation, dialed or hello.address)
            if hello.incarnation == self._incarnation:
                connection = self._open(line, hello)
            elif await self._agree(line, hello):
                connection = self.by_name[hello.name] = self._open(line, hello)
                self._mesh.welcome(connection)
            if connection is not None:  # after `NodeUp` is in the mailboxes
                self._mesh.loop.call_soon(connection.begin_reading)
            return hello, connection
        finally:
            self._opening.discard(line)
            if connection is None:
                line.close()

    async def _agree(self, line: Line, hello: Hello) -> bool:
        try:
            require_node(hello.name)
            if hello.address is not None and not is_ip(hello.address.host):
                raise InvalidArgument("a node's address is malformed")
        except InvalidArgument as error:
            raise line.refuse(str(error)) from None
        if (rival := self._rival_of(hello)) is not None:
            with contextlib.suppress(Disconnected):  # An earlier incarnation will never answer.
                await rival.ask_where(hello.name)
        self._require_free_name(line, hello)
        decides = self._incarnation < hello.incarnation
        if not decides:
            line.send(wire.encode(Verdict(True)))
        keep: bool = (await line.receive(Verdict)).keep
        self._require_free_name(line, hello)
        if decides:
            line.send(wire.encode(Verdict(keep := hello.name not in self.by_name)))
        elif keep and (stale := self.by_name.get(hello.name)) is not None:
            stale.drop("it found the connection broken, and opened another")
        return keep

    def _rival_of(self, hello: Hello) -> Connection | None:
        other = self.by_name.get(hello.name)
        return other if other is not None and other.incarnation != hello.incarnation else None

    def _require_free_name(self, line: Line, hello: Hello) -> None:
        if hello.name == self._mesh.name or self._rival_of(hello) is not None:
            raise line.refuse(f"two nodes are named {hello.name!r}; give each a name of its own")

    def _open(self, line: Line, hello: Hello) -> Connection:
        self._connections.add(connection := Connection(self._mesh, line, hello))
        return connection
