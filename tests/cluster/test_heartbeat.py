import asyncio
from collections import deque
from types import SimpleNamespace

import actorcomm as ac
from actorcomm.cluster.heartbeat import Heartbeat, StallClock, Wait
from actorcomm.protocol.messages import JOB, Arrived, Group, Stalled
from actorcomm.protocol.stalls import NO_EXCHANGE

FOR_RANK_2 = Wait(view=1, group=JOB, exchange=7, operation="barrier()", absent=(2,))


def notices(clock, wait, seconds):
    stalls = [r for _ in range(int(seconds / clock.tick_s) + 1) for r in clock.tick([wait])]
    return [(stall.seconds, stall.overdue) for stall in stalls if isinstance(stall, Stalled)]


def test_notices_come_ever_more_rarely_until_the_wait_is_overdue():
    assert notices(StallClock(op_timeout=100), FOR_RANK_2, 100) == [
        (5, False),
        (20, False),
        (80, False),
        (100, True),
    ]


def test_progress_or_a_halt_starts_the_clock_again():
    clock = StallClock(op_timeout=100)
    for wait in (FOR_RANK_2, FOR_RANK_2._replace(absent=()), FOR_RANK_2._replace(exchange=8)):
        assert notices(clock, wait, 99)[-1] == (80, False)


def test_the_node_hears_of_a_wait_that_outlasts_a_tick_and_of_its_end():
    clock, next_one = StallClock(op_timeout=100), FOR_RANK_2._replace(exchange=8)
    ticks = [clock.tick(waits) for waits in ([FOR_RANK_2],) * 3 + ([next_one], [])]
    assert ticks == [[], [Arrived(1, JOB, 7)], [], [Arrived(1, JOB, NO_EXCHANGE)], []]


def test_a_wait_that_moves_says_so_and_is_timed_from_its_last_move():
    clock, moving = StallClock(op_timeout=10), FOR_RANK_2._replace(is_moving=True)
    assert notices(clock, FOR_RANK_2, 9) == [(5, False)]
    assert [clock.tick([moving]) for _ in range(50)] == [[Arrived(1, JOB, 7)]] * 50
    assert notices(clock, FOR_RANK_2, 9.5) == [(5, False), (10, True)]


def test_waits_in_different_groups_have_their_own_clocks():
    clock, other = StallClock(op_timeout=100), FOR_RANK_2._replace(group=Group((0, 2), 0))
    notices(clock, FOR_RANK_2, 3)
    reports = [report for _ in range(5) for report in clock.tick([other, FOR_RANK_2])]
    assert [(type(r), r.group) for r in reports] == [(Arrived, other.group), (Stalled, JOB)]


async def test_a_kill_just_before_the_tree_stops_is_no_fault_of_the_heartbeats(caplog):
    has_news = asyncio.Event()

    class Busy(ac.Actor):
        async def handle(self, message):
            has_news.set()
            await asyncio.Event().wait()

    uplink = SimpleNamespace(news=deque(["news"]), news_arrived=asyncio.Event())
    watched = {"uplink": uplink, "clock": StallClock(100), "observe": list, "on_tick": list}
    heartbeat = ac.Child("heartbeat", Heartbeat, kwargs=watched)
    async with ac.Supervisor([ac.Child("communicator", Busy), heartbeat]) as tree:
        await has_news.wait()
        tree["communicator"].kill()
    assert "heartbeat" not in caplog.text
