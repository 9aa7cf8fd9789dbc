"""A meeting at a socket of rank 0's: a TCP port, or an abstract Unix socket on one host.

Rank 0 speaks first, so no rank ever writes to another program that holds the port. It stops
listening once all have come, and torch can have the port from then on.
"""

import contextlib
import errno
import hashlib
import os
import resource
import selectors
import socket
import time

import msgspec

from actorcomm.cluster.addresses import LOOPBACK, is_loopback
from actorcomm.cluster.embedding import peer_of
from actorcomm.cluster.listeners import BACKLOG, listen_at
from actorcomm.cluster.meetings.base import (
    LATECOMERS_S,
    Entry,
    Meeting,
    Roll,
    Verdict,
    decode,
    encode,
)
from actorcomm.errors import Disconnected
from actorcomm.protocol.joining import Address

MAX_ENTRY_BYTES = 16 << 10
MAX_STRANGERS = 64  # callers beyond the job's size. The one that has been silent longest goes.
CALL_S = 5.0  # for one attempt to reach rank 0, and to write to a rank
_LENGTH_BYTES = 4


class _Line(msgspec.Struct, eq=False):
    """Carries messages, each behind its length."""

    socket: socket.socket
    received: bytearray = msgspec.field(default_factory=bytearray)

    def send(self, message: bytes) -> None:
        self.socket.settimeout(CALL_S)
        self.socket.sendall(len(message).to_bytes(_LENGTH_BYTES) + message)

    def receive(self, limit: int, timeout: float) -> bytes | None:
        """None if it is not whole by then. Raises OSError at the end, or for one too long."""
        deadline = time.monotonic() + timeout
        while True:
            end = _LENGTH_BYTES
            if len(self.received) >= end:
                end += int.from_bytes(self.received[:_LENGTH_BYTES])
                if end > _LENGTH_BYTES + limit:
                    raise ConnectionError("another program has answered")
                if len(self.received) >= end:
                    message, self.received = self.received[_LENGTH_BYTES:end], self.received[end:]
                    return bytes(message)
            self.socket.settimeout(max(deadline - time.monotonic(), 0))
            try:
                part = self.socket.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                return None
            if not part:
                raise ConnectionError("the other end has hung up")
            self.received += part


class SocketMeeting(Meeting):
    """Without an `address`, it is on this host. Only ranks that name the same `job` get in."""

    def __init__(
        self, rank: int, size: int, timeout: float, address: Address | None, job: str
    ) -> None:
        place = "to meet on this host" if address is None else f"to meet at {address}"
        super().__init__(rank, size, timeout, place)
        digest = hashlib.sha256(os.fsencode(job)).hexdigest()[:24]
        self._address, self._path = address, f"\0actorcomm-meeting-{os.geteuid()}-{digest}"
        self._greeting = f"actorcomm meeting {digest}".encode()
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._callers: dict[_Line, None] = {}  # that have said nothing yet, the oldest first
        self._guests: dict[_Line, int] = {}  # and the rank of each
        self._hub: _Line | None = None
        self._obstacle = ""

    def close(self) -> None:
        self._stop_listening()
        for line in [*self._guests, *filter(None, [self._hub])]:
            line.socket.close()
        self._selector.close()

    def _preside(self) -> bool:
        deadline = time.monotonic() + min(LATECOMERS_S, self._time_left)
        while not self._guests and self._listener is None:
            try:
                self._listener = self._listen()
            except OSError as error:
                is_taken = error.errno == errno.EADDRINUSE
                if is_taken and self._call():
                    return False
                if not is_taken or time.monotonic() > deadline:
                    raise Disconnected(
                        f"rank 0 cannot listen for the ranks {self._place} ({error.strerror}); "
                        "give all ranks a MASTER_ADDR and a MASTER_PORT that nothing else uses"
                    ) from None
                time.sleep(0.05)
            else:
                self._listener.setblocking(False)
                self._selector.register(self._listener, selectors.EVENT_READ)
        return True

    def _listen(self) -> socket.socket:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 2 * self.size + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
        if (address := self._address) is None:
            return socket.create_server(self._path, family=socket.AF_UNIX, backlog=BACKLOG)
        host = LOOPBACK if address.host.lower() == "localhost" else address.host
        # Any other may be a router's, or a name that means loopback only here.
        return listen_at(Address(host if is_loopback(host) else "", address.port))

    def _collect(self, roll: Roll, pause: float) -> None:
        for key, _ in self._selector.select(pause):
            if key.data is None:
                self._accept()
            elif key.data.socket.fileno() >= 0:
                self._hear(key.data, roll)

    def _accept(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(BlockingIOError, ConnectionError):
            line = _Line(self._listener.accept()[0])
            self._callers[line] = None
            self._selector.register(line.socket, selectors.EVENT_READ, line)
            if self._address is None and peer_of(line.socket) is None:
                self._drop(line)
                return
            if len(self._callers) > self.size + MAX_STRANGERS:
                self._drop(next(iter(self._callers)))
            line.send(self._greeting)

    def _hear(self, line: _Line, roll: Roll) -> None:
        try:
            if (message := line.receive(MAX_ENTRY_BYTES, 0)) is None:
                return
            entry = decode(message, Entry)
        except (OSError, Disconnected):
            if line in self._guests:
                roll.spoil(f"rank {self._guests[line]} has ended while the ranks were meeting")
            self._drop(line)
            return
        self._callers.pop(line, None)
        self._guests[line] = entry.rank
        roll.add(entry)

    def _drop(self, line: _Line) -> None:
        self._callers.pop(line, None)
        self._selector.unregister(line.socket)
        line.socket.close()

    def _stop_listening(self) -> None:
        for line in list(self._callers):
            self._drop(line)
        if self._listener is not None:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _announce(self, verdict: Verdict) -> None:
        self._stop_listening()
        message = encode(verdict)
        for line in self._guests:
            with contextlib.suppress(OSError):
                line.send(message)

    def _attend(self, value: bytes) -> Verdict:
        for pause in self._pauses():
            if self._hub is not None or self._call():
                break
            if self._time_left < 0:
                trouble = self._without_hub().trouble
                return Verdict([], f"{trouble}. The last call failed: {self._obstacle}")
            self._remind(None)
            time.sleep(pause)
        assert self._hub is not None
        try:
            self._hub.send(encode(self._entry(value)))
            limit = MAX_ENTRY_BYTES * self.size
            while (answer := self._hub.receive(limit, 1.0)) is None:
                if self._time_left < -LATECOMERS_S:
                    return self._without_hub()
        except OSError:
            return Verdict([], "rank 0 has ended while the ranks were meeting")
        return decode(answer, Verdict)

    def _call(self) -> bool:
        """Whether this job's rank 0 has answered."""
        patience = max(min(CALL_S, self._time_left), 0.1)
        with contextlib.ExitStack() as stack:
            try:
                if self._address is None:
                    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(patience)
                    connection.connect(self._path)
                    if peer_of(connection) is None:
                        raise ConnectionError("another user's process has answered")
                else:
                    connection = socket.create_connection(self._address, patience)
                    stack.enter_context(connection)
                    self.hub_hosts = [self._address.host]
                line = _Line(connection)
                if line.receive(len(self._greeting), patience) != self._greeting:
                    raise ConnectionError("another program or job holds the address")
            except OSError as error:
                self._obstacle = error.strerror or str(error)
                return False
            stack.pop_all()
        self._hub = line
        return True
