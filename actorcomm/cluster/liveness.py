"""Tells a frozen rank from a busy one.

ZeroMQ's own thread answers ZMTP heartbeats without the GIL, so a rank that computes stays alive.
The kernel still accepts connections for a frozen process, so only a finished handshake counts.
"""

import asyncio
from collections.abc import Callable

import zmq

from actorcomm.cluster import wire
from actorcomm.cluster.pump import NOW, Pump
from actorcomm.cluster.secret import Keys

LONGEST_INTERVAL_S = 0.25


def open_responder(context: wire.Context, keys: Keys) -> tuple[zmq.Socket[bytes], int]:
    """The rank's end, and its port. Nobody ever reads from it or writes to it."""
    socket = wire.open_socket(context, zmq.DEALER)
    keys.secure_as_rank(socket)
    socket.bind("tcp://127.0.0.1:*")
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


class Watch:
    """Calls `on_silent` once the rank at this port has given no sign of life for `timeout` seconds.

    A missed heartbeat cuts the link after half that time. The other half is for reconnecting,
    which is all that happens when the whole job was suspended and resumed.
    """

    def __init__(
        self,
        context: wire.Context,
        keys: Keys,
        port: int,
        timeout: float,
        on_silent: Callable[[], None],
    ) -> None:
        self._timeout, self._on_silent = timeout, on_silent
        self._loop = asyncio.get_running_loop()
        self._socket = socket = wire.open_socket(context, zmq.DEALER)
        keys.secure_as_node(socket)
        socket.heartbeat_ivl = socket.reconnect_ivl = _ms(min(timeout / 10, LONGEST_INTERVAL_S))
        socket.heartbeat_timeout = _ms(timeout / 2)
        self._pump = Pump(socket, self._discard)
        self._pump.watch(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, self._hear)
        socket.connect(f"tcp://127.0.0.1:{port}")
        self._suspicion: asyncio.TimerHandle | None = self._loop.call_later(timeout, self._give_up)

    def close(self) -> None:
        self._clear()
        self._pump.close()

    def _discard(self) -> None:
        self._socket.recv(NOW)

    def _hear(self, event: int, value: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._clear()
        elif self._suspicion is None:
            self._suspicion = self._loop.call_later(self._timeout / 2, self._give_up)

    def _clear(self) -> None:
        if self._suspicion is not None:
            self._suspicion.cancel()
        self._suspicion = None

    def _give_up(self) -> None:
        self.close()
        self._on_silent()


def _ms(seconds: float) -> int:
    return max(1, int(min(seconds * 1000, 2**31 - 1)))
