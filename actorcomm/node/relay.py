"""Carries bytes between a rank's plain socket and a TLS connection to another node."""

import asyncio
import contextlib
import fcntl
import logging
import select
import socket
import ssl
import termios
import threading

from actorcomm.actors.threads import LoopThread
from actorcomm.node.tls import CHUNK_BYTES, TlsStream

FLUSH_TIMEOUT_S = 5.0
CHECK_EVERY_S = 0.05  # for what the kernel does not announce

log = logging.getLogger("actorcomm")


class Relay:
    """Has a thread and a loop of its own, so that bulk data does not delay control messages."""

    def __init__(self) -> None:
        self._thread = LoopThread("actorcomm-relay")
        self._links: dict[asyncio.Task[None], _Link] = {}  # Only that thread uses it.
        self._closer: threading.Thread | None = None

    def carry(self, stream: TlsStream) -> socket.socket:
        """Take over the stream's descriptor, and return the end that a rank gets."""
        inner, outer = socket.socketpair()
        inner.setblocking(False)
        stream.connection = stream.detach()
        self._thread.loop.call_soon_threadsafe(self._start, _Link(inner, stream))
        return outer

    def close(self) -> None:
        """Return at once. The process does not exit before the ranks' last bytes have left."""
        if self._closer is None:
            self._closer = threading.Thread(target=self._stop, name="actorcomm-flush", daemon=False)
            self._closer.start()

    async def wait_closed(self) -> None:
        if self._closer is not None:
            await asyncio.to_thread(self._closer.join)

    def _start(self, link: "_Link") -> None:
        task = self._thread.loop.create_task(link.run())
        self._links[task] = link
        task.add_done_callback(self._links.pop)

    def _stop(self) -> None:
        try:
            self._thread.submit(self._flush()).result()
        finally:
            self._thread.stop()

    async def _flush(self) -> None:
        for link in self._links.values():
            link.hang_up_on_rank()
        if self._links and (stuck := (await asyncio.wait(self._links, timeout=FLUSH_TIMEOUT_S))[1]):
            log.warning(
                "dropped the last bytes of %d TLS connections: their peers read nothing for %g s",
                len(stuck),
                FLUSH_TIMEOUT_S,
            )


class _Link:
    """Each direction holds one chunk, and reads the next only when that one has been passed on."""

    def __init__(self, rank: socket.socket, stream: TlsStream) -> None:
        self._rank, self._stream, self._peer = rank, stream, stream.connection

    async def run(self) -> None:
        with self._rank, self._peer:
            async with asyncio.TaskGroup() as group:
                inbound = group.create_task(self._inbound())
                await self._outbound()
                # Closing while the peer still sends resets the connection, which drops what the
                # kernel has yet to deliver.
                while not inbound.done() and (not _has_hung_up(self._rank) or _owes(self._peer)):
                    await asyncio.wait([inbound], timeout=CHECK_EVERY_S)
                inbound.cancel()

    def hang_up_on_rank(self) -> None:
        """What it has written can still be read."""
        _shut(self._rank, socket.SHUT_RDWR)

    async def _outbound(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(self._rank, CHUNK_BYTES):
                try:
                    await self._stream.send(data)
                except OSError:  # The rank's next write fails; reading on wakes one that waits.
                    _shut(self._rank, socket.SHUT_RD)
        _shut(self._peer, socket.SHUT_WR)

    async def _inbound(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while data := await self._stream.receive_some(CHUNK_BYTES):
                # Reading goes on if the rank has gone, since the peer may read only once it has
                # written.
                with contextlib.suppress(OSError):
                    await loop.sock_sendall(self._rank, data)
        except ssl.SSLError as error:
            log.warning("closed a TLS connection whose data was altered on its way (%s)", error)
            _shut(self._peer, socket.SHUT_RDWR)
            self.hang_up_on_rank()
        except OSError:
            self.hang_up_on_rank()
        _shut(self._rank, socket.SHUT_WR)


def _shut(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _has_hung_up(connection: socket.socket) -> bool:
    """Whether both directions have ended."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _owes(connection: socket.socket) -> bool:
    """Whether it has bytes that the other host has not acknowledged."""
    return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
