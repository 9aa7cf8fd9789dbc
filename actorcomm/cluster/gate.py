"""A node's one listening port: for the trunks of its job, and for the lines to its actors."""

import asyncio
import secrets
import socket
from collections.abc import Callable

import zmq

from actorcomm.cluster import trunk, wire
from actorcomm.cluster.doorkeeper import Doorkeeper
from actorcomm.cluster.line import Line, silence
from actorcomm.cluster.listeners import address_of
from actorcomm.cluster.pump import Pump
from actorcomm.cluster.secret import SECRET_REMEDY, Keys
from actorcomm.protocol.joining import Answer, Inquiry, Knock, Refusal, Searching, Visit
from actorcomm.protocol.messages import PROTOCOL_VERSION

SHORTEST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 1.0
HANDSHAKE_TIMEOUT_S = 30.0

NO_JOB = Refusal("it runs no job; join a node of `actorcomm run`, or one whose tree has ranks")
NO_ACTORS = Refusal("it serves no actors; start it with `actorcomm node`")


class Gate:
    """Serves on the running loop until `close`, and outlives any job.

    Every inquiry gets the `answer`. A job sets `on_trunk`, and a mesh `on_line`. A caller that is
    silent for `timeout` seconds is cut off.
    """

    def __init__(
        self, keys: Keys, listener: socket.socket, timeout: float, say: Callable[[str], None]
    ) -> None:
        self.address = address_of(listener)
        self.own_answer = Searching(secrets.token_hex(12))  # until the node has found its job
        self.answer: Answer = NO_JOB
        self.on_trunk: Callable[[Line], None] | None = None
        self.on_line: Callable[[Line], None] | None = None
        self._timeout, self._say, self._has_warned = timeout, say, False
        self._loop = asyncio.get_running_loop()
        self._lines: dict[bytes, Line] = {}
        self._dismissed: set[bytes] = set()  # ZeroMQ cannot hang up on one caller.
        self._context: wire.Context = zmq.Context()
        self._doorkeeper = Doorkeeper(self._context, keys)
        self._socket = trunk.open_end(self._context, zmq.ROUTER, timeout)
        self._socket.router_mandatory = True
        self._socket.handshake_ivl = int(HANDSHAKE_TIMEOUT_S * 1000)
        keys.secure_as_node(self._socket)
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        self._pump = Pump(self._socket, self._read)
        self._pump.watch(events, self._hear_event)
        self._pause = LONGEST_PAUSE_S
        self._timer = self._loop.call_later(self._pause, self._probe_again)
        listener.setblocking(False)
        self._socket.use_fd = listener.detach()
        self._socket.bind(f"tcp://{self.address}")

    def close(self) -> None:
        if not self._context.closed:
            self._timer.cancel()
            self._pump.close()
            self._doorkeeper.close()
            self._context.destroy(linger=0)
            for line in list(self._lines.values()):
                line.lose(silence(self._timeout))

    def _read(self) -> None:
        caller, data = self._pump.receive_from()
        if (line := self._lines.get(caller)) is not None:
            line.on_frame(data)
        elif caller not in self._dismissed:
            try:
                message = wire.decode(data, Inquiry | Knock | Visit)
            except ValueError as error:
                self._dismiss(caller, Refusal(f"it sent what is {error}"))
            else:
                self._hear(caller, message)

    def _hear(self, caller: bytes, message: Inquiry | Knock | Visit) -> None:
        taker = self.on_trunk if isinstance(message, Visit) else self.on_line
        if message.version != PROTOCOL_VERSION:
            reason = (
                f"the caller speaks version {message.version} of the protocol and the node "
                f"version {PROTOCOL_VERSION}; install the same actorcomm on every host"
            )
            self._say(f"turned away a node: {reason}")
            self._dismiss(caller, Refusal(reason))
        elif isinstance(message, Inquiry):
            self._pump.send_to(caller, wire.encode(self.answer))
        elif taker is None:
            self._dismiss(caller, NO_JOB if isinstance(message, Visit) else NO_ACTORS)
        else:
            line = self._lines[caller] = _AcceptedLine(self, caller)
            taker(line)

    def _dismiss(self, caller: bytes, refusal: Refusal) -> None:
        self._pump.send_to(caller, wire.encode(refusal))  # It will hang up.
        self._dismissed.add(caller)

    def _hear_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_DISCONNECTED:
            self._timer.cancel()
            self._pause = SHORTEST_PAUSE_S  # The socket itself learns of the end a moment later.
            self._timer = self._loop.call_later(self._pause, self._probe_again)
        elif value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC and not self._has_warned:
            self._has_warned = True
            self._say(f"turned away a node that has another secret; {SECRET_REMEDY}")

    def _probe_again(self) -> None:
        self._pause = min(2 * self._pause, LONGEST_PAUSE_S)
        self._timer = self._loop.call_later(self._pause, self._probe_again)
        self._probe()

    def _probe(self) -> None:
        """ZeroMQ says that a connection has ended, but only a send tells which."""
        callers = {*self._lines, *self._dismissed}
        if gone := [each for each in callers if not self._pump.send_to(each, trunk.PROBE)]:
            self._pump.drain()  # their last words
        for caller in gone:
            if (line := self._lines.get(caller)) is not None:
                line.lose(silence(self._timeout))
            self._dismissed.discard(caller)


class _AcceptedLine(Line):
    def __init__(self, gate: Gate, caller: bytes) -> None:
        super().__init__()
        self._gate, self._caller = gate, caller

    def send(self, frame: bytes | memoryview) -> None:
        self._gate._pump.send_to(self._caller, frame)

    def close(self) -> None:
        """The caller hangs up on a `Refusal`, a `Bye`, or a `Verdict` against the line."""
        if self._gate._lines.pop(self._caller, None) is not None:
            self._gate._dismissed.add(self._caller)
