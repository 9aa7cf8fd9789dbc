"""What an operator can learn of a node's ranks, and ask of them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from actorcomm.cluster.dumps import fetch_dump
from actorcomm.errors import InvalidArgument
from actorcomm.node.readings import STALE_S, Readings
from actorcomm.protocol import events, messages, orders
from actorcomm.protocol.failures import describe_exit
from actorcomm.protocol.messages import Member

POLL_S = 0.02

State = Literal["starting", "running", "busy", "left", "ended", "failed"]


@dataclass(slots=True, eq=False)
class Entry:
    """The newest process in a rank's place."""

    member: Member
    pid: int
    hello: messages.Hello | None = None  # of its last connect()
    has_left: bool = False
    has_state: bool = False
    code: int | None = None
    is_behind: bool = False  # It has let a deadline pass, and has not been heard from since.
    heard_at: float | None = None
    readings: Readings = field(default_factory=Readings)

    @property
    def is_connected(self) -> bool:
        return self.hello is not None and not self.has_left and self.code is None

    @property
    def state(self) -> State:
        if self.code is not None:
            return "ended" if self.code == 0 else "failed"
        if self.is_connected:
            return "busy" if self.is_behind or (self.heard_s or 0) > STALE_S else "running"
        return "left" if self.has_left else "starting"

    @property
    def heard_s(self) -> float | None:
        """How long ago, while it is connected."""
        is_known = self.heard_at is not None and self.is_connected
        return time.monotonic() - (self.heard_at or 0) if is_known else None

    def why_unreachable(self) -> str:
        if self.code is not None:
            return describe_exit(self.code)
        return "has left connect()" if self.has_left else "has not called connect() yet"


class Roster:
    def __init__(
        self,
        send: Callable[[Member, messages.ToRank], None],
        report: Callable[[events.Event], None],
    ) -> None:
        self.entries: dict[int, Entry] = {}
        self._send, self._report = send, report
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}

    def note_start(self, member: Member, pid: int) -> None:
        self.entries[member.rank] = Entry(member, pid)

    def note_exit(self, member: Member, code: int) -> None:
        if entry := self._entry(member):
            entry.code = code

    def note_message(self, member: Member, message: messages.ToNode) -> None:
        if entry := self._entry(member):
            entry.is_behind, entry.heard_at = False, time.monotonic()
            if isinstance(message, messages.Reading):
                entry.readings.add(message)
            elif isinstance(message, messages.Hello):
                entry.hello, entry.has_left, entry.has_state = message, False, False
                entry.readings = Readings()
            elif isinstance(message, messages.Stateful):
                entry.has_state = True
            elif isinstance(message, messages.Leave):
                entry.has_left = True

    def can_drain(self, member: Member) -> bool:
        """Whether it has been through a sync with state, and so may be expected at another."""
        entry = self._entry(member)
        return entry is not None and entry.is_connected and entry.has_state

    def settle(self, answer: messages.Finding | orders.Ruling) -> None:
        if (awaited := self._awaited.get(answer.call)) is not None and not awaited.done():
            awaited.set_result(answer)

    async def probe(
        self, entry: Entry, verb: messages.Verb, title: str, path: str, timeout: float
    ) -> Any:
        """Raises TimeoutError, and does so at once for a rank that still owes an answer."""
        _require_connection(entry)
        if entry.is_behind:
            raise TimeoutError
        call = next(self._numbers)
        self._send(entry.member, messages.Probe(call, verb, title, path))
        try:
            finding: messages.Finding = await self._await(call, timeout)
        except TimeoutError:
            entry.is_behind = True
            raise
        if finding.refusal is not None:
            raise InvalidArgument(finding.refusal)
        return finding.value

    async def dump(self, entry: Entry) -> list[str]:
        source = None if entry.hello is None else entry.hello.dumps
        return await fetch_dump(entry.pid, *source) if source and entry.is_connected else []

    async def replace(self, entry: Entry, timeout: float) -> Entry:
        """The coordinator decides, since it knows the whole job. Raises TimeoutError."""
        rank, call = entry.member.rank, next(self._numbers)
        self._report(events.Recall(call, entry.member))
        async with asyncio.timeout(timeout):
            ruling: orders.Ruling = await self._await(call, timeout)
            if ruling.objection is not None:
                raise InvalidArgument(f"rank {rank} would not be replaced: {ruling.objection}")
            await _until(lambda: self.entries[rank] is not entry)
        return self.entries[rank]

    async def drain(self, entry: Entry, timeout: float) -> None:
        """Raises TimeoutError."""
        _require_connection(entry)
        self._send(entry.member, messages.Drain())
        async with asyncio.timeout(timeout):
            await _until(lambda: not entry.is_connected)
        if not entry.has_left:
            raise InvalidArgument(f"rank {entry.member.rank} {entry.why_unreachable()} instead")

    def _entry(self, member: Member) -> Entry | None:
        entry = self.entries.get(member.rank)
        return entry if entry is not None and entry.member == member else None

    async def _await(self, call: int, timeout: float) -> Any:
        with contextlib.ExitStack() as stack:
            answer = self._awaited[call] = asyncio.get_running_loop().create_future()
            stack.callback(self._awaited.pop, call)
            return await asyncio.wait_for(answer, timeout)


def _require_connection(entry: Entry) -> None:
    if not entry.is_connected:
        raise InvalidArgument(f"rank {entry.member.rank} {entry.why_unreachable()}")


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_S)
