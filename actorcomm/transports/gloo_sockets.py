"""Finds and cuts a Gloo group's connections, since Gloo's own `abort` does nothing."""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any


class Connections:
    """Those of this process that end at an address which a member has published.

    Gloo publishes its listening address as a raw `sockaddr`, among other bytes. They are looked
    for only once, while every member still holds its port.
    """

    def __init__(self, published: Iterable[bytes]) -> None:
        values = set(published)
        self._inodes: dict[int, int] = {}
        for fd, each in _sockets(map(int, os.listdir("/proc/self/fd"))):
            with contextlib.suppress(OSError):  # It is not connected.
                if each.family in (socket.AF_INET, socket.AF_INET6):
                    ends = [
                        _raw(each.family, at) for at in (each.getsockname(), each.getpeername())
                    ]
                    if any(end in value for end in ends for value in values):
                        self._inodes[fd] = os.fstat(each.fileno()).st_ino

    def cut(self) -> None:
        """Gloo then fails as if the peers had hung up, which a lost host never does."""
        for fd, each in _sockets(self._inodes):
            if os.fstat(each.fileno()).st_ino == self._inodes[fd]:  # Gloo may have closed it.
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)


def _sockets(fds: Iterable[int]) -> Iterator[tuple[int, socket.socket]]:
    """Duplicates, which no other thread can close."""
    for fd in fds:
        try:
            # Closing the duplicate of a file would release the process's locks on it.
            if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                continue
            duplicate = os.dup(fd)
        except OSError:
            continue
        try:
            # With this flag, Python leaves the mode alone whatever its default timeout is.
            each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate)
        except OSError:
            os.close(duplicate)
            continue
        with each:
            yield fd, each


def _raw(family: socket.AddressFamily, address: Any) -> bytes:
    host, port = address[:2]
    flow = bytes(4 if family == socket.AF_INET6 else 0)
    return int(port).to_bytes(2, "big") + flow + socket.inet_pton(family, host.partition("%")[0])
