"""Makes the payload connections between ranks, which open no network sockets themselves.

The nodes connect and prove the secret, and the broker passes each rank its end. So a node has one
payload port, and a dial does not wait for the other rank.
"""

import asyncio
import contextlib
import errno
import itertools
import logging
import os
import socket
import ssl
from collections.abc import Mapping

from actorcomm.cluster.secret import Keys
from actorcomm.errors import ActorcommError
from actorcomm.node.handshake import Claim, Handshake, Refused, Verdict
from actorcomm.node.porch import Porch
from actorcomm.node.relay import Relay
from actorcomm.node.stream import Stream
from actorcomm.node.tls import Tls, TlsStream
from actorcomm.transports.broker import OUT_OF_DESCRIPTORS, Broker
from actorcomm.transports.depot import FULL, End, Key

DIAL_TIMEOUT_S = 30.0
CONNECT_TIMEOUT_S = 5.0  # for one attempt, so that a host's other addresses get their turn
FIRST_RETRY_S, LAST_RETRY_S = 0.005, 0.5
KEEPALIVE_S = 60  # A firewall or a NAT forgets an idle connection, and then drops its packets.

_KEEP_IDLE: int = getattr(socket, "TCP_KEEPALIVE", 0) or socket.TCP_KEEPIDLE  # macOS's, Linux's
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_NO_ANSWER = "no answer; it may be frozen, or at its limit of open files"

log = logging.getLogger("actorcomm")


class Patchbay:
    """Lives on the node's loop. It takes over `listener`, a listening TCP socket."""

    def __init__(
        self, keys: Keys, job_id: str, broker: Broker, listener: socket.socket, tls: bool
    ) -> None:
        try:
            self._handshake = Handshake(keys.payload_key, job_id, Tls() if tls else None)
        except ActorcommError:
            listener.close()
            raise
        self._broker = broker
        self._relay = Relay() if tls else None
        self._own_node: int | None = None
        self._addresses: dict[int, tuple[str, int]] = {}
        self._dials: set[asyncio.Task[object]] = set()
        self._porch = Porch(listener, self._greet)
        broker.dialer = self._dial

    def set_directory(self, own_node: int, addresses: Mapping[int, tuple[str, int]]) -> None:
        """Say where each node's payload port is, this one's too. Dials under way follow it."""
        self._own_node, self._addresses = own_node, dict(addresses)

    def close(self) -> None:
        """Return at once. With TLS, what ranks have written leaves before the process exits."""
        self._broker.dialer = None
        self._porch.close()
        for dial in self._dials:
            dial.cancel()
        if self._relay is not None:
            self._relay.close()

    async def wait_closed(self) -> None:
        """Wait for those bytes after `close`, where the process may end without joining threads."""
        if self._relay is not None:
            await self._relay.wait_closed()

    async def _dial(self, key: Key, label: str, node: int, tcp: bool) -> socket.socket:
        claim, task = Claim(node, key, label), asyncio.current_task()
        assert task is not None
        self._dials.add(task)
        try:
            return await self._connect(claim) if tcp else self._pair(claim)
        except OSError as error:  # Any other has been retried.
            raise ActorcommError(f"{self._cannot_reach(node)}: {OUT_OF_DESCRIPTORS}") from error
        except Refused as refusal:
            raise ActorcommError(f"{self._cannot_reach(node)}: {refusal}") from None
        finally:
            self._dials.remove(task)

    def _pair(self, claim: Claim) -> socket.socket:
        if claim.node != self._own_node:
            raise Refused(f"this is node {self._own_node}, and other nodes are reached by TCP")
        if self._broker.depot.is_full:
            raise Refused(FULL)
        near, far = socket.socketpair()
        self._broker.depot.put(claim.key, End(far, claim.label))
        return near

    async def _connect(self, claim: Claim) -> socket.socket:
        cause, pause = _NO_ANSWER, FIRST_RETRY_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                for attempt in itertools.count():
                    try:
                        return await self._attempt(claim, attempt)
                    except ssl.SSLError as error:
                        remedy = "Check for a proxy or a firewall that alters traffic."
                        raise Refused(f"TLS failed ({error}). {remedy}") from None
                    except OSError as error:
                        if error.errno in _NO_DESCRIPTORS:
                            raise
                        cause = _describe(error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LAST_RETRY_S)
        raise ActorcommError(
            f"{self._cannot_reach(claim.node)} within {DIAL_TIMEOUT_S:g} s ({cause}). That node "
            "must advertise an address that this host can reach (--advertise), and the firewall "
            "must let its ports through (choose them with --ports)."
        )

    async def _attempt(self, claim: Claim, attempt: int) -> socket.socket:
        if claim.node not in self._addresses:
            raise ConnectionError("its address is not known")
        loop = asyncio.get_running_loop()
        host, port = self._addresses[claim.node]
        try:
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise Refused("that is not a host's name. Correct that node's --advertise.") from None
        family, _, _, _, address = found[attempt % len(found)]
        with socket.socket(family) as connection:
            connection.setblocking(False)
            _tune(connection)
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await loop.sock_connect(connection, address)
            # No limit of its own: to give up on a handshake and retry could queue two ends.
            is_local = claim.node == self._own_node
            return self._end_of(await self._handshake.dial(connection, claim, is_local=is_local))

    async def _greet(self, connection: socket.socket) -> None:
        try:
            _tune(connection)
            stream, claim = await self._handshake.answer(connection, self._judge)
        except (OSError, Refused):
            return  # A stranger must not fill the log, and a true peer reports its own error.
        try:
            self._broker.depot.put(claim.key, End(self._end_of(stream), claim.label))
        except OSError:
            log.warning("closed a payload connection: %s", OUT_OF_DESCRIPTORS)

    def _end_of(self, stream: Stream) -> socket.socket:
        if self._relay is not None and isinstance(stream, TlsStream):
            return self._relay.carry(stream)
        return stream.detach()

    def _judge(self, claim: Claim) -> Verdict:
        if claim.node != self._own_node:
            return Verdict.WRONG_NODE
        return Verdict.FULL if self._broker.depot.is_full else Verdict.WELCOME

    def _cannot_reach(self, node: int) -> str:
        if node not in self._addresses:
            return f"cannot connect to node {node}"
        host, port = self._addresses[node]
        return f"cannot connect to node {node} at {f'[{host}]' if ':' in host else host}:{port}"


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, _KEEP_IDLE, KEEPALIVE_S)


def _describe(error: OSError) -> str:
    if error.errno is not None and error.errno > 0:
        return os.strerror(error.errno)
    return str(error) or "no answer"
