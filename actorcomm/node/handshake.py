"""How two nodes prove the secret to each other, at the start of a payload connection.

    listener -> dialer   greeting: version, whether it has TLS, a nonce
    dialer -> listener   greeting: version, whether to use TLS now, a nonce
                         (the TLS handshake, if so; the rest goes inside it)
    dialer -> listener   claim: node, session, view, name, label; and a proof
    listener -> dialer   verdict, and a proof

A proof is an HMAC of the sender's role, the job's id, the listener's certificate and all that went
before. The dialer's comes first, so a stranger who connects gets nothing to guess the secret from.
Every part has a fixed size, so no payload is read, and a claim is decoded only once it is proved.
"""

import enum
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

from actorcomm.node.stream import Stream
from actorcomm.node.tls import Tls
from actorcomm.transports.broker_client import MAX_NAME_BYTES
from actorcomm.transports.depot import FULL, Key

_VERSION = b"actorcomm payload 1\n"
_NONCE_BYTES = _PROOF_BYTES = 32
_GREETING = struct.Struct(f"!{len(_VERSION)}s?{_NONCE_BYTES}s")
_CLAIM = struct.Struct(f"!qqq{MAX_NAME_BYTES + 1}p{MAX_NAME_BYTES + 1}p")
_WRONG_SECRET = (
    "it has another secret or belongs to another job, or something in between altered the "
    "connection. Give every host the same ACTORCOMM_SECRET or secret file."
)


class Refused(Exception):
    """The connection cannot be made, and another attempt would change nothing."""


class Verdict(enum.IntEnum):
    WELCOME = 0
    STRANGER = 1
    WRONG_NODE = 2
    FULL = 3


class Claim(NamedTuple):
    """Where the dialer wants the other end to be queued."""

    node: int
    key: Key
    label: str

    def encode(self) -> bytes:
        session, view, name = self.key
        return _CLAIM.pack(self.node, session, view, name.encode(), self.label.encode())

    @classmethod
    def decode(cls, data: bytes) -> "Claim":
        node, session, view, name, label = _CLAIM.unpack(data)
        return cls(node, Key(session, view, name.decode()), label.decode())


@dataclass(frozen=True, slots=True)
class Handshake:
    """Both roles raise OSError where another attempt may succeed, and otherwise `Refused`."""

    key: bytes = field(repr=False)
    job_id: str
    tls: Tls | None

    async def dial(self, connection: socket.socket, claim: Claim, *, is_local: bool) -> Stream:
        stream = Stream(connection)
        theirs, has_tls = await read_greeting(stream)
        if has_tls != (self.tls is not None):
            which = (
                "with TLS, and this node without" if has_tls else "without TLS, unlike this node"
            )
            raise Refused(f"it runs {which}. Give --tls to every node or to none.")
        ours, request, certificate = _greeting(has_tls and not is_local), claim.encode(), b""
        await stream.send(ours)
        if self.tls is not None and not is_local:
            stream = await self.tls.start(connection, server_side=False)
            certificate = stream.peer_certificate
        history = [theirs, ours, certificate, request]
        await stream.send(request + self._proof("dialer", history))
        reply = await stream.receive(1 + _PROOF_BYTES)
        verdict, proof = reply[:1], reply[1:]
        if not hmac.compare_digest(proof, self._proof("listener", [*history, verdict])):
            raise Refused(_WRONG_SECRET)
        if verdict[0] == Verdict.WRONG_NODE:  # Or it has not yet learned its number.
            raise ConnectionError("another node of this job answers there")
        if verdict[0] != Verdict.WELCOME:
            raise Refused(FULL)
        return stream

    async def answer(
        self, connection: socket.socket, judge: Callable[[Claim], Verdict]
    ) -> tuple[Stream, Claim]:
        stream, ours, certificate = Stream(connection), _greeting(self.tls is not None), b""
        await stream.send(ours)
        theirs, wants_tls = await read_greeting(stream)
        if self.tls is not None and wants_tls:
            stream = await self.tls.start(connection, server_side=True)
            certificate = self.tls.certificate
        data = await stream.receive(_CLAIM.size + _PROOF_BYTES)
        request, proof = data[: _CLAIM.size], data[_CLAIM.size :]
        history = [ours, theirs, certificate, request]
        if not hmac.compare_digest(proof, self._proof("dialer", history)):
            await stream.send(bytes([Verdict.STRANGER]) + bytes(_PROOF_BYTES))
            raise Refused(_WRONG_SECRET)
        claim = Claim.decode(request)
        verdict = judge(claim)
        reply = bytes([verdict])
        await stream.send(reply + self._proof("listener", [*history, reply]))
        if verdict is not Verdict.WELCOME:
            raise Refused(verdict.name)
        return stream, claim

    def _proof(self, role: str, history: list[bytes]) -> bytes:
        return hmac.digest(self.key, msgpack.packb([role, self.job_id, *history]), "sha256")


def _greeting(tls: bool) -> bytes:
    return _GREETING.pack(_VERSION, tls, secrets.token_bytes(_NONCE_BYTES))


async def read_greeting(stream: Stream) -> tuple[bytes, bool]:
    greeting = await stream.receive(_GREETING.size)
    version, tls, _ = _GREETING.unpack(greeting)
    if version != _VERSION:
        raise Refused(
            "what answers there is not the payload port of this version of actorcomm. Install one "
            "version on every host, and check that node's --advertise and --ports."
        )
    return greeting, tls
