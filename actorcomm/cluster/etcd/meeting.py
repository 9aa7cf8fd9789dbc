"""How a node finds the leader of its job through etcd, or finds that there is no job."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from actorcomm.cluster.addresses import look_up
from actorcomm.cluster.etcd.register import Reading, Record, Register
from actorcomm.cluster.search import (
    FIRST_NOTICE_S,
    LONGEST_PAUSE_S,
    SHORTEST_PAUSE_S,
    calling,
    inquire,
)
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.trunks import is_closed
from actorcomm.errors import Disconnected
from actorcomm.protocol.arbitration import CHECK_S
from actorcomm.protocol.epochs import Seat
from actorcomm.protocol.joining import Address, Invitation, Redirect

DOUBT_S = 4 * CHECK_S  # in which a living job would have put its record right

T = TypeVar("T")


class Leader(NamedTuple):
    listed: str  # its host in the record, which may be a name
    address: Address
    invitation: Invitation


class Vacancy(NamedTuple):
    remains: Reading | None  # of a dead job


class Meeting:
    """A job counts as dead if its nodes are certainly gone, and none objects to a doubt.

    No lease could say so, since a job goes on while it cannot reach etcd. `expects_job` makes
    this node doubt a missing record too, as it does by itself once etcd has been away.
    """

    def __init__(
        self,
        register: Register,
        keys: Keys,
        say: Callable[[str], None],
        timeout: float,
        expects_job: bool,
    ) -> None:
        self._register, self._keys, self._say = register, keys, say
        self._expects_job, self._loop = expects_job, asyncio.get_running_loop()
        self._trouble, self._said = "etcd did not answer", set[str]()
        self._began, self._timeout = self._loop.time(), timeout
        self._unchanged: tuple[Reading | None, float] | None = None  # what it read, and since when
        self._doubted: str | None = None  # a job

    async def find(self) -> Leader | Vacancy:
        return await self._repeat(self._look)

    async def claim(self, vacancy: Vacancy, record: Record) -> bool:
        """Enter a new job. False if another node was quicker."""

        async def once() -> bool:
            if await self._register.swap(vacancy.remains, record):
                return True
            reading = await self._register.read()  # An earlier try may have got through.
            return reading is not None and reading.record.job == record.job

        return await self._repeat(once)

    async def _repeat(self, attempt: Callable[[], Awaitable[T | None]]) -> T:
        pause = SHORTEST_PAUSE_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self._began + self._timeout):
                while True:
                    try:
                        if (outcome := await attempt()) is not None:
                            return outcome
                    except Disconnected as error:
                        self._expects_job, self._unchanged = True, None
                        self._note(str(error))
                    await asyncio.sleep(pause)
                    pause = min(1.5 * pause, LONGEST_PAUSE_S)
        raise Disconnected(
            f"found no job at {self._register.url} in {self._timeout:g} s (--join-timeout): "
            f"{self._trouble}"
        )

    async def _look(self) -> Leader | Vacancy | None:
        if (reading := await self._register.read()) is not None:
            self._expects_job = True
            return await self._visit(reading)
        if not self._expects_job or self._has_lasted(None):
            return Vacancy(None)
        self._note(f"it has no record, which a running job would restore in {DOUBT_S:g} s")
        return None

    async def _visit(self, reading: Reading) -> Leader | Vacancy | None:
        record = reading.record
        has_lasted = self._has_lasted(reading)
        for seat in record.epoch.seats:
            self._trouble = self._about(seat, "does not answer")  # if the time runs out here
            if isinstance(found := await self._call(record.job, seat.address), Leader):
                return found
            if found is not None:
                self._note(self._about(seat, found))
                return None
        if record.doubt:
            self._trouble = f"its nodes are gone, but it takes {DOUBT_S:g} s to be sure"
            return Vacancy(reading) if has_lasted else None
        if self._doubted == record.job:
            self._note(
                f"the job is running, but {record.epoch.seats[0].address} is closed to this host; "
                "check any firewall, or give that node --advertise"
            )
        else:
            self._note(f"its nodes are gone, so a new job may begin in {DOUBT_S:g} s", at_once=True)
        if await self._register.swap(
            reading, Record(record.job, record.epoch, secrets.token_hex(8))
        ):
            self._doubted = record.job
        return None

    async def _call(self, job: str, gate: Address) -> Leader | str | None:
        """None if the job certainly has no node there, and else why it did not let this one in."""
        try:
            peers = [Address(ip, gate.port) for ip in await look_up(gate.host)]
        except OSError as error:
            return f"has a name that is not known ({error.strerror})"
        trouble = None
        for peer in peers:
            try:
                with calling(self._keys, peer) as line:
                    answer = await inquire(line)
            except (Disconnected, TimeoutError):
                trouble = trouble if await is_closed(peer) else "does not answer"
                continue
            if isinstance(answer, Invitation) and answer.job == job:
                return Leader(gate.host, peer, answer)
            return "does not lead the job yet" if isinstance(answer, Redirect) else None
        return trouble

    def _about(self, seat: Seat, trouble: str) -> str:
        return (
            f"node {seat.node} at {seat.address} {trouble}. If that job is dead, delete "
            f"{self._register.url.key} in etcd, or give this one another name"
        )

    def _has_lasted(self, reading: Reading | None) -> bool:
        if self._unchanged is None or self._unchanged[0] != reading:
            self._unchanged = reading, self._loop.time()
        return self._loop.time() - self._unchanged[1] >= DOUBT_S

    def _note(self, trouble: str, at_once: bool = False) -> None:
        self._trouble = trouble
        is_time = at_once or self._loop.time() - self._began >= FIRST_NOTICE_S
        if is_time and trouble not in self._said:
            self._said.add(trouble)
            self._say(f"looking for the job at {self._register.url}: {trouble}")
