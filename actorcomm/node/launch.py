"""A node whose tree is one group of ranks, as `actorcomm run` starts it."""

import asyncio
import resource
import signal
import socket
from collections.abc import Sequence
from functools import partial

from actorcomm.actors import Child, Reason, Supervisor, run
from actorcomm.cluster.listeners import listen_for_nodes
from actorcomm.cluster.secret import find_secret
from actorcomm.errors import ActorDied, InvalidArgument
from actorcomm.node.actor import Node
from actorcomm.node.console import Console
from actorcomm.node.options import NodeOptions
from actorcomm.node.process import Starter, spawn_rank
from actorcomm.protocol.events import Interrupted
from actorcomm.protocol.orders import End

DESCRIPTORS_PER_RANK = 16
AMPLE_DESCRIPTORS = 65_536


def run_node(options: NodeOptions) -> int:
    """Run supervised ranks until this node's part in the job ends, and return its exit code."""
    console, secret, listener = Console(), find_secret(), None
    if options.listen is not None:
        listener = listen_for_nodes(options.listen, options.ports, console.say)
    stopped_by = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        stopped_by.append(signal.SIGHUP)
    start = partial(spawn_rank, options, console)
    return serve(options, secret, listener, console, start, stopped_by)


def serve(
    options: NodeOptions,
    secret: str,
    listener: socket.socket | None,
    console: Console,
    start: Starter,
    stopped_by: Sequence[int],
) -> int:
    """The life of any node, however it comes by its ranks."""
    _allow_descriptors(descriptors_for(options.ranks))
    node = {"options": options, "secret": secret, "listener": listener, "console": console}
    end, interruption = run(_supervise(node | {"start": start}, stopped_by))
    console.drain(patient=interruption is None)
    for line in end.last_words:
        console.say(line)
    if interruption is not None:
        return 128 + interruption
    if end.last_words:
        console.drain(patient=True)
    return end.code


async def _supervise(node: dict[str, object], stopped_by: Sequence[int]) -> tuple[End, int | None]:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[End | Reason] = loop.create_future()
    received: list[int] = []
    kwargs = node | {"name": "node", "on_end": ended.set_result}
    supervisor = Supervisor([Child("node", Node, kwargs=kwargs, restart="temporary")])

    def interrupt(number: int) -> None:
        received.append(number)
        supervisor["node"].cast(Interrupted(number))

    async with supervisor:
        for number in stopped_by:
            loop.add_signal_handler(number, interrupt, int(number))
        end = await ended
    if isinstance(end, str):
        raise ActorDied("node", end, delivered=True)
    if isinstance(end, BaseException):
        raise end
    return end, received[0] if received else None


def descriptors_for(ranks: int) -> int:
    return 256 + DESCRIPTORS_PER_RANK * ranks


def _allow_descriptors(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise InvalidArgument(
            f"this many ranks need {needed} open files; raise ulimit -n from {hard}"
        )
    # Ranks inherit this, and need a descriptor for each shared buffer of each peer.
    wanted = max(needed, AMPLE_DESCRIPTORS if hard < 0 else min(hard, AMPLE_DESCRIPTORS))
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
