"""A node from start to end, on its own loop: its port, its signals, and why it exits.

The tree has another thread. So whatever its actors do, this loop serves the job, the other nodes
and the operator.
"""

import asyncio
import contextlib
import signal
import socket
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from actorcomm.actors import Child, Supervisor
from actorcomm.cluster.addresses import LOOPBACK, is_wildcard
from actorcomm.cluster.beacon import open_beacon
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.listeners import address_of
from actorcomm.cluster.mesh import Mesh
from actorcomm.cluster.names import ADMIN
from actorcomm.cluster.secret import Keys
from actorcomm.errors import StartFailed, SupervisorGaveUp
from actorcomm.node.admin import Admin
from actorcomm.node.console import Console
from actorcomm.node.job import JobRunner
from actorcomm.node.options import NodeOptions
from actorcomm.node.tree_thread import MeshFromTree, TopEnded, TreeThread
from actorcomm.protocol.failures import name_signal
from actorcomm.protocol.joining import Address, Refusal
from actorcomm.protocol.orders import FAILED, End

ADMIN_RESTARTS_PER_SECOND = 1000  # Its crashes must not cost the node its life.


@dataclass(frozen=True, slots=True)
class Setup:
    name: str
    options: NodeOptions
    secret: str
    listener: socket.socket
    console: Console

    @property
    def address_from_here(self) -> Address:
        bound = address_of(self.listener)
        return bound._replace(host=LOOPBACK) if is_wildcard(bound.host) else bound


class Life:
    def __init__(self, setup: Setup, top: Supervisor, job: JobRunner | None) -> None:
        self.tree = TreeThread(top)
        self.signals: list[int] = []
        self._setup, self._job = setup, job
        self._ending, self._killing = asyncio.Event(), asyncio.Event()
        self._ends_with_job = False
        self._crash: BaseException | None = None  # of the job's control

    async def live(self, stopped_by: Sequence[int]) -> End:
        loop = asyncio.get_running_loop()
        for number in stopped_by:
            loop.add_signal_handler(number, self._interrupt, int(number))
        async with contextlib.AsyncExitStack() as stack:
            await self._open(stack)
            self.tree.start(on_end=self._ending.set)
            await self._ending.wait()
            if self._job is not None:
                self._job.stopping_with = self._job.stopping_with or int(signal.SIGTERM)
            obstacle = await self._stop()
        if self._crash is not None:
            raise self._crash
        return self._sum_up(obstacle)

    async def _open(self, stack: contextlib.AsyncExitStack) -> None:
        setup, options, say = self._setup, self._setup.options, self._setup.console.say
        keys, address = Keys(setup.secret), setup.address_from_here
        gate = Gate(keys, setup.listener, options.line_timeout, setup.console.warn)
        stack.callback(gate.close)
        mesh = Mesh(setup.name, keys, gate, options.join, options.line_timeout, setup.console.warn)
        stack.push_async_callback(mesh.close)
        stack.enter_context(open_beacon(setup.secret, address))
        if self._job is not None:
            gate.answer = Refusal("it has no --listen, so no node can join its job there")
            self._job.open(keys, gate, self._end_with_job)
            stack.push_async_callback(self._job.traces.close)
        known = {"name": setup.name, "address": str(gate.address), "nodes": mesh.nodes, "say": say}
        admin = Child("admin", Admin, kwargs=known | {"tree": self.tree, "job": self._job})
        services = Supervisor([admin], max_restarts=ADMIN_RESTARTS_PER_SECOND, period=1.0)
        await stack.enter_async_context(services)
        mesh.serve(self.tree.top, {ADMIN: services["admin"]})
        self.tree.top._nodes = MeshFromTree(mesh)
        if options.listen is not None:
            say(f"listening at {gate.address}")

    def _interrupt(self, number: int) -> None:
        self.signals.append(number)
        if self._job is not None:
            self._job.stopping_with = self.signals[0]
        (self._ending if len(self.signals) == 1 else self._killing).set()

    def _end_with_job(self, crash: BaseException | None) -> None:
        self._ends_with_job, self._crash = True, crash
        self._ending.set()

    async def _stop(self) -> str | None:
        """Returns what kept the tree from stopping by itself, if anything did."""

        async def in_order() -> str | None:
            obstacle = await self.tree.stop()
            if self._job is not None:
                await self._job.close(kill=False)
            return obstacle

        stopping = asyncio.create_task(in_order())
        killing = asyncio.create_task(self._killing.wait())
        killing.add_done_callback(lambda _: stopping.cancel())
        await asyncio.wait([stopping])
        killing.cancel()
        if not stopping.cancelled():
            return stopping.result()
        self.tree.kill()
        if self._job is not None:
            await self._job.close(kill=True)
        return None

    def _sum_up(self, obstacle: str | None) -> End:
        job, ended = self._job, self.tree.ended
        end = (job and job.end) or End(0)
        failure = ended.exception() if ended.done() else None
        words = (*end.last_words, *_explain(failure), *filter(None, [obstacle]))
        if self.signals:
            had_job = self._ends_with_job or (job is not None and job.was_cut_short)
            is_clean = ended.done() and failure is None and ended.result() and not had_job
            is_success = is_clean and self.signals == [signal.SIGTERM]
            notice = f"this node was stopped by {name_signal(self.signals[0])}"
            return End(0 if is_success else 128 + self.signals[0], words or (notice,))
        if failure is not None or obstacle is not None:
            return End((self._ends_with_job and end.code) or FAILED, words)
        return End(end.code, words)


def _explain(failure: BaseException | None) -> list[str]:
    if not isinstance(failure, StartFailed | SupervisorGaveUp | TopEnded):
        return [] if failure is None else ["".join(traceback.format_exception(failure)).rstrip()]
    cause: BaseException | None = failure
    while isinstance(cause, StartFailed):  # A failed start, unlike a crash, has not been logged.
        cause = cause.__cause__
    is_news = isinstance(failure, StartFailed) and cause is not None
    trace = ["".join(traceback.format_exception(cause)).rstrip()] if is_news else []
    return [*trace, f"this node has failed: {failure}"]
