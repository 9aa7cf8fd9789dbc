"""Our actors, in this process and in a node."""

import asyncio
import contextlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from actorcomm.actors import Actor, Child, Ref, Supervisor
from actorcomm.cli.bench.actors.work import Adder, Driver, free_port, server
from actorcomm.cluster.attachment import attach
from actorcomm.cluster.secret import SECRET_VARIABLE

PAUSE_S = 0.001
MESSAGES_PER_PAUSE = 2

_TREE = """
[node]
listen = "{address}"

[[supervisor.children]]
name = "actor"
actor = "{actor}"
"""


class OurAdder(Adder, Actor[int]):
    pass


class Sluggard(Actor[bytes]):
    """Counts the messages that come in order, each of which begins with its number."""

    count = 0

    async def handle(self, message: bytes) -> int:
        if message:
            self.count += int.from_bytes(message[:8]) == self.count
            if self.count % MESSAGES_PER_PAUSE == 0:
                await asyncio.sleep(PAUSE_S)
        return self.count


@contextlib.asynccontextmanager
async def start(kind: type[Actor[Any]], is_remote: bool) -> AsyncIterator[tuple[Ref[Any], int]]:
    """Yields the actor, and the pid of its process."""
    if not is_remote:
        async with Supervisor([Child("actor", kind)]) as supervisor:
            yield supervisor["actor"], os.getpid()
        return
    os.environ.setdefault(SECRET_VARIABLE, secrets.token_hex())
    address = f"127.0.0.1:{(port := free_port())}"
    with tempfile.TemporaryDirectory(prefix="actorcomm-") as folder:
        tree = Path(folder, "tree.toml")
        tree.write_text(_TREE.format(address=address, actor=f"{__name__}:{kind.__name__}"))
        with server(["-m", "actorcomm", "node", str(tree)], port) as pid:
            async with attach(address) as node:
                yield node["actor"], pid


@contextlib.asynccontextmanager
async def _drive(is_remote: bool) -> AsyncIterator[Driver]:
    async with start(OurAdder, is_remote) as (ref, _):
        yield Driver(ref.call, ref.cast)


local, remote = partial(_drive, False), partial(_drive, True)
