"""The listening end of the trunks between nodes."""

import asyncio
import secrets
import socket
from collections.abc import Callable

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from actorcomm.cluster import trunk, wire
from actorcomm.cluster.listeners import address_of
from actorcomm.cluster.secret import SECRET_REMEDY, Keys
from actorcomm.cluster.switchboard import Doorkeeper
from actorcomm.protocol.events import Event, Lost
from actorcomm.protocol.joining import Answer, Inquiry, Refusal, Searching
from actorcomm.protocol.messages import PROTOCOL_VERSION, Message

SHORTEST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 1.0


class Gate:
    """Gives every inquiry its `answer`. On the founder, it also passes on what nodes report.

    A caller is known by the bytes that ZeroMQ gives its connection. Its last event is `Lost`.
    """

    def __init__(
        self,
        context: zmq.asyncio.Context,
        keys: Keys,
        listener: socket.socket,
        node_timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self.address = address_of(listener)
        self.own_answer = Searching(secrets.token_hex(12))
        self.answer: Answer = self.own_answer
        self.on_event: Callable[[bytes, Event], None] | None = None
        self._say = say
        self._callers: set[bytes] = set()
        self._doorkeeper = Doorkeeper(context, keys)
        self._socket = trunk.open_end(context, zmq.ROUTER, node_timeout)
        self._socket.router_mandatory = True
        keys.secure_as_node(self._socket)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        )
        listener.setblocking(False)
        self._socket.use_fd = listener.detach()
        self._socket.bind(f"tcp://{self.address}")

    async def listen(self) -> None:
        while True:
            caller, data, *_ = await self._socket.recv_multipart()
            try:
                message = wire.decode(data, Inquiry | Event)
            except ValueError as error:
                self.send(caller, Refusal(f"it sent what is {error}"))  # It will hang up.
            else:
                self._hear(caller, message)
            await asyncio.sleep(0)  # A message that is ready at once does not yield.

    async def watch(self) -> None:
        """Find broken trunks. ZeroMQ says that one has ended, but only a send tells which."""
        pause, has_warned = LONGEST_PAUSE_S, False
        while True:
            await self._monitor.poll(int(pause * 1000))
            pause = min(2 * pause, LONGEST_PAUSE_S)
            while await self._monitor.poll(0):
                event = parse_monitor_message(await self._monitor.recv_multipart())
                pause = SHORTEST_PAUSE_S  # The socket itself learns of the end a moment later.
                if event["value"] == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC and not has_warned:
                    has_warned = True
                    self._say(f"turned away a node that has another secret; {SECRET_REMEDY}")
            self._probe()
            await asyncio.sleep(SHORTEST_PAUSE_S)

    def send(self, caller: bytes, message: Message) -> None:
        """If the trunk has broken, `watch` is about to say so."""
        self._send(caller, wire.encode(message))

    async def await_hang_ups(self, timeout: float) -> None:
        """A node hangs up on its last order, which closing first could cut off."""
        deadline = asyncio.get_running_loop().time() + timeout
        while self._callers and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
            self._probe()

    def close(self) -> None:
        trunk.close_end(self._socket, self._monitor)
        self._doorkeeper.close()

    def _hear(self, caller: bytes, message: Inquiry | Event) -> None:
        if not isinstance(message, Inquiry):
            if self.on_event is not None:
                self._callers.add(caller)
                self.on_event(caller, message)
        elif message.version == PROTOCOL_VERSION:
            self.send(caller, self.answer)
        else:
            reason = (
                f"the joining node speaks version {message.version} of the protocol and the job "
                f"version {PROTOCOL_VERSION}; install the same actorcomm on every host"
            )
            self._say(f"turned away a node: {reason}")
            self.send(caller, Refusal(reason))

    def _probe(self) -> None:
        for caller in [each for each in self._callers if not self._send(each, trunk.PROBE)]:
            self._callers.remove(caller)
            assert self.on_event is not None
            self.on_event(caller, Lost())

    def _send(self, caller: bytes, data: bytes) -> bool:
        try:
            wire.send_now(self._socket, caller, data)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True
