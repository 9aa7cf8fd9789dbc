"""One TCP connection between two nodes. It is never reconnected, which would hide a loss."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from actorcomm.cluster import trunk, wire
from actorcomm.cluster.pump import NOW, Pump
from actorcomm.cluster.secret import WRONG_SECRET, Keys
from actorcomm.errors import Disconnected
from actorcomm.protocol.joining import Address, Refusal

LAST_WORD_MS = 100
MAX_EARLY_BYTES = 2 << 30  # more than a peer may send before it hears of any being taken

NOBODY_LISTENS = (
    "nothing takes a connection there; start the node with that as its `listen` address, "
    "or check the address and any firewall"
)


class Rejected(Disconnected):
    """Trying again will not help, until somebody changes one of the nodes."""


class Line(ABC):
    """Its frames wait for `receive`, until `hand_to` names who takes the rest."""

    def __init__(self) -> None:
        self.on_frame: Callable[[bytes], None] = self._keep
        self._on_lost: Callable[[str], None] | None = None
        self._early: deque[bytes] = deque()
        self._early_bytes = 0
        self._news = asyncio.Event()
        self._loss: Disconnected | None = None

    @abstractmethod
    def send(self, frame: bytes | memoryview) -> None:
        """It never blocks. If the line has broken, it is about to say so."""

    @abstractmethod
    def close(self) -> None: ...

    async def receive(self, expected: Any) -> Any:
        if isinstance(message := await self.receive_or_refusal(expected), Refusal):
            raise Rejected(f"it refused the connection: {message.reason}")
        return message

    async def receive_or_refusal(self, expected: Any) -> Any:
        while not self._early:
            if self._loss is not None:
                raise self._loss
            self._news.clear()
            await self._news.wait()
        try:
            return wire.decode(self._early.popleft(), expected | Refusal)
        except ValueError as error:
            raise self.refuse(f"what was sent is {error}") from None

    def refuse(self, reason: str) -> Rejected:
        self.send(wire.encode(Refusal(reason)))
        return Rejected(reason)

    def hand_to(self, on_frame: Callable[[bytes], None], on_lost: Callable[[str], None]) -> None:
        self.on_frame, self._on_lost = on_frame, on_lost
        while self._early:
            on_frame(self._early.popleft())
        if self._loss is not None:
            on_lost(str(self._loss))

    def lose(self, error: Disconnected) -> None:
        self.close()
        self._loss = error
        self._news.set()
        if self._on_lost is not None:
            self._on_lost(str(error))

    def _keep(self, frame: bytes) -> None:
        self._early.append(frame)
        self._early_bytes += len(frame)
        self._news.set()
        if self._early_bytes > MAX_EARLY_BYTES:
            self.lose(self.refuse("too much was sent before the connection was open"))


def silence(timeout: float) -> Disconnected:
    return Disconnected(f"the connection closed, or was silent for {timeout:g} s")


class DialedLine(Line):
    """Calls the gate at an IP address."""

    def __init__(self, context: wire.Context, keys: Keys, peer: Address, timeout: float) -> None:
        super().__init__()
        self._timeout, self._was_open = timeout, False
        self._socket = socket = trunk.open_end(context, zmq.DEALER, timeout)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._pump = Pump(socket, self._read)
        try:
            keys.secure_as_rank(socket)
            socket.ipv6 = ":" in peer.host
            # Told never to reconnect, ZeroMQ would drop what has arrived but is not yet read.
            socket.reconnect_ivl = trunk.LONGEST_MS
            socket.handshake_ivl = 0  # The caller has a timeout, and a better word for it.
            socket.connect_timeout = int(trunk.CONNECT_TIMEOUT_S * 1000)
            self._pump.watch(events, self._hear_event)
            socket.connect(f"tcp://{peer}")
        except BaseException:
            self._pump.close()
            raise

    def send(self, frame: bytes | memoryview) -> None:
        if self._pump.is_open:
            with contextlib.suppress(zmq.Again):
                self._pump.send(frame)

    def close(self) -> None:
        if self._was_open and self._pump.is_open:
            self._socket.linger = LAST_WORD_MS
        self._pump.close()

    def _read(self) -> None:
        if (frame := self._pump.receive(NOW)) != trunk.PROBE:
            self.on_frame(frame)

    def _hear_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._was_open = True
            return
        was_open, self._was_open = self._was_open, False
        self._pump.drain()
        if was_open:
            self.lose(silence(self._timeout))
        elif event == zmq.EVENT_DISCONNECTED:
            self.lose(Rejected(WRONG_SECRET))
        else:
            self.lose(Disconnected(NOBODY_LISTENS))
