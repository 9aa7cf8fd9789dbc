"""Who is restarted, how often, and what happens when that fails."""

import asyncio

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    crash,
    crash_times,
    death,
    finish,
    itself,
    on_both_loops,
    pool,
    settle,
)

STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]


async def kill(actor):
    actor.lookup(actor.name).kill()


async def after(journal, ref, message):
    """The journal of all that one message brings about."""
    journal.clear()
    ref.cast(message)
    await settle()
    return ", ".join(journal.take())


@pytest.mark.parametrize(
    ("restart", "ending", "expected"),
    [
        ("permanent", finish, "stop a normal, start a"),
        ("permanent", crash, "stop a ValueError, start a"),
        ("permanent", kill, "start a"),
        ("transient", finish, "stop a normal"),
        ("transient", crash, "stop a ValueError, start a"),
        ("transient", kill, "start a"),
        ("temporary", finish, "stop a normal"),
        ("temporary", crash, "stop a ValueError"),
        ("temporary", kill, ""),
    ],
)
@on_both_loops
async def test_the_restart_type_decides_which_exits_are_restarted(
    journal, restart, ending, expected
):
    async with ac.Supervisor([journal.child("a", restart=restart)]) as top:
        assert await after(journal, top["a"], ending) == expected


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", "start b"),
        ("rest_for_one", "stop d shutdown, stop c shutdown, start b, start c, start d"),
        (
            "one_for_all",
            "stop d shutdown, stop c shutdown, stop a shutdown, start a, start b, start c, start d",
        ),
    ],
)
@on_both_loops
async def test_the_strategy_decides_who_restarts_at_the_cost_of_one(journal, strategy, expected):
    async with ac.Supervisor(journal.children("abcd"), strategy, max_restarts=1) as top:
        assert await after(journal, top["b"], kill) == expected
        assert await top["a"].call(1) == [1]


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_an_exit_without_a_restart_disturbs_nobody_and_costs_nothing(journal, strategy):
    children = [
        journal.child("once", restart="temporary"),
        journal.child("done", restart="transient"),
        journal.child("a"),
    ]
    async with ac.Supervisor(children, strategy, max_restarts=0) as top:
        assert await after(journal, top["once"], crash) == "stop once ValueError"
        assert await after(journal, top["done"], finish) == "stop done normal"
        assert await top["a"].call(1) == [1]


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
async def test_a_group_restart_revives_a_finished_child_but_no_temporary_one(journal, strategy):
    children = [
        journal.child("a"),
        journal.child("once", restart="temporary"),
        journal.child("done", restart="transient"),
    ]
    async with ac.Supervisor(children, strategy) as top:
        await after(journal, top["done"], finish)
        assert await after(journal, top["a"], kill) == "stop once shutdown, start a, start done"
        assert (await death(top["once"].call(1))).reason == "noproc"


async def test_children_that_die_together_share_one_group_restart(journal):
    async with ac.Supervisor(journal.children("ab"), "one_for_all", max_restarts=1) as top:
        top["a"].kill()
        top["b"].kill()
        await settle()
        assert journal == ["start a", "start b"] * 2


async def test_the_defaults_are_one_for_one_and_one_restart_in_five_seconds(journal, clock):
    async with ac.Supervisor(journal.children("ab")) as top:
        assert await after(journal, top["a"], finish) == "stop a normal, start a"
        await clock.advance(5.1)
        assert await after(journal, top["a"], kill) == "start a"
        await clock.advance(4.9)
        assert await after(journal, top["a"], kill) == "stop b shutdown"


@pytest.mark.parametrize("allowed", [0, 1, 3])
@on_both_loops
async def test_one_restart_too_many_stops_all_children(journal, allowed):
    async with ac.Supervisor(journal.children("abcd"), max_restarts=allowed, period=1e6) as top:
        for name in "abc"[:allowed]:  # The budget is shared.
            assert await after(journal, top[name], kill) == f"start {name}"
        assert await after(journal, top["b"], crash) == (
            "stop b ValueError, stop d shutdown, stop c shutdown, stop a shutdown"
        )
        with pytest.raises(ac.SupervisorGaveUp, match=r"child 'b'.*ValueError: boom") as caught:
            await top.wait()
        assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize(
    ("gaps", "survives"), [([6, 6, 6, 6], True), ([1, 9.5, 1], True), ([9, 2, 7], False)]
)
async def test_the_window_slides(journal, clock, gaps, survives):
    async with ac.Supervisor(journal.children("a"), max_restarts=2, period=10) as top:
        outcomes = []
        for gap in [0, *gaps]:
            await clock.advance(gap)
            outcomes.append(await after(journal, top["a"], kill) == "start a")
    assert outcomes == [True] * len(gaps) + [survives]


@pytest.mark.parametrize(("failures", "survives"), [(2, True), (3, False)])
async def test_a_failed_restart_is_retried_at_once_and_at_a_cost(
    journal, clock, failures, survives
):
    async with ac.Supervisor(journal.children("a"), max_restarts=3) as top:
        journal.hooks["start a"] = crash_times(failures)
        assert await after(journal, top["a"], kill) == "start a, start a, start a"
    assert journal == (["stop a shutdown"] if survives else [])


@pytest.mark.parametrize(
    ("strategy", "retry"),
    [
        ("one_for_all", "stop a shutdown, start a, start b, start c"),
        ("rest_for_one", "start b, start c"),
    ],
)
async def test_a_group_restart_halts_at_the_child_that_fails(journal, strategy, retry):
    async with ac.Supervisor(journal.children("abc"), strategy, max_restarts=2) as top:
        journal.hooks["start b"] = crash_times(1)
        first_try = "stop c shutdown, stop b shutdown, start a, start b"
        assert await after(journal, top["a"], kill) == f"{first_try}, {retry}"


async def test_an_old_retry_does_not_start_a_child_ahead_of_its_elders(journal):
    async def kill_a_and_fail(actor):
        journal.hooks = {"start b": crash_times(1)}
        actor.lookup("a").kill()
        raise ValueError("boom")

    async with ac.Supervisor(journal.children("abc"), "rest_for_one", max_restarts=9) as top:
        journal.hooks["start c"] = kill_a_and_fail
        assert await after(journal, top["c"], kill) == (
            "start c, stop b shutdown, start a, start b, start b, start c"
        )


@on_both_loops
async def test_a_shutdown_is_served_between_endless_retries(journal):
    def build():
        if journal:
            raise OSError("no more")
        return ac.Actor()

    children = [ac.Child("bad", build), journal.child("a")]
    async with ac.Supervisor(children, max_restarts=10**9) as top:
        top["bad"].kill()
        await asyncio.sleep(0)
    await top.wait()
    assert journal == ["start a", "stop a shutdown"]


@pytest.mark.parametrize(
    ("restart", "rest"), [("permanent", ", start x, start y"), ("transient", "")]
)
@on_both_loops
async def test_a_parent_restarts_a_supervisor_that_gave_up_if_it_is_permanent(
    journal, restart, rest
):
    children = [journal.child("a"), pool("p", journal.children("xy"), restart, max_restarts=0)]
    async with ac.Supervisor(children) as top:
        assert await after(journal, top["p/x"], kill) == "stop y shutdown" + rest
        assert await top["a"].call(1) == [1]


async def test_a_failure_climbs_to_the_top_through_fresh_budgets(journal, clock):
    async with ac.Supervisor([pool("p", journal.children("x"))]) as top:
        for _ in range(3):
            assert await after(journal, top["p/x"], kill) == "start x"
        assert await after(journal, top["p/x"], crash) == "stop x ValueError"
        with pytest.raises(ac.SupervisorGaveUp, match=r"child 'p'.*child 'x'.*boom"):
            await top.wait()


@on_both_loops
async def test_killing_a_supervisor_kills_all_below_it(journal):
    children = [pool("p", [journal.child("x"), pool("q", journal.children("y"))], "temporary")]
    async with ac.Supervisor(children) as top:
        calls = asyncio.gather(*(death(top[name].call(Gate())) for name in ("p/x", "p/q/y")))
        await settle()
        top["p"].kill()
        assert [died.reason for died in await calls] == ["killed", "killed"]
        await settle()
    assert journal == ["start x", "start y"]


async def test_a_restart_builds_a_new_instance_from_the_same_arguments(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        old = await top["a"].call(itself)
        await after(journal, top["a"], kill)
        old.stop()  # It must not reach its successor.
        new = await top["a"].call(itself)
        assert new is not old
        assert new.journal is old.journal
    assert journal == ["stop a shutdown"]
