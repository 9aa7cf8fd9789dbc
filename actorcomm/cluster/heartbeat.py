"""The heartbeat actor: it brings the node's news in, and reports a lack of progress."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from actorcomm.actors import Actor, call_until_answered
from actorcomm.cluster.uplink import Uplink
from actorcomm.errors import ActorDied
from actorcomm.protocol.messages import Arrived, Group, Severed, Stalled
from actorcomm.protocol.stalls import NO_EXCHANGE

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
    is_moving: bool = False  # whether it has got further since it was last observed
    severed: int | None = None  # a rank whose link to this one has broken
    retries: int = 0


class _Age(msgspec.Struct):
    next_notice_s: float
    ticks: int = 0  # since it last moved
    is_told: bool = False  # whether the node knows of it
    is_severed: bool = False


OnTick = Callable[[list[tuple[Wait, float]]], None]


class StallClock:
    """Times waits in ticks, so that the time during which the job is suspended does not count."""

    def __init__(self, op_timeout: float) -> None:
        self.tick_s = min(LONGEST_TICK_S, op_timeout / 10)
        self._op_timeout, self._first_notice_s = op_timeout, min(FIRST_NOTICE_S, op_timeout / 2)
        self._ages: dict[tuple[int, Group, int, bool], _Age] = {}

    def seconds_of(self, wait: Wait) -> float:
        """Of one that the last tick has seen, since it last moved."""
        return self._ages[_key_of(wait)].ticks * self.tick_s

    def tick(self, waits: Iterable[Wait]) -> list[Arrived | Stalled | Severed]:
        older, self._ages = self._ages, {}
        reports: list[Arrived | Stalled | Severed] = []
        for wait in waits:
            view, group, exchange, operation, absent, is_moving, severed, retries = wait
            key = _key_of(wait)
            if (age := older.pop(key, None)) is None:  # Most are over by the next tick.
                self._ages[key] = _Age(self._first_notice_s, is_severed=severed is not None)
                continue
            # Most links break because a rank has died, of which its node tells within a tick.
            if severed is not None and age.is_severed:
                reports.append(Severed(view, severed, operation, retries))
            age.is_severed = severed is not None
            if absent and (is_moving or not age.is_told):
                age.is_told = True
                reports.append(Arrived(view, group, exchange))
            self._ages[key], age.ticks = age, age.ticks + 1
            if is_moving:
                age.ticks, age.next_notice_s = 0, self._first_notice_s
            seconds = round(age.ticks * self.tick_s, 6)
            overdue = seconds >= self._op_timeout
            if overdue or seconds >= age.next_notice_s:
                age.next_notice_s *= NOTICE_GROWTH
                reports.append(Stalled(view, group, exchange, operation, absent, seconds, overdue))
        over = [Arrived(key[0], key[1], NO_EXCHANGE) for key, age in older.items() if age.is_told]
        return [*over, *reports]


def _key_of(wait: Wait) -> tuple[int, Group, int, bool]:
    return wait.view, wait.group, wait.exchange, not wait.absent


class Heartbeat(Actor[object]):
    """A restart loses nothing: the link, its unread news and the clock are the supervisor's."""

    def __init__(
        self, uplink: Uplink, clock: StallClock, observe: Callable[[], list[Wait]], on_tick: OnTick
    ) -> None:
        self._uplink, self._clock, self._observe, self._on_tick = uplink, clock, observe, on_tick

    async def on_start(self) -> None:
        self.spawn(self._relay_news())
        self.spawn(self._report_stalls())

    async def _relay_news(self) -> None:
        communicator, news = self.lookup("communicator"), self._uplink.news
        while True:
            while news:
                try:
                    await call_until_answered(communicator, news[0])
                except ActorDied as died:
                    if isinstance(died.reason, BaseException):
                        raise
                    return  # The tree is stopping, or it would have been restarted.
                news.popleft()
            self._uplink.news_arrived.clear()
            await self._uplink.news_arrived.wait()

    async def _report_stalls(self) -> None:
        while True:
            await asyncio.sleep(self._clock.tick_s)
            for report in self._clock.tick(waits := self._observe()):
                self._uplink.send(report)
            self._on_tick([(wait, self._clock.seconds_of(wait)) for wait in waits])
