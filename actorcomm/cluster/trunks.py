"""The connections between the nodes of a job. Each node speaks on those that it has dialled.

A message may be lost with its connection. The protocol repeats what matters.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import zmq

from actorcomm.cluster import wire
from actorcomm.cluster.addresses import look_up
from actorcomm.cluster.gate import NO_JOB, Gate
from actorcomm.cluster.line import DialedLine, Line
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.trunk import CONNECT_TIMEOUT_S
from actorcomm.protocol.epochs import Application, Envelope
from actorcomm.protocol.joining import Address, Refusal, Visit
from actorcomm.protocol.messages import PROTOCOL_VERSION

PART_BYTES = 512 << 10
MAX_MESSAGE_BYTES = 64 << 20
MAX_BACKLOG_PARTS = 1024  # while a name is looked up
REDIAL_PAUSE_S = 0.05
GREETING_S = 0.1  # A living node sends its first byte at once.
IDLE_S = 30.0
_MORE, _LAST = b"+", b"."

Hear = Callable[[Envelope | Application], str | None]  # returns why it is refused, if it is


@dataclass(slots=True)
class _Trunk:
    address: Address
    used_at: float
    line: Line | None = None
    backlog: list[bytes] = field(default_factory=list)


class Trunks:
    """`refused` gets the key of a peer that is certainly not there, and why."""

    def __init__(
        self,
        keys: Keys,
        gate: Gate,
        timeout: float,
        hear: Hear,
        refused: Callable[[str, str | None], None],
    ) -> None:
        self._keys, self._gate, self._timeout = keys, gate, timeout
        self._hear, self._refused = hear, refused
        self._loop = asyncio.get_running_loop()
        self._context: wire.Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8192)
        self._dialled: dict[str, _Trunk] = {}
        self._accepted: set[Line] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        gate.on_trunk = self._accept

    def send(self, key: str, address: Address, message: Envelope | Application) -> None:
        if (trunk := self._dialled.get(key)) is None:
            trunk = self._dialled[key] = _Trunk(address, 0.0)
            self._tasks.add(task := self._loop.create_task(self._keep(key, trunk)))
            task.add_done_callback(self._tasks.discard)
        trunk.used_at, data = self._loop.time(), wire.encode(message)
        for start in range(0, len(data), PART_BYTES):
            stop = start + PART_BYTES
            part = (_MORE if stop < len(data) else _LAST) + data[start:stop]
            if trunk.line is not None:
                trunk.line.send(part)
            elif len(trunk.backlog) < MAX_BACKLOG_PARTS or start:
                trunk.backlog.append(part)
            else:
                return

    def limit_silence(self, seconds: float) -> None:
        """After an outage a new connection gets through long before TCP would retry an old one."""
        if seconds < self._timeout:
            self._timeout = seconds
            self._dialled.clear()  # They deliver what they have, and then idle out.

    async def close(self) -> None:
        self._gate.on_trunk = None
        while self._accepted:
            _turn_away(self._accepted.pop(), NO_JOB.reason)
        await asyncio.sleep(0)  # A trunk that was asked for last gets its turn to open.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.to_thread(self._context.term)  # It lingers for the last words.

    async def _keep(self, key: str, trunk: _Trunk) -> None:
        try:
            with contextlib.suppress(OSError):
                [ip, *_] = await look_up(trunk.address.host)
                peer = Address(ip, trunk.address.port)
                if (refusal := await self._serve(trunk, peer)) is not None:
                    self._refused(key, refusal)
                elif self._loop.time() - trunk.used_at < IDLE_S and await is_closed(peer):
                    self._refused(key, None)
            await asyncio.sleep(REDIAL_PAUSE_S)
        finally:
            if self._dialled.get(key) is trunk:
                del self._dialled[key]

    async def _serve(self, trunk: _Trunk, peer: Address) -> str | None:
        """Until it is lost, idle or refused. Returns the reason for a refusal."""
        ended: asyncio.Future[str | None] = self._loop.create_future()

        def end(reason: str | None) -> None:
            if not ended.done():
                ended.set_result(reason)

        line = DialedLine(self._context, self._keys, peer, self._timeout)
        try:
            line.hand_to(lambda frame: end(_reason_in(frame)), lambda _: end(None))
            for frame in (wire.encode(Visit(PROTOCOL_VERSION)), *trunk.backlog):
                line.send(frame)
            trunk.line, trunk.backlog = line, []
            while not ended.done() and self._loop.time() - trunk.used_at < IDLE_S:
                await asyncio.wait([ended], timeout=IDLE_S)
            return ended.result() if ended.done() else None
        finally:
            trunk.line = None
            line.close()

    def _accept(self, line: Line) -> None:
        self._accepted.add(line)
        line.hand_to(partial(self._take, line, bytearray()), lambda _: self._accepted.discard(line))

    def _take(self, line: Line, parts: bytearray, frame: bytes) -> None:
        parts += memoryview(frame)[1:]
        if frame.startswith(_MORE) and len(parts) <= MAX_MESSAGE_BYTES:
            return
        try:
            message = wire.decode(bytes(parts), Envelope | Application)
        except ValueError as error:
            refusal: str | None = f"it sent what is {error}"
        else:
            refusal = self._hear(message)
        parts.clear()
        if refusal is not None:
            self._accepted.discard(line)
            _turn_away(line, refusal)


def _turn_away(line: Line, reason: str) -> None:
    line.refuse(reason)
    line.close()


def _reason_in(frame: bytes) -> str | None:
    try:
        refusal: Refusal = wire.decode(frame, Refusal)
    except ValueError:
        return None
    return refusal.reason


async def is_closed(peer: Address) -> bool:
    """ZeroMQ does not tell a port that is closed from a host that cannot be reached."""
    for _ in range(2):
        try:
            if await _stays_open(peer):
                break
        except ConnectionResetError:
            pass
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False


async def _stays_open(peer: Address) -> bool:
    """A dying process closes its sockets one by one, and its port may take a call in between."""
    async with asyncio.timeout(CONNECT_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(*peer)
    with contextlib.closing(writer):
        async with asyncio.timeout(GREETING_S):
            return bool(await reader.read(1))
