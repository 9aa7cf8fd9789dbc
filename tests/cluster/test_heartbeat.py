from actorcomm.cluster.heartbeat import StallClock, Wait
from actorcomm.protocol.messages import JOB, Stalled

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
