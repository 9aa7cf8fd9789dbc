"""Answers ZeroMQ's question of whom to let in (ZAP, RFC 27).

pyzmq's asyncio authenticator is no use: it stops watching its descriptor one turn after closing
it, which deafens whatever has been given that number meanwhile.
"""

import hmac
from typing import Any

import zmq
from zmq.utils import z85

from actorcomm.cluster.pump import NOW, Pump
from actorcomm.cluster.secret import Keys


class Doorkeeper:
    """Lets in only the key that comes from the secret. CURVE alone would take any client key."""

    def __init__(self, context: zmq.Context[Any], keys: Keys) -> None:
        self._rank_key = z85.decode(keys.rank_public_key)
        self._socket = context.socket(zmq.REP, socket_class=zmq.Socket)
        self._socket.linger = 0
        self._socket.bind("inproc://zeromq.zap.01")
        self._pump = Pump(self._socket, self._answer)

    def close(self) -> None:
        self._pump.close()

    def _answer(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self._socket.recv_multipart(NOW)
        may_enter = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._rank_key)
        self._socket.send_multipart([version, request, b"200" if may_enter else b"400", *[b""] * 3])
