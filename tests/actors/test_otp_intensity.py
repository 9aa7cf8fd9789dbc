"""Intensity, failed restarts and escalation, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import (
    STRATEGIES,
    after,
    crash,
    crash_times,
    fragile,
    kill,
    on_both_loops,
    pool,
    refusal,
    states,
)


@pytest.mark.parametrize("allowed", [0, 1, 3])
@on_both_loops
async def test_otp_14_one_restart_too_many_stops_all_children(journal, allowed):
    async with ac.Supervisor(journal.children("abcd"), max_restarts=allowed, period=1e6) as top:
        for name in "abc"[:allowed]:  # The budget is shared.
            assert await after(journal, top[name], kill) == f"start {name}"
        assert await after(journal, top["b"], crash) == (
            "stop b ValueError, stop d shutdown, stop c shutdown, stop a shutdown"
        )
        with pytest.raises(ac.SupervisorGaveUp, match=r"child 'b'.*ValueError: boom") as caught:
            await top.wait()
        assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("allowed", [0, 2])
async def test_otp_15_the_budget_is_shared_and_a_group_costs_one(journal, clock, strategy, allowed):
    async with ac.Supervisor(
        journal.children("abc"), strategy=strategy, max_restarts=allowed
    ) as top:
        for name in "abc"[: allowed + 1]:
            assert top.status().state == "running"
            await after(journal, top[name], kill)
        assert top.status().state == "stopped"


@pytest.mark.parametrize(
    ("gaps", "survives"),
    [
        ([6, 6, 6, 6], True),
        ([1, 9.5, 1], True),
        ([9, 2, 7], False),
        ([0, 10.01], True),
        ([0, 9.99], False),
    ],
)
async def test_otp_16_the_window_slides_and_is_exact(journal, clock, gaps, survives):
    async with ac.Supervisor(journal.children("a"), max_restarts=2, period=10) as top:
        outcomes = []
        for gap in [0, *gaps]:
            await clock.advance(gap)
            outcomes.append(await after(journal, top["a"], kill) == "start a")
    assert outcomes == [True] * len(gaps) + [survives]


@pytest.mark.parametrize(("failures", "survives"), [(2, True), (3, False)])
async def test_otp_17_a_failed_restart_is_retried_at_once_and_at_a_cost(
    journal, clock, failures, survives
):
    async with ac.Supervisor(journal.children("a"), max_restarts=3) as top:
        journal.hooks["start a"] = crash_times(failures)
        assert await after(journal, top["a"], kill) == "start a, start a, start a"
    assert journal == (["stop a shutdown"] if survives else [])


async def test_otp_18_requests_and_a_shutdown_are_served_between_retries(journal):
    async with ac.Supervisor([fragile(), journal.child("a")], max_restarts=10**9) as top:
        await after(journal, top["bad"], None)
        assert await refusal(top.restart_child("bad")) == "restarting"
        assert states(top) == {"bad": "restarting", "a": "running"}
    await top.wait()
    assert journal == ["stop a shutdown"]


@pytest.mark.parametrize(
    ("strategy", "retry"),
    [
        ("one_for_all", "stop a shutdown, start a, start b, start c"),
        ("rest_for_one", "start b, start c"),
    ],
)
async def test_otp_19_a_group_restart_halts_at_the_child_that_fails(journal, strategy, retry):
    async with ac.Supervisor(journal.children("abc"), strategy=strategy, max_restarts=2) as top:
        journal.hooks["start b"] = crash_times(1)
        first_try = "stop c shutdown, stop b shutdown, start a, start b"
        assert await after(journal, top["a"], kill) == f"{first_try}, {retry}"


@pytest.mark.parametrize(
    ("restart", "rest"), [("permanent", ", start x, start y"), ("transient", "")]
)
@on_both_loops
async def test_otp_20_a_parent_restarts_a_supervisor_that_gave_up_if_it_is_permanent(
    journal, restart, rest
):
    children = [journal.child("a"), pool("p", journal.children("xy"), restart, max_restarts=0)]
    async with ac.Supervisor(children) as top:
        assert await after(journal, top["p/x"], kill) == "stop y shutdown" + rest
        assert await top["a"].call(1) == [1]


async def test_otp_21_a_restarted_supervisor_has_a_fresh_budget_and_its_first_children(
    journal, clock
):
    async with ac.Supervisor([pool("p", journal.children("xy"))]) as top:
        await top.start_child(journal.child("added"), under="p")
        await top.terminate_child("p/y")
        await top.delete_child("p/y")
        assert await after(journal, top["p/x"], kill) == "start x"
        assert await after(journal, top["p/x"], kill) == "stop added shutdown, start x, start y"
        assert await after(journal, top["p/x"], kill) == "start x"
