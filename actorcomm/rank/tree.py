"""The supervision tree inside a rank, and the thread that it runs on."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from actorcomm.actors import Child, LoopThread, Ref, Supervisor, Worker, call_until_answered
from actorcomm.actors.platform import this_thread
from actorcomm.cluster.heartbeat import Heartbeat, StallClock
from actorcomm.cluster.uplink import NodeUplink, Uplink
from actorcomm.comm.actor import CommunicatorActor, Submitted
from actorcomm.comm.channel import Channel
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.sequencer import Wiring
from actorcomm.comm.standing import Standing
from actorcomm.compression.actor import Compressor
from actorcomm.errors import Disconnected, Evicted, NoQuorum, StartFailed
from actorcomm.optim.actor import Optimizer
from actorcomm.protocol.messages import Leave, Terms, ToNode, Welcome
from actorcomm.rank import last_words
from actorcomm.rank.errands import Errands
from actorcomm.rank.gauges import Gauges
from actorcomm.rank.holdings import Holdings
from actorcomm.rank.outreach import Outreach
from actorcomm.rank.probes import Probes
from actorcomm.rank.profiling import Profiler
from actorcomm.rank.section import Section
from actorcomm.rank.venue import Venue
from actorcomm.telemetry.meter import Meter
from actorcomm.transports.fabric import Fabrics
from actorcomm.transports.library import LibraryChoice


@dataclass(frozen=True, slots=True)
class Settings:
    terms: Terms
    failure_timeout: float
    op_timeout: float
    section: Section


class RankTree:
    """Joins the job, runs our four actors and the user's until told to leave, and leaves.

    `engine`, `gauges`, `profiler`, `supervisor` and `welcome` exist once `joined` is done.
    """

    engine: Engine
    gauges: Gauges
    profiler: Profiler
    supervisor: Supervisor
    welcome: Welcome
    is_supervised: bool  # by a node of ours, under which a job can outlive this rank

    def __init__(self, venue: Venue, settings: Settings) -> None:
        self._venue, self._settings = venue, settings
        self._library = LibraryChoice(settings.terms.transport, venue.open_library)
        self.holdings = Holdings(settings.terms.transport)
        self.meter = Meter(this_thread.platform.now)
        self.errands = Errands(settings.op_timeout)
        self._communicator: Ref[Any] | None = None
        self._leaving, self._interrupted = asyncio.Event(), asyncio.Event()
        self._cause: BaseException | None = None
        self._is_out = False  # of the job
        self._asked: set[Operation[Any]] = set()
        self._thread = LoopThread("actorcomm")
        self.joined: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.joined.set_running_or_notify_cancel()
        self.left = self._thread.submit(self._live())

    def ask(self, actor: str, message: object) -> Operation[Any]:
        """Call one of the actors from any thread, through any restarts."""
        name = f"a message to the {actor}"
        return self.perform(name, lambda: call_until_answered(self.supervisor[actor], message))

    def perform(self, name: str, work: Callable[[], Coroutine[Any, Any, Any]]) -> Operation[Any]:
        """Run it on the rank's loop, from any thread."""
        operation: Operation[Any] = Operation(name)
        operation._seen = True

        def answer(call: concurrent.futures.Future[Any]) -> None:
            self._asked.discard(operation)
            if not call.cancelled():
                error = call.exception()
                operation._finish(None if error else call.result(), error)

        self._asked.add(operation)
        if self._is_out or self.left.done():
            self._fail_asked()
        else:
            self._thread.submit(work()).add_done_callback(answer)
        return operation

    def leave(self, cause: BaseException | None) -> None:
        """Begin to leave, from any thread: at once with a cause, or else when the queue is empty.

        `left` is done when peers no longer need this rank, and its errands have ended.
        """
        self._on_loop(self._begin_leaving, cause)

    def stop(self) -> None:
        self._thread.stop()
        self._fail_asked()

    def forsake(self, error: Disconnected) -> None:
        """In a forked child: never wake the loop, whose descriptor is the parent's too."""
        self._communicator = None
        self._is_out = True
        self.engine.forsake(error)

    def _fail_asked(self) -> None:
        while self._asked:
            self._asked.pop()._finish(error=Disconnected("this rank has left the job"))

    def _on_loop(self, action: Any, *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so the rank has left.
            self._thread.loop.call_soon_threadsafe(action, *args)

    def _begin_leaving(self, cause: BaseException | None) -> None:
        if isinstance(cause, KeyboardInterrupt | asyncio.CancelledError):
            self._interrupted.set()
        newest = None if self._communicator is None else self.engine.newest()  # None while joining
        if cause is None and newest and newest._on_done(lambda: self.leave(None)):
            return
        if not self._leaving.is_set():
            self._cause = cause
            self._leaving.set()

    async def _live(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                uplink = self._venue.open_uplink()
                stack.callback(uplink.close)
                settings = self._settings
                is_ours = isinstance(uplink, NodeUplink)
                self.is_supervised = is_ours and settings.terms.transport != "mpi"
                self.profiler = Profiler(uplink, self.meter, settings.op_timeout)
                stack.push_async_callback(self.profiler.close)
                self.welcome = await uplink.join(settings.terms, settings.failure_timeout)
                workers = {name: Worker(f"actorcomm {name}") for name in _WORKING_ACTORS}
                stack.callback(_stop_all, workers.values())
                group_workers: dict[Channel, Worker] = {}
                stack.callback(_stop_all, group_workers.values())
                tree = self._build(uplink, workers, group_workers)
                stack.callback(self.engine.post.close, Disconnected("this rank has left the job"))
                if (lodging := settings.section.lodging) is not None:
                    stack.push_async_callback(Outreach(tree, lodging).close)
                try:
                    self.supervisor = await stack.enter_async_context(tree)
                except StartFailed as error:  # one of the user's
                    self._cause = error
                    await self._leave(uplink, workers["communicator"])
                    raise
                uplink.on_probe = Probes(tree, uplink).take
                self._communicator = self.supervisor["communicator"]
                stack.callback(asyncio.create_task(self._leave_if_given_up()).cancel)
                self.joined.set_result(None)
                await self._leaving.wait()
                await self._leave(uplink, workers["communicator"])
        except Exception as error:
            if self.joined.done():
                raise
            self.joined.set_exception(error)
        self._is_out = True
        await self._finish_errands()

    async def _finish_errands(self) -> None:
        """After leaving, so that no peer waits for this rank's disk."""
        ends = self.errands.wait_for_all(), self._interrupted.wait()
        tasks = [asyncio.ensure_future(end) for end in ends]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        self.errands.warn_of_uncollected()

    def _build(
        self, uplink: Uplink, workers: dict[str, Worker], group_workers: dict[Channel, Worker]
    ) -> Supervisor:
        def tell_node(message: ToNode) -> None:
            self._on_loop(uplink.send, message)

        terms, session, members = self._settings.terms, self.welcome.session, self.welcome.members
        open_transport = partial(self._venue.open_transport, session, terms.transport)
        fabrics = Fabrics(self._library, tell_node)
        wake, meter = self._wake_communicator, self.meter
        wiring = Wiring(open_transport, wake, tell_node, self.leave, fabrics, meter)
        standing = Standing(uplink.member, members, terms.on_failure == "shrink", tell_node)
        open_courier = partial(self._venue.open_courier, session, terms.transport)
        self.engine = engine = Engine(standing, wiring, open_courier, self._settings.op_timeout)
        clock = StallClock(self._settings.op_timeout)
        # These arguments and the holdings are the supervisor's store: all that must outlive an
        # actor is in them. Models are held weakly, so that one goes when its trainer does.
        stores: list[tuple[str, Any, dict[str, Any]]] = [
            ("compressor", Compressor, {"meter": meter}),
            ("optimizer", Optimizer, {"models": WeakValueDictionary()}),
            ("communicator", CommunicatorActor, {"engine": engine, "group_workers": group_workers}),
        ]
        children = [
            Child(name, actor, kwargs={**store, "worker": workers[name]})
            for name, actor, store in stores
        ]
        watched = {"uplink": uplink, "clock": clock, "observe": engine.observe_waits}
        report = uplink.send if isinstance(uplink, NodeUplink) else None
        self.gauges = Gauges(engine, self.holdings, lambda: self.supervisor, report)
        watched["on_tick"] = self.gauges.tick
        children.append(Child("heartbeat", Heartbeat, kwargs=watched))
        section = self._settings.section
        limits = {key: section.choose(key) for key in ("strategy", "max_restarts", "period")}
        return Supervisor([*children, *section.children], **limits)

    def _wake_communicator(self, queue: object) -> None:
        if self._communicator is not None:
            self._communicator.cast(Submitted(queue))

    async def _leave_if_given_up(self) -> None:
        try:
            await self.supervisor.wait()
        except Exception as error:
            self._begin_leaving(error)

    async def _leave(self, uplink: Uplink, worker: Worker) -> None:
        engine = self.engine
        engine.withdraw()
        progress = await worker.run(engine.report)
        standing = engine.standing
        view = 0 if standing.view is None else standing.view.number
        cause = None if self._cause is None else last_words.describe(self._cause)
        await uplink.leave(
            Leave(view, progress, standing.last_used_view, cause, last_words.trace(self._cause)),
            self._settings.op_timeout,
        )
        why = "" if cause is None else f" after {cause}"
        closed = Disconnected(
            f"this rank has left the job{why}. Operations need an open connect()."
        )
        if cause is not None:  # A note outlives copying, and a codec's error is shown nowhere else.
            closed.add_note(f"It began with:\n{last_words.trace(self._cause).rstrip()}")
        closed = self._cause if isinstance(self._cause, NoQuorum | Evicted) else closed
        engine.post.close(closed)
        await worker.run(engine.close, closed)


_WORKING_ACTORS = ("compressor", "optimizer", "communicator")


def _stop_all(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.stop()
