"""A TCP connection between two nodes, while it is in a node's hands."""

import asyncio
import socket


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.connection, data)

    async def receive_some(self, limit: int) -> bytes:
        """Empty only at the end of the stream."""
        return await asyncio.get_running_loop().sock_recv(self.connection, limit)

    async def receive(self, nbytes: int) -> bytes:
        """Exactly this much, and nothing of what follows."""
        data = b""
        while len(data) < nbytes:
            if not (part := await self.receive_some(nbytes - len(data))):
                raise ConnectionError("it hung up during the handshake")
            data += part
        return data

    def detach(self) -> socket.socket:
        """Take the descriptor out of the socket, which its owner is about to close."""
        old = self.connection
        new = socket.socket(old.family, old.type, 0, old.detach())
        new.setblocking(False)
        return new
