"""The link of native/link.c, over a socket only."""

import select
import socket
import time
from collections.abc import Sequence
from typing import Any

_SENT, _RECEIVED, _PIECES, _ARRIVING_NS = range(4)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class OwnedSocket(socket.socket):
    """It never blocks, and closes with its last reference."""

    def __init__(self, fd: int) -> None:
        super().__init__(fileno=fd)
        self.setblocking(False)

    def __del__(self) -> None:
        self.close()


class Link:
    is_tcp = True

    def __init__(self, fd: int, /) -> None:
        self.fd, self.moved, self.is_severed = fd, 0, False
        self._socket = OwnedSocket(fd)
        self._has_ended = False  # The other end has gone, and all that it sent has been read.
        self._counters: Any = [0] * 4
        self._last_read_ns = 0  # of a piece that has begun to arrive

    def count_into(self, counters: Any, /) -> None:
        self._counters = memoryview(counters).cast("B").cast("q")

    def read(self, target: Any, /) -> int:
        if self._has_ended or not (nbytes := memoryview(target).nbytes):
            return 0
        since_ns = self._last_read_ns or time.monotonic_ns()
        try:
            done = self._socket.recv_into(target)
        except BlockingIOError:
            return 0
        except OSError:
            done = 0
        if not done:
            self._has_ended = self.is_severed = True
            return 0
        now_ns, counters = time.monotonic_ns(), self._counters
        self.moved += done
        counters[_RECEIVED] += done
        counters[_PIECES] += done == nbytes
        counters[_ARRIVING_NS] += now_ns - since_ns
        self._last_read_ns = now_ns if done < nbytes else 0
        return done

    def write(self, source: Any, /) -> int:
        return self.write_parts([source])

    def write_parts(self, parts: Sequence[Any]) -> int:
        if self.is_severed:
            return 0
        try:
            done = self._socket.sendmsg(parts, (), _NO_SIGNAL)
        except OSError as error:
            self.is_severed = not isinstance(error, BlockingIOError)
            return 0
        self.moved += done
        self._counters[_SENT] += done
        return done

    def doze(self, reading: bool, writing: bool, /) -> int:
        reads, writes = reading and not self._has_ended, writing and not self.is_severed
        return select.POLLIN * reads | select.POLLOUT * writes
