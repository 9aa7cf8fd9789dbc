"""The heartbeat actor: it brings the node's news in, and reports a lack of progress."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from actorcomm.actors import Actor, call_until_answered
from actorcomm.cluster.uplink import Uplink
from actorcomm.protocol.messages import POST, Arrived, Group, Stalled

FIRST_NOTICE_S = 5.0
NOTICE_GROWTH = 4
LONGEST_TICK_S = 0.5


class Wait(NamedTuple):
    """An exchange that has not ended, and the ranks that this one has not heard from in it.

    With none absent, the wait is for the next view, which a newcomer calls view 0.
    """

    view: int
    group: Group
    exchange: int
    operation: str
    absent: tuple[int, ...]


@dataclass(slots=True)
class _Age:
    next_notice_s: float
    ticks: int = -1


class StallClock:
    """Times waits in ticks, so that the time during which the job is suspended does not count."""

    def __init__(self, op_timeout: float) -> None:
        self.tick_s = min(LONGEST_TICK_S, op_timeout / 10)
        self._op_timeout = op_timeout
        self._ages: dict[tuple[int, Group, int, bool], _Age] = {}

    def tick(self, waits: Iterable[Wait]) -> list[Arrived | Stalled]:
        older, self._ages = self._ages, {}
        reports: list[Arrived | Stalled] = []
        for wait in waits:
            key = (wait.view, wait.group, wait.exchange, not wait.absent)
            age = self._ages[key] = older.get(key, _Age(min(FIRST_NOTICE_S, self._op_timeout / 2)))
            age.ticks += 1
            seconds = round(age.ticks * self.tick_s, 6)
            overdue = seconds >= self._op_timeout
            if age.ticks == 1 and wait.absent and wait.group != POST:
                reports.append(Arrived(wait.view, wait.group, wait.exchange))
            if overdue or seconds >= age.next_notice_s:
                age.next_notice_s *= NOTICE_GROWTH
                reports.append(Stalled(*wait, seconds, overdue))
        return reports


class Heartbeat(Actor[object]):
    """A restart loses nothing: the link, its unread news and the clock are the supervisor's."""

    def __init__(self, uplink: Uplink, clock: StallClock, observe: Callable[[], list[Wait]]):
        self._uplink, self._clock, self._observe = uplink, clock, observe

    async def on_start(self) -> None:
        self.spawn(self._relay_news())
        self.spawn(self._report_stalls())

    async def _relay_news(self) -> None:
        communicator, news = self.lookup("communicator"), self._uplink.news
        while True:
            while news:
                await call_until_answered(communicator, news[0])
                news.popleft()
            self._uplink.news_arrived.clear()
            await self._uplink.news_arrived.wait()

    async def _report_stalls(self) -> None:
        while True:
            await asyncio.sleep(self._clock.tick_s)
            for report in self._clock.tick(self._observe()):
                self._uplink.send(report)
