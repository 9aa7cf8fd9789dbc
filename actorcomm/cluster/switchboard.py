"""The node's end of the control links."""

import logging
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio

from actorcomm.cluster import wire
from actorcomm.cluster.doorkeeper import Doorkeeper
from actorcomm.cluster.secret import Keys
from actorcomm.protocol.messages import ToNode, ToRank

log = logging.getLogger("actorcomm")

SOCKETS_PER_RANK = 3  # its liveness link, and both ends of that link's monitor


class Switchboard:
    """Listens on a free loopback port. A caller is known by the bytes that ZeroMQ gives it."""

    def __init__(self, keys: Keys, ranks: int) -> None:
        self.context = zmq.asyncio.Context()
        self.context.set(zmq.MAX_SOCKETS, 1024 + SOCKETS_PER_RANK * ranks)
        self._doorkeeper = Doorkeeper(self.context, keys)
        self._socket = wire.open_socket(self.context, zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.backlog = 2048
        keys.secure_as_node(self._socket)
        self._socket.bind("tcp://127.0.0.1:*")
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def messages(self) -> AsyncIterator[tuple[bytes, ToNode]]:
        while True:
            caller, *frames = await self._socket.recv_multipart()
            try:
                message = wire.decode(frames[0], ToNode)
            except ValueError as error:
                log.warning("dropped a message from a rank: %s", error)
            else:
                yield caller, message

    def send(self, caller: bytes, message: ToRank) -> None:
        try:
            wire.send_now(self._socket, caller, wire.encode(message))
        except zmq.ZMQError as error:
            # The rank has just died, and the news of its exit is on the way.
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise

    def close(self) -> None:
        self._doorkeeper.close()
        self.context.destroy(linger=0)
