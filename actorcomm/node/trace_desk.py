"""Writes traces of the whole job, for `--trace` and for the ranks' `profile()`."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from actorcomm.actors import Ref
from actorcomm.cluster.attachment import attach
from actorcomm.cluster.names import ADMIN
from actorcomm.errors import ActorcommError, InvalidArgument
from actorcomm.node.tracer import Tracer
from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Member, Profile
from actorcomm.telemetry.clocks import Clock
from actorcomm.telemetry.trace import Batch, TraceFile

PAUSE_S = 0.2
CALL_S = 5.0
STRAGGLERS_S = 10.0  # for the other ranks to leave profile(), once the leader has

Peers = Callable[[], Mapping[int, Address]]  # the job's other nodes, by number
Fetch = Callable[[bool], Awaitable[Batch]]  # It takes whether this is the last call.

log = logging.getLogger("actorcomm")


class TraceDesk:
    def __init__(
        self, secret: str = "", peers: Peers = dict, say: Callable[[str], None] = log.warning
    ) -> None:
        self.tracer = Tracer()
        self._secret, self._peers, self._say = secret, peers, say
        self._writers: dict[str | None, _Writer] = {}  # by profile; None traces all the time

    def open(self, path: str, profile: str | None = None) -> None:
        """Raises `InvalidArgument` if the file cannot be made."""
        if profile not in self._writers:
            file = TraceFile(path, self._say)
            writer = self._writers[profile] = _Writer(self, file, profile)
            writer.task.add_done_callback(lambda _: self._writers.pop(profile))

    def hear(self, member: Member, request: Profile) -> None:
        tracer, refusal = self.tracer, None
        if request.is_on and request.path is not None:
            try:
                self.open(request.path, request.name)
            except InvalidArgument as error:
                refusal = str(error)
        tracer.set_profile(member, request.name if request.is_on and not refusal else None)
        if request.is_on or request.path is None or request.name not in self._writers:
            tracer.tell(member, is_answer=True, refusal=refusal)
            return
        writer = self._writers[request.name]
        writer.end_within(STRAGGLERS_S)
        writer.task.add_done_callback(lambda _: tracer.tell(member, is_answer=True))

    def note(self, text: str) -> None:
        """One of the node's notices, which the whole job gets."""
        for writer in self._writers.values():
            writer.notices.append((time.monotonic(), text))

    def look_now(self) -> None:
        """The job has another node."""
        for writer in self._writers.values():
            writer.stirred.set()

    async def close(self) -> None:
        for writer in (writers := list(self._writers.values())):
            writer.end_within(0)
        await asyncio.gather(*(writer.task for writer in writers))


class _Writer:
    """It follows each node on a task of its own, so that a lost one holds up no other."""

    def __init__(self, desk: TraceDesk, file: TraceFile, profile: str | None) -> None:
        self.notices: list[tuple[float, str]] = []
        self.stirred, self._ending = asyncio.Event(), asyncio.Event()
        self._desk, self._file, self._profile = desk, file, profile
        self._token, self._deadline = secrets.token_hex(8), math.inf
        self._left_here_at = math.inf  # when this node's ranks had left the profile
        self._seen_empty_at: dict[int, float] = {}  # when each peer last had no rank in it
        self._writing = asyncio.Lock()
        desk.tracer.serve(self._token, profile is None)
        self.task = asyncio.create_task(self._run())

    def end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self.stirred.set()

    async def _run(self) -> None:
        tasks: dict[int | None, asyncio.Task[None]] = {}
        tasks[None] = asyncio.create_task(self._follow(None, self._fetch_own))
        try:
            while time.monotonic() < self._deadline:
                for node, address in self._desk._peers().items():
                    if node not in tasks or tasks[node].done():
                        self._seen_empty_at.setdefault(node, -math.inf)
                        tasks[node] = asyncio.create_task(self._follow_peer(node, address))
                if self._profile is not None and self._have_all_left():
                    break
                await _until(self.stirred, PAUSE_S)
                self.stirred.clear()
            self._ending.set()
            await asyncio.gather(*tasks.values())
        finally:
            self._file.close()

    def _have_all_left(self) -> bool:
        """An older look at a peer may be from before its ranks entered."""
        here = self._left_here_at
        return here < math.inf and all(at >= here for at in self._seen_empty_at.values())

    async def _fetch_own(self, is_last: bool) -> Batch:
        return self._desk.tracer.serve(self._token, self._profile is None, is_last)

    async def _follow_peer(self, node: int, address: Address) -> None:
        async def fetch(admin: Ref[Any], is_last: bool) -> Batch:
            request = {"verb": "trace", "reader": (self._token, self._profile is None, is_last)}
            return msgspec.convert(await admin.call(request, timeout=CALL_S), Batch)

        with contextlib.suppress(ActorcommError):  # It has left, or is tried again.
            async with attach(str(address), timeout=CALL_S, secret=self._desk._secret) as peer:
                await self._follow(node, partial(fetch, peer[ADMIN]))
        self._seen_empty_at[node] = math.inf

    async def _follow(self, node: int | None, fetch: Fetch) -> None:
        clock, batches, is_last, has_all = Clock(), list[Batch](), False, False
        try:
            while not is_last:
                # A node may hang up after the last call, so the one before fetches the rest.
                is_last, has_all = has_all, self._ending.is_set() and clock.is_known
                asked, batch = time.monotonic(), await fetch(is_last)
                clock.compare(asked, batch.began, batch.ended, time.monotonic())
                batches.append(batch)
                is_empty = self._profile not in batch.profiles
                if node is not None:
                    self._seen_empty_at[node] = asked if is_empty else -math.inf
                elif is_empty:
                    self._left_here_at = min(self._left_here_at, asked)
                if self._profile is not None and self._have_all_left():
                    self.stirred.set()
                if clock.is_known:  # Until then, the calls follow each other at once.
                    await self._write(batches, None if node is None else clock)
                    await _until(self._ending, PAUSE_S)
        finally:
            if batches or node is None:
                await self._write(batches, None if node is None else clock)

    async def _write(self, batches: list[Batch], clock: Clock | None) -> None:
        """This node's own need no `clock`."""
        if clock is not None:
            clock.settle()
        to_own = float if clock is None else clock.to_own
        chunks, notices = [chunk for each in batches for chunk in each.chunks], self.notices
        batches.clear()
        self.notices = []
        if chunks or notices:
            async with self._writing:
                await asyncio.to_thread(self._file.write, chunks, to_own, notices)


async def _until(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
