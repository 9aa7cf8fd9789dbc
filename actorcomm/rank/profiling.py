"""A rank's part in a trace: it records while its node says so, and asks for that in `profile()`."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import Any

from actorcomm.cluster.uplink import NodeUplink, Uplink
from actorcomm.comm.operation import Operation
from actorcomm.errors import CallTimeout, InvalidArgument
from actorcomm.protocol.messages import Profile, Tracing
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.ring import Ring

Perform = Callable[[str, Callable[[], Coroutine[Any, Any, Any]]], Operation[Any]]


class Profiler:
    """On the rank's loop."""

    def __init__(self, uplink: Uplink, meter: Meter, timeout: float) -> None:
        self._uplink, self._meter, self._timeout = uplink, meter, timeout
        self._ring_path: str | None = None
        self._answers: asyncio.Queue[Tracing] = asyncio.Queue()
        self._is_on = False
        self._own_desk: Any = None  # in a job of one, which has no node
        uplink.on_tracing = self._hear

    async def ask(self, request: Profile) -> None:
        if request.is_on and self._is_on:
            raise InvalidArgument("profile() is open already; leave that block first")
        self._is_on = request.is_on
        try:
            self._send(request)
            answer = await asyncio.wait_for(self._answers.get(), self._timeout)
            if answer.refusal is not None:
                raise InvalidArgument(answer.refusal)
        except TimeoutError:
            raise CallTimeout(f"the node did not answer profile() in {self._timeout:g} s") from None
        except InvalidArgument:
            self._is_on = False
            raise

    async def close(self) -> None:
        if self._own_desk is not None:
            self._own_desk.tracer.drop(self._uplink.member)
            await self._own_desk.close()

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
        if news.ring != self._ring_path:
            self._ring_path, self._meter.ring = news.ring, None
            with contextlib.suppress(FileNotFoundError):  # The node has closed it, and will say so.
                self._meter.ring = Ring(news.ring) if news.ring else None
        if news.is_answer:
            self._answers.put_nowait(news)


class Profiling:
    """What `comm.profile()` returns."""

    def __init__(self, profiler: Profiler, perform: Perform, path: object, is_writer: bool) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InvalidArgument(f'path must name a file, such as "trace.json"; got {path!r}')
        self._profiler, self._perform, self._name = profiler, perform, os.fsdecode(path)
        self._path = os.path.abspath(self._name) if is_writer else None

    def __enter__(self) -> None:
        self._ask(True, self._path).wait()

    async def __aenter__(self) -> None:
        await self._ask(True, self._path)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if (leaving := self._leave(error)) is not None:
            leaving.wait()

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if (leaving := self._leave(error)) is not None:
            await leaving

    def _leave(self, error: object) -> Operation[Any] | None:
        """After an error the others may be waiting for this rank, so it waits for no file."""
        leaving = self._ask(False, self._path if error is None else None)
        return leaving if error is None else None

    def _ask(self, is_on: bool, path: str | None) -> Operation[Any]:
        return self._perform(
            "profile()", lambda: self._profiler.ask(Profile(self._name, is_on, path))
        )
