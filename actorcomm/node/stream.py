"""A TCP connection between two nodes, before a rank gets it."""

import asyncio
import socket


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.connection, data)

    async def receive(self, nbytes: int) -> bytes:
        """Exactly this much. What follows stays in the socket."""
        data = b""
        while len(data) < nbytes:
            part = await asyncio.get_running_loop().sock_recv(self.connection, nbytes - len(data))
            if not part:
                raise ConnectionError("it hung up during the handshake")
            data += part
        return data
