"""The heartbeat actor: it brings the node's news in, and reports a lack of progress."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from actorcomm.actors import Actor, call_until_answered
from actorcomm.cluster.uplink import Uplink
from actorcomm.protocol.messages import Stalled

FIRST_NOTICE_S = 5.0
NOTICE_GROWTH = 4
LONGEST_TICK_S = 0.5


class Wait(NamedTuple):
    """An exchange that has not ended, and the ranks that have not come to it.

    With none absent, the wait is for the next view, which a newcomer calls view 0.
    """

    view: int
    exchange: int
    operation: str
    absent: tuple[int, ...]


class StallClock:
    """Times a wait in ticks, so that the time during which the job is suspended does not count."""

    def __init__(self, op_timeout: float) -> None:
        self.tick_s = min(LONGEST_TICK_S, op_timeout / 10)
        self._op_timeout = op_timeout
        self._waiting_in: tuple[int, int, bool] | None = None
        self._ticks = 0
        self._next_notice_s = 0.0

    def tick(self, wait: Wait | None) -> Stalled | None:
        waiting_in = None if wait is None else (wait.view, wait.exchange, not wait.absent)
        if wait is None or waiting_in != self._waiting_in:
            self._waiting_in, self._ticks = waiting_in, 0
            self._next_notice_s = min(FIRST_NOTICE_S, self._op_timeout / 2)
            return None
        self._ticks += 1
        seconds = round(self._ticks * self.tick_s, 6)
        overdue = seconds >= self._op_timeout
        if not overdue and seconds < self._next_notice_s:
            return None
        self._next_notice_s *= NOTICE_GROWTH
        return Stalled(*wait, seconds, overdue)


class Heartbeat(Actor[object]):
    """A restart loses nothing: the link, its unread news and the clock are the supervisor's."""

    def __init__(self, uplink: Uplink, clock: StallClock, observe: Callable[[], Wait | None]):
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
            if (stall := self._clock.tick(self._observe())) is not None:
                self._uplink.send(stall)
