"""The node's end of the control links."""

import logging
from collections.abc import Callable

import zmq

from actorcomm.cluster import wire
from actorcomm.cluster.doorkeeper import Doorkeeper
from actorcomm.cluster.pump import Pump
from actorcomm.cluster.secret import Keys
from actorcomm.protocol.messages import ToNode, ToRank

log = logging.getLogger("actorcomm")

SOCKETS_PER_RANK = 3  # its liveness link, and both ends of that link's monitor


class Switchboard:
    """Listens on a free loopback port. A caller is known by the bytes that ZeroMQ gives it."""

    def __init__(self, keys: Keys, ranks: int, hear: Callable[[bytes, ToNode], None]) -> None:
        self._hear = hear
        self.context: wire.Context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 1024 + SOCKETS_PER_RANK * ranks)
        self._doorkeeper = Doorkeeper(self.context, keys)
        socket = wire.open_socket(self.context, zmq.ROUTER)
        socket.router_mandatory = True
        socket.backlog = 2048
        keys.secure_as_node(socket)
        socket.bind("tcp://127.0.0.1:*")
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._pump = Pump(socket, self._read)

    def send(self, caller: bytes, message: ToRank) -> None:
        """If it fails, the rank has just died, and the news of its exit is on the way."""
        self._pump.send_to(caller, wire.encode(message))

    def close(self) -> None:
        self._pump.close()
        self._doorkeeper.close()
        self.context.destroy(linger=0)

    def _read(self) -> None:
        caller, frame = self._pump.receive_from()
        try:
            message = wire.decode(frame, ToNode)
        except ValueError as error:
            log.warning("dropped a message from a rank: %s", error)
        else:
            self._hear(caller, message)
