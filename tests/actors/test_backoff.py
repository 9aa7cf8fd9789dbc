"""Restarts that wait."""

import random

import pytest

import actorcomm as ac
from tests.actors.probes import after, crash, kill, settle, states


@pytest.fixture
def no_jitter(monkeypatch):
    monkeypatch.setattr(random.SystemRandom, "random", lambda self: 0.0)


async def delay_of_restart(top, clock):
    top["a"].kill()
    await settle()
    began = clock.now
    while states(top)["a"] == "restarting":
        await clock.advance(1)
    return clock.now - began


async def test_the_delay_doubles_to_its_cap_and_resets_after_a_long_life(journal, clock, no_jitter):
    child = journal.child("a", backoff=1, max_backoff=6)
    async with ac.Supervisor([child], max_restarts=99) as top:
        assert [await delay_of_restart(top, clock) for _ in range(5)] == [1, 2, 4, 6, 6]
        await clock.advance(6)
        assert await delay_of_restart(top, clock) == 1


async def test_jitter_spreads_restarts_over_the_last_fifth(journal, clock):
    children = [journal.child(str(number), backoff=10) for number in range(60)]
    async with ac.Supervisor(children, max_restarts=99) as top:
        for child in children:
            top[child.name].kill()
        running = []
        for seconds in (7.99, 1, 1.02):
            await clock.advance(seconds)
            running.append(list(states(top).values()).count("running"))
    assert 0 == running[0] < running[1] < running[2] == 60


@pytest.mark.parametrize(("period", "state"), [(1.5, "running"), (5, "stopped")])
async def test_a_restart_is_counted_when_its_delay_ends(journal, clock, no_jitter, period, state):
    async with ac.Supervisor([journal.child("a", backoff=2, max_backoff=2)], period=period) as top:
        journal.hooks["start a"] = crash
        top["a"].kill()
        for _ in range(5):
            await clock.advance(2)
        assert top.status().state == state
        assert journal.count("start a") == (6 if state == "running" else 2)


GROUPS = pytest.mark.parametrize(
    ("strategy", "group"), [("one_for_one", "b"), ("rest_for_one", "bc"), ("one_for_all", "abc")]
)


def trio(journal, strategy, max_restarts=1):
    children = [journal.child("a"), journal.child("b", backoff=1), journal.child("c")]
    return ac.Supervisor(children, strategy=strategy, max_restarts=max_restarts)


@GROUPS
async def test_a_group_stops_at_once_and_starts_after_the_delay(journal, clock, strategy, group):
    async with trio(journal, strategy) as top:
        assert "start" not in await after(journal, top["b"], kill)
        assert [name for name, state in states(top).items() if state == "restarting"] == [*group]
        await clock.advance(1)
        assert journal.take() == [f"start {name}" for name in group]


@GROUPS
async def test_terminating_the_child_that_waits_frees_its_group(journal, clock, strategy, group):
    async with trio(journal, strategy, max_restarts=0) as top:
        await after(journal, top["b"], kill)
        await top.terminate_child("b")
        assert states(top) == {"a": "running", "b": "stopped", "c": "running"}
        await clock.advance(9)
        assert journal.take() == [f"start {name}" for name in group if name != "b"]


async def test_a_restart_of_a_wider_group_replaces_one_that_waits(journal, clock):
    async with trio(journal, "rest_for_one") as top:
        await after(journal, top["b"], kill)
        assert await after(journal, top["a"], kill) == "start a, start b, start c"
        await clock.advance(9)
        assert journal == []


async def test_a_shutdown_does_not_wait_for_a_delay(journal, clock):
    async with trio(journal, "rest_for_one") as top:
        await after(journal, top["b"], kill)
    await clock.advance(9)
    assert journal == ["stop a shutdown"]
