"""Nodes for tests, in this process or in their own, and an actor that does as it is told.

As a program it is such a node: `nodes.py NAME PORT TIMEOUT`. It ends when its stdin closes.
"""

import asyncio
import contextlib
import ctypes
import dataclasses
import socket
import sys
from pathlib import Path

import psutil

import actorcomm as ac
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.listeners import listen_for_nodes
from actorcomm.cluster.mesh import Mesh
from actorcomm.cluster.secret import Keys
from actorcomm.protocol.joining import Address

SECRET = "the right secret"
KEYS = Keys(SECRET)
PATIENCE_S = 30  # Only a failing test waits this long.
ROOT = Path(__file__).parents[2]


@ac.message
@dataclasses.dataclass(frozen=True)
class Do:
    verb: str
    args: tuple


def do(verb, *args):
    return Do(verb, args)


class Probe(ac.Actor):
    """Runs the method that a `Do` names. Keeps any other message, and answers with it."""

    trap_exits = True

    def __init__(self):
        self.kept, self.replies, self.go = [], [], asyncio.Event()

    async def handle(self, message):
        if not isinstance(message, Do):
            self.kept.append(message)
            return message
        result = getattr(self, message.verb)(*message.args)
        return await result if asyncio.iscoroutine(result) else result

    def crash(self):
        raise KeyError("as asked")

    def refuse(self, reason):
        raise ac.Refuse(reason, "as asked")

    def unfit(self):
        return {1, 2}

    def put_off(self):
        self.replies.append(self.defer())

    def answer(self, value):
        self.replies.pop(0).send(value)

    def anonymous(self):
        return self.spawn_link(Probe())

    def last_words(self, to, count):
        for number in range(count):
            to.cast(number)
        self.crash()

    def tie(self, ref):
        self.link(ref)

    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    def memory(self):
        return psutil.Process().memory_info().rss

    async def stall(self, *ballast):
        await self.go.wait()

    async def dawdle(self, ballast):
        await asyncio.sleep(0.004)

    async def relay(self, names, message):
        """Call the first, which calls the second, and so on."""
        try:
            onward = do("relay", names[1:], message) if names[1:] else message
            ref = self.lookup(names[0]) if isinstance(names[0], str) else names[0]
            return await ref.call(onward)
        except ac.CallCycle as cycle:
            return cycle.names


def children():
    pool = ac.Child("pool", ac.Supervisor, kwargs={"children": [ac.Child("worker", Probe)]})
    return [ac.Child("x", Probe), ac.Child("y", Probe), pool]


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (outcome := condition()):
            await asyncio.sleep(0.002)
    return outcome


async def death(work):
    try:
        await work
    except ac.ActorDied as error:
        return error.reason, error.delivered
    raise AssertionError("the call was answered")


class Node(contextlib.AsyncExitStack):
    async def start(self, name, peers=(), port=0, timeout=PATIENCE_S, keys=KEYS, services=None):
        self.said = []
        listener = listen_for_nodes(Address("127.0.0.1", port), None, print)
        self.gate = Gate(keys, listener, timeout, self.said.append)
        self.callback(self.gate.close)
        self.address = self.gate.address
        self.mesh = Mesh(name, keys, self.gate, peers, timeout, self.said.append)
        self.push_async_callback(self.mesh.close)
        self.top = ac.Supervisor(children(), max_restarts=100)
        self.mesh.serve(self.top, services or {})
        await self.enter_async_context(self.top)
        return self

    def actor(self, name="x"):
        return self.top[name].find().actor

    def ref(self, name):
        return self.actor().lookup(name)


class Site(contextlib.AsyncExitStack):
    async def node(self, name, *peers, **options):
        node = await self.enter_async_context(Node())
        return await node.start(name, [getattr(p, "address", p) for p in peers], **options)

    async def pair(self):
        b = await self.node("b")
        a = await self.node("a", b)
        await until(lambda: a.mesh.nodes() and b.mesh.nodes())
        return a, b

    async def process(self, name, port=0, timeout=PATIENCE_S):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-W", "error", __file__, name, str(port), str(timeout)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.push_async_callback(_end, process)
        process.address = Address("127.0.0.1", int(await process.stdout.readline()))
        return process

    async def attach(self, node, **options):
        options = {"secret": SECRET, "timeout": PATIENCE_S} | options
        return await self.enter_async_context(ac.attach(str(node.address), **options))

    def nobody(self):
        """An address at which nothing listens, until a node of this test does."""
        held = self.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return Address(*held.getsockname())


async def _end(process):
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    process.stdin.close()
    await process.wait()


async def _main(name, port, timeout):
    async with Node() as node:
        await node.start(name, port=int(port), timeout=float(timeout))
        print(node.address.port, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    ac.run(_main(*sys.argv[1:]))
