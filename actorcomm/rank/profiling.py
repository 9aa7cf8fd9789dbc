"""A rank's part in a trace: it records while its node says so, and asks for that in `profile()`."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from actorcomm.cluster.uplink import NodeUplink, Uplink
from actorcomm.comm.operation import Operation
from actorcomm.errors import CallTimeout, Disconnected, InvalidArgument
from actorcomm.protocol.messages import Profile, Tracing
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.ring import Ring

Perform = Callable[[str, Callable[[], Coroutine[Any, Any, Any]]], Operation[Any]]

SHORTEST_WAIT_S = 30.0  # The node may wait for other ranks, and then for other nodes.

log = logging.getLogger("actorcomm")


class Profiler:
    """On the rank's loop."""

    def __init__(self, uplink: Uplink, meter: Meter, timeout: float) -> None:
        self._uplink, self._meter, self._timeout = uplink, meter, max(timeout, SHORTEST_WAIT_S)
        self._ring_address: str | None = None
        self._answers: asyncio.Queue[Tracing | None] = asyncio.Queue()
        self._is_closed = False
        self._turn, self._numbers = asyncio.Lock(), itertools.count()
        self._open: tuple[object, str] | None = None  # the block, and the nodes' name for it
        self._own_desk: Any = None  # in a job of one, which has no node
        uplink.on_tracing = self._hear

    async def enter(self, block: object, name: str, path: str | None) -> None:
        async with self._turn:
            if self._open is not None:
                raise InvalidArgument("profile() is open already; leave that block first")
            # In a loop, some ranks are in the next block while the leader still ends this one.
            self._open = block, (name := f"{next(self._numbers)} {name}")
            try:
                await self._ask(Profile(name, True, path))
            except InvalidArgument:
                self._open = None
                raise

    async def leave(self, block: object, path: str | None) -> None:
        async with self._turn:
            if self._open is not None and self._open[0] is block:
                name, self._open = self._open[1], None
                await self._ask(Profile(name, False, path))

    async def close(self) -> None:
        """The rank has left the job, as it may have by draining, so its node answers no more."""
        self._is_closed = True
        self._answers.put_nowait(None)
        if self._own_desk is not None:
            self._own_desk.tracer.drop(self._uplink.member)
            await self._own_desk.close()

    async def _ask(self, request: Profile) -> None:
        self._answers = asyncio.Queue()  # without one that came too late
        if self._is_closed:
            self._answers.put_nowait(None)
        else:
            self._send(request)
        try:
            answer = await asyncio.wait_for(self._answers.get(), self._timeout)
        except TimeoutError:
            raise CallTimeout(f"the node did not answer profile() in {self._timeout:g} s") from None
        if answer is None:
            raise Disconnected("profile() cannot start: this rank has left the job")
        if answer.refusal is not None:
            raise InvalidArgument(answer.refusal)

    def _send(self, request: Profile) -> None:
        uplink = self._uplink
        if isinstance(uplink, NodeUplink):
            uplink.send(request)
            return
        if type(uplink) is not Uplink:
            raise InvalidArgument("profile() needs real ranks, and these are simulated")
        if self._own_desk is None:
            from actorcomm.node.trace_desk import TraceDesk  # No other rank needs a node's code.

            self._own_desk = TraceDesk()
            self._own_desk.tracer.attend(uplink.member, os.getpid(), self._hear)
        self._own_desk.hear(uplink.member, request)

    def _hear(self, news: Tracing) -> None:
        if news.ring != self._ring_address:
            self._ring_address, self._meter.ring = news.ring, None
            try:
                self._meter.ring = Ring(news.ring) if news.ring else None
            except FileNotFoundError:
                pass  # The node has closed it, and will say so.
            except OSError as error:
                log.warning("this rank will be missing from the trace: %s", error)
        if news.is_answer:
            self._answers.put_nowait(news)


class Profiling:
    """What `comm.profile()` returns, for `with` or `async with`."""

    def __init__(self, profiler: Profiler, perform: Perform, path: object, is_writer: bool) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InvalidArgument(f'path must name a file, such as "trace.json"; got {path!r}')
        self._profiler, self._perform, self._name = profiler, perform, os.fsdecode(path)
        self._path = os.path.abspath(self._name) if is_writer else None
        if not (self._name + (self._path or "")).isprintable():
            raise InvalidArgument(f"the trace's path must be printable text; got {path!r}")

    def __enter__(self) -> None:
        try:
            self._enter().wait()
        except BaseException as error:  # After Ctrl-C it is entered all the same.
            self._leave(error)
            raise

    async def __aenter__(self) -> None:
        try:
            await self._enter()
        except BaseException as error:
            self._leave(error)
            raise

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if (leaving := self._leave(error)) is not None:
            with contextlib.suppress(Disconnected):  # To leave the job is to leave the trace.
                leaving.wait()

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if (leaving := self._leave(error)) is not None:
            with contextlib.suppress(Disconnected):
                await leaving

    def _leave(self, error: object) -> Operation[Any] | None:
        """After an error the others may be waiting for this rank, so it waits for no file."""
        path = self._path if error is None else None
        leaving = self._perform("profile()", partial(self._profiler.leave, self, path))
        return leaving if error is None else None

    def _enter(self) -> Operation[Any]:
        work = partial(self._profiler.enter, self, self._name, self._path)
        return self._perform("profile()", work)
