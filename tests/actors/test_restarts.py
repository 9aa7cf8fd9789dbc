"""Restarts that meet each other."""

import pytest

import actorcomm as ac
from tests.actors.probes import after, crash, crash_times, kill, pool, settle


async def test_children_that_die_together_share_one_group_restart(journal):
    async with ac.Supervisor(journal.children("ab"), strategy="one_for_all", max_restarts=1) as top:
        top["a"].kill()
        top["b"].kill()
        await settle()
        assert journal == ["start a", "start b"] * 2


async def test_an_old_retry_does_not_start_a_child_ahead_of_its_elders(journal):
    async def kill_a_and_fail(actor):
        journal.hooks = {"start b": crash_times(1)}
        actor.lookup("a").kill()
        raise ValueError("boom")

    async with ac.Supervisor(
        journal.children("abc"), strategy="rest_for_one", max_restarts=9
    ) as top:
        journal.hooks["start c"] = kill_a_and_fail
        assert await after(journal, top["c"], kill) == (
            "start c, stop b shutdown, start a, start b, start b, start c"
        )


async def test_a_failure_climbs_to_the_top_through_fresh_budgets(journal, clock):
    async with ac.Supervisor([pool("p", journal.children("x"))]) as top:
        for _ in range(3):
            assert await after(journal, top["p/x"], kill) == "start x"
        assert await after(journal, top["p/x"], crash) == "stop x ValueError"
        with pytest.raises(ac.SupervisorGaveUp, match=r"child 'p'.*child 'x'.*boom"):
            await top.wait()
