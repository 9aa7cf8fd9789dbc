"""TLS 1.3 with a throwaway certificate. Trust comes from the secret, whose proof covers it."""

import asyncio
import datetime
import socket
import ssl

from actorcomm.errors import Unavailable, install_command
from actorcomm.node.stream import Stream
from actorcomm.syscalls import memfd_create

CHUNK_BYTES = 256 << 10


class Tls:
    """A node's identity, for as long as it runs."""

    def __init__(self) -> None:
        self.certificate, identity = _make_identity()
        self._server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.num_tickets = 0
        # OpenSSL wants a path, and the key must not touch a disk.
        with open(memfd_create("actorcomm-tls"), "wb") as file:
            file.write(identity)
            file.flush()
            self._server.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._client.check_hostname = False
        self._client.verify_mode = ssl.CERT_NONE
        self._server.minimum_version = self._client.minimum_version = ssl.TLSVersion.TLSv1_3

    async def start(self, connection: socket.socket, *, server_side: bool) -> "TlsStream":
        stream = TlsStream(connection, self._server if server_side else self._client, server_side)
        await stream.shake_hands()
        return stream


class TlsStream(Stream):
    """One task may send while another receives, and it may move to another loop between calls.

    OpenSSL works on memory and never sees the socket end, so each direction can end by itself,
    which asyncio's TLS does not allow. A cut-off stream looks to a rank like a peer that died.
    """

    def __init__(
        self, connection: socket.socket, context: ssl.SSLContext, server_side: bool
    ) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)

    @property
    def peer_certificate(self) -> bytes:
        return self._tls.getpeercert(binary_form=True) or b""

    async def shake_hands(self) -> None:
        while True:
            try:
                # A step takes a millisecond, and a view change brings hundreds to the node's loop.
                await asyncio.to_thread(self._tls.do_handshake)
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionError("it hung up during the TLS handshake") from None
            else:
                await self._flush()
                return

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def receive_some(self, limit: int) -> bytes:
        parts: list[bytes] = []
        while limit:
            try:
                part = self._tls.read(limit)
            except ssl.SSLWantReadError:
                if parts or not await self._fill():
                    break
            else:
                if not part:
                    break
                parts.append(part)
                limit -= len(part)
        return b"".join(parts)

    async def _flush(self) -> None:
        await super().send(self._outgoing.read())

    async def _fill(self) -> bool:
        data = await asyncio.get_running_loop().sock_recv(self.connection, CHUNK_BYTES)
        self._incoming.write(data)
        return bool(data)


def _make_identity() -> tuple[bytes, bytes]:
    """A self-signed certificate as DER, and both it and its key as PEM."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:
        raise Unavailable(f"--tls needs cryptography; run {install_command('tls')}") from error
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "actorcomm")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Nobody checks the dates, so the hosts' clocks do not matter.
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem, der = serialization.Encoding.PEM, serialization.Encoding.DER
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(der), certificate.public_bytes(pem) + private
