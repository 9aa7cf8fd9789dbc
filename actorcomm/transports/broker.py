"""Passes memfds between the ranks of a host, through their node.

The socket is in Linux's abstract namespace, so it leaves no file. A request is one packet, and
needs both the node's user id and a token that comes from the job's secret.
"""

import asyncio
import contextlib
import hmac
import os
import socket
import struct
from dataclasses import dataclass

import msgpack

from actorcomm.errors import ActorcommError
from actorcomm.transports.memory import MemoryFile

MAX_REQUEST_BYTES = 256
MAX_OPEN_REQUESTS = 4096
REQUEST_TIMEOUT_S = 60.0

_SHARE, _DROP = range(2)


def _address(job: str) -> str:
    return f"\0actorcomm-{job}"


class Broker:
    """The node's end. It keeps the first file offered under each name, until its view retires."""

    def __init__(self, job: str, token: bytes) -> None:
        self._token = token
        self._loop = asyncio.get_running_loop()
        self._files: dict[tuple[int, int, str], MemoryFile] = {}
        self._requests: dict[socket.socket, asyncio.TimerHandle] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(_address(job))
        self._listener.listen(MAX_OPEN_REQUESTS)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def retire(self, session: int, view: int) -> None:
        self._files = {
            key: file for key, file in self._files.items() if key[0] != session or key[1] > view
        }

    def close(self) -> None:
        for connection in list(self._requests):
            self._hang_up(connection)
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._files.clear()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = self._listener.accept()
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, user, _ = struct.unpack("iII", credentials)
            if user != os.geteuid() or len(self._requests) >= MAX_OPEN_REQUESTS:
                connection.close()
                return
            connection.setblocking(False)
            timer = self._loop.call_later(REQUEST_TIMEOUT_S, self._hang_up, connection)
            self._requests[connection] = timer
            self._loop.add_reader(connection, self._answer, connection)

    def _answer(self, connection: socket.socket) -> None:
        # A rank may die at any moment, and a stranger may send anything: both just get no answer.
        with contextlib.suppress(OSError, ValueError, TypeError):
            request, fds, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 1)
            offered = [MemoryFile(fd) for fd in fds]
            token, verb, session, view, name = msgpack.unpackb(request)
            if hmac.compare_digest(token, self._token):
                key = (session, view, name)
                if verb == _DROP:
                    self._files.pop(key, None)
                elif offered:
                    self._files.setdefault(key, offered[0])
                kept = self._files.get(key)
                socket.send_fds(connection, [b"ok"], [] if kept is None else [kept.fd])
        self._hang_up(connection)

    def _hang_up(self, connection: socket.socket) -> None:
        self._requests.pop(connection).cancel()
        self._loop.remove_reader(connection)
        connection.close()


@dataclass(frozen=True, slots=True)
class BrokerClient:
    """A rank's end, for one view. Its calls block."""

    job: str
    token: bytes
    session: int
    view: int

    def share(self, name: str, offer: MemoryFile | None = None) -> MemoryFile:
        """Return the file that was first offered under this name, which may be `offer`."""
        fds = self._request(_SHARE, name, [] if offer is None else [offer.fd])
        if not fds:
            raise ActorcommError(
                f"the shared memory {name!r} did not arrive from the node; one of the two "
                "processes may be at its limit of open files (ulimit -n)"
            )
        return MemoryFile(fds[0])

    def drop(self, name: str) -> None:
        self._request(_DROP, name, [])

    def _request(self, verb: int, name: str, fds: list[int]) -> list[int]:
        request = msgpack.packb([self.token, verb, self.session, self.view, name])
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(REQUEST_TIMEOUT_S)
            connection.connect(_address(self.job))
            socket.send_fds(connection, [request], fds)
            received = socket.recv_fds(connection, MAX_REQUEST_BYTES, 1)[1]
        for fd in received:
            os.set_inheritable(fd, False)
        return received
