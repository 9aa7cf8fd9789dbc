"""Brokers and patchbays on loopback, and what a rank does with them."""

import asyncio
import contextlib
import gc
import inspect
import os
import socket

import actorcomm
from actorcomm.cluster.secret import Keys
from actorcomm.node.patchbay import Patchbay
from actorcomm.transports.broker import Broker, BrokerClient

GREETING_BYTES = 53
PATIENCE_S = 20


class Node:
    def __init__(self, host="127.0.0.1", secret="the secret", job="job", tls=False, port=0):
        self.name = os.urandom(8).hex()
        self.broker = Broker(self.name, b"token")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        self.address = listener.getsockname()[:2]
        try:
            self.patchbay = Patchbay(Keys(secret), job, self.broker, listener, tls)
        except BaseException:
            self.broker.close()
            raise
        self.closed = False

    def client(self, session=0, view=1):
        return BrokerClient(self.name, b"token", session, view)

    def close(self):
        if not self.closed:
            self.closed = True
            self.patchbay.close()
            self.broker.close()


class Site(contextlib.AsyncExitStack):
    """Closes all that a test has made."""

    def node(self, **options):
        node = Node(**options)
        self.push_async_callback(node.patchbay.wait_closed)
        self.push_async_callback(asyncio.sleep, 0.001)  # Cancelled tasks close their sockets.
        self.callback(node.close)
        return node

    def pair(self, second=None, **options):
        """Nodes 0 and 1, where `second` has the options in which node 1 differs."""
        nodes = self.node(**options), self.node(**options | (second or {}))
        for number, node in enumerate(nodes):
            node.patchbay.set_directory(number, {0: nodes[0].address, 1: nodes[1].address})
        return nodes

    async def result(self, request):
        with request:
            await readable(request)
            end, label = request.result()
        return self.enter_context(end), label

    async def link(self, dialer, listener, node=1, tcp=True, **view):
        near, _ = await self.result(dialer.client(**view).dial("name", "label", node, tcp))
        far, _ = await self.result(listener.client(**view).accept("name"))
        return near, far

    async def connect(self, address):
        connection = self.enter_context(socket.socket())
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, address)
        return connection

    async def server(self, serve):
        """Run `serve(reader, writer)` for each connection to the address that is returned."""
        tasks = []

        async def run(reader, writer):
            tasks.append(asyncio.current_task())
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                await serve(reader, writer)

        async def stop():
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks)
            await asyncio.sleep(0)

        server = await asyncio.start_server(run, "127.0.0.1", 0)
        self.push_async_callback(stop)
        return server.sockets[0].getsockname()

    async def recorder(self, address, flip=-1):
        """A proxy's address, and what has passed through it towards `address` and back.

        It alters the byte that is number `flip` on the way there.
        """
        forth, back = bytearray(), bytearray()

        async def serve(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*address)
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    copy(reader, far_writer, forth, flip), copy(far_reader, writer, back)
                )

        return await self.server(serve), forth, back


async def copy(reader, writer, record, flip=-1):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            start = len(record)
            record += data
            if start <= flip < len(record):
                record[flip] ^= 1
            if not writer.is_closing():
                writer.write(record[start:])


async def readable(source):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source.fileno(), ready.set)
    try:
        await asyncio.wait_for(ready.wait(), PATIENCE_S)
    finally:
        loop.remove_reader(source.fileno())


async def send(end, data):
    await asyncio.wait_for(asyncio.get_running_loop().sock_sendall(end, data), PATIENCE_S)


async def receive(end, nbytes=1 << 40):
    """That many bytes, or all until the other side hangs up."""
    data, loop = bytearray(), asyncio.get_running_loop()
    async with asyncio.timeout(PATIENCE_S):
        with contextlib.suppress(ConnectionResetError):
            while len(data) < nbytes:
                if not (part := await loop.sock_recv(end, min(nbytes - len(data), 1 << 20))):
                    break
                data += part
    return bytes(data)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.002)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def on_uvloop(test):
    """Run a test on the kind of loop that a node has, with a `Site` as its first argument."""

    async def main(**arguments):
        loop, errors = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: errors.append(context))
        async with Site() as site:
            await test(site, **arguments)
        gc.collect(1)  # A task reports an exception when it is collected.
        assert errors == []

    def wrapper(**arguments):
        actorcomm.run(main(**arguments))

    parameters = list(inspect.signature(test).parameters.values())[1:]
    wrapper.__signature__, wrapper.__name__ = inspect.Signature(parameters), test.__name__
    return wrapper
