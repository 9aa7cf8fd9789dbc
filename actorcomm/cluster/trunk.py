"""The control link between two nodes, and its calling end.

A trunk is one TCP connection, and is never reconnected, since ZeroMQ would lose messages without
a word. So all messages arrive, in order, or both ends find the trunk broken.
"""

import contextlib
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from actorcomm.cluster import wire
from actorcomm.cluster.secret import Keys
from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Message

CONNECT_TIMEOUT_S = 3.0
HEARTBEATS_PER_TIMEOUT = 10
LONGEST_MS = 1 << 30  # 12 days
# A node gives up after this share of the node timeout, so that its ranks are dead by the time
# that the founder goes on without them.
CALLERS_PATIENCE = 0.5
PROBE = b""  # a frame that means nothing


class Broken(Exception):
    """The trunk has ended, or never began."""


class HandshakeFailed(Broken):
    """Something took the connection, but did not accept our keys."""


def open_end(context: zmq.Context[wire.Socket], kind: int, timeout: float) -> wire.Socket:
    """A socket whose connections end after `timeout` seconds of silence."""
    socket = wire.open_socket(context, kind)
    # Nothing may be dropped. A peer that does not read misses heartbeats, which limits the queue.
    socket.sndhwm = 0
    # With its queue full, ZeroMQ would stop reading heartbeats too, and drop a healthy peer.
    socket.rcvhwm = 0
    milliseconds = int(min(timeout * 1000, LONGEST_MS))
    socket.heartbeat_ivl = max(1, milliseconds // HEARTBEATS_PER_TIMEOUT)
    socket.heartbeat_timeout = milliseconds
    return socket


class Trunk:
    """Calls the node at an IP address."""

    def __init__(
        self, context: zmq.asyncio.Context, keys: Keys, peer: Address, node_timeout: float
    ) -> None:
        self.peer = peer
        self._socket = socket = open_end(context, zmq.DEALER, node_timeout * CALLERS_PATIENCE)
        keys.secure_as_rank(socket)
        socket.ipv6 = ":" in peer.host
        socket.reconnect_ivl = -1
        socket.connect_timeout = int(CONNECT_TIMEOUT_S * 1000)
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        self._poller = zmq.asyncio.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._was_open = False
        socket.connect(f"tcp://{peer}")

    def send(self, message: Message) -> None:
        with contextlib.suppress(zmq.Again):  # It has broken, which `receive` is about to say.
            wire.send_now(self._socket, wire.encode(message))

    async def receive(self, expected: Any) -> Any:
        """The next message. Raises `Broken` once all that arrived have been read."""
        while True:
            if self._socket in dict(await self._poller.poll()):
                if (data := await self._socket.recv()) == PROBE:
                    continue
                try:
                    return wire.decode(data, expected)
                except ValueError as error:
                    raise Broken(f"it sent what is {error}") from None
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._was_open = True
            elif self._was_open:
                raise Broken("the connection closed")
            elif event == zmq.EVENT_DISCONNECTED:
                raise HandshakeFailed
            else:
                raise Broken("nothing takes a connection there")

    def close(self) -> None:
        if not self._socket.closed:
            # ZeroMQ's thread would block on an event that no monitor is left to take.
            self._socket.monitor(None, 0)
            self._monitor.close(linger=0)
            self._socket.close()
