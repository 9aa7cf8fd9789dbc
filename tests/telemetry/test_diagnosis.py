import os

import msgspec
import pytest

import actorcomm as ac
from actorcomm.node import readings
from actorcomm.protocol.messages import Reading
from actorcomm.telemetry.counts import LinkStats, Transfers
from actorcomm.telemetry.figures import Gpu, RankStats, TrainingStats, Wait

GIB = 1 << 30


def rank(blocked=0.05, parts=None, seconds=10.0, **more):
    """`blocked` and `parts` are shares of its time."""
    training = parts and TrainingStats(10, 80, 40, {n: s * seconds for n, s in parts.items()}, 4)
    empty = {name: {} for name in ("operations", "algorithms", "links", "codecs", "memory")}
    zeros = ("time", "step", "bytes_paged_in", "bytes_paged_out", "failures", "replacements")
    plain = dict.fromkeys((*zeros, "actor_restarts", "lost_seconds"), 0) | empty
    plain |= {"to_host": Transfers(), "to_device": Transfers(), "recoveries": ()}
    plain |= {"communication_seconds": blocked and blocked * seconds, "training": training}
    return RankStats(seconds=seconds, **plain | more)


def link(bytes_per_second, busy):
    return LinkStats("tcp", 0, int(bytes_per_second * busy * 10), 100, busy * 10)


def waits(*ranks, seconds=9):
    return rank(0.9, wait=Wait("barrier()", ranks, seconds))


def unseen(seconds):
    return rank(None, collective_seconds=seconds)


LOADING = {"data": 0.5, "forward": 0.45, "communication": 0.05}
WAITING = {"data": 0.02, "forward": 0.45, "communication": 0.53}
AT_THE_DOOR = Wait("sync()", (), 9)
CASES = {
    "healthy": ([rank(), rank(0.2)], []),
    "too short to tell": ([rank(0.9, seconds=1), rank(0.1, seconds=1)], []),
    "one straggler": ([rank(0.6), rank(), rank(0.6)], [("straggler", (1,))]),
    "one quick rank": ([rank(0.6), rank(), rank()], []),
    "a straggler under DDP": ([unseen(1), unseen(6)], [("straggler", (0,))]),
    "overlap under DDP": ([unseen(6), unseen(6)], []),
    "one slow disk": ([rank(parts=WAITING), rank(parts=LOADING)], [("straggler", (1,))]),
    "all wait for data": ([rank(parts=LOADING)] * 2, [("low utilisation", (0, 1))]),
    "all communicate": ([rank(0.4), rank(0.5)], [("communication", (0, 1))]),
    "a link slower than the others": (
        [rank(0.5, links={1: link(2e8, 0.4)}), rank(0.5, links={0: link(3e9, 0.03)})],
        [("slow link", (1, 0))],
    ),
    "a slow link that is seldom used": ([rank(links={1: link(1e6, 0.01)}), rank()], []),
    "fast links that are busy": (
        [rank(0.5, links={1: link(1e9, 0.4)}), rank(0.5, links={0: link(1e9, 0.4)})],
        [("communication", (0, 1))],
    ),
    "an idle GPU": ([rank(gpu=Gpu("a", 0.4)), rank(gpu=Gpu("b"))], [("low utilisation", (0,))]),
    "full memory": ([rank(), rank(memory_pressure=0.96)], [("memory pressure", (1,))]),
    "a small gap in memory": ([rank(memory={"resident": n << 20}) for n in (50, 200)], []),
    "a small share of it": ([rank(memory={"resident": n * GIB}) for n in (40, 43)], []),
    "uneven GPUs": (
        [rank(memory={"gpu": n * GIB, "resident": GIB}) for n in (40, 30)],
        [("memory imbalance", (0,))],
    ),
    "a short wait": ([rank(0.1, wait=Wait("barrier()", (1,), 2)), rank()], []),
    "not yet a stall": ([waits(1, seconds=3)], []),
    "all name all": ([waits(1, 2), waits(0, 2), rank()], [("stall", (2,))]),
    "a chain": ([waits(1), waits(2), rank()], [("stall", (2,))]),
    "a rank without figures": ([waits(1)], [("stall", (1,))]),
    "a circle": ([waits(1), waits(0)], [("stall", (0, 1))]),
    "a newcomer at the door": (
        [rank(memory={"resident": GIB}), rank(seconds=0, memory={"resident": 1}, wait=AT_THE_DOOR)],
        [],
    ),
    "a first call that one never makes": (
        [rank(seconds=0, wait=Wait("barrier()", (1,), 9)), rank(seconds=0)],
        [("stall", (1,))],
    ),
    "no members": ([waits()], [("stall", (0,))]),
}


@pytest.mark.parametrize(("ranks", "expected"), CASES.values(), ids=CASES)
def test_what_is_named(ranks, expected):
    stats = ac.Stats(dict(enumerate(ranks)))
    found = stats.diagnose().bottlenecks
    assert [(each.kind, each.ranks) for each in found] == expected
    assert all(str(each) in str(stats) for each in found)


def test_efficiency_is_balance_times_communication():
    found = ac.Stats({0: rank(0.2), 1: rank(0.6)}).diagnose().efficiency
    assert (found.total, found.balance, found.communication) == pytest.approx((0.6, 0.75, 0.8))


def test_since_takes_nothing_from_a_replacement_or_another_trainer():
    new = ac.Stats({0: rank(seconds=3, began=1.0)})
    assert new.since(ac.Stats({0: rank()})) == new
    other = TrainingStats(20, 40, 20, {"forward": 1.0}, 1, began=1.0)
    assert other.since(rank(parts=LOADING).training) == other


def test_a_silent_ranks_last_wait_is_forgotten(monkeypatch):
    kept = readings.Readings()
    kept.add(Reading(msgspec.to_builtins(waits(1), str_keys=True), None, 1))
    for limit, is_known in (1000, True), (-1, False):
        monkeypatch.setattr(readings, "STALE_S", limit)
        assert (kept.total(os.getpid()).wait is not None) == is_known


def test_advice_fits_where_the_time_goes():
    [found] = ac.Stats({0: rank(parts=WAITING), 1: rank(parts=LOADING)}).diagnose().bottlenecks
    assert "mostly in data. Raise num_workers" in str(found)


def test_the_window_starts_anew_with_other_members():
    kept = readings.Readings()
    for seconds, blocked_s, view in (10, 6, 1), (11, 6.5, 2), (15, 6.7, 2):
        figures = rank(blocked_s / seconds, seconds=seconds)
        kept.add(Reading(msgspec.to_builtins(figures, str_keys=True), None, view))
    recent = kept.recent(kept.total(os.getpid()))
    assert (recent.seconds, recent.communication_seconds) == pytest.approx((4, 0.2))
