"""Restart types and strategies, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import (
    STRATEGIES,
    after,
    crash,
    finish,
    itself,
    kill,
    on_both_loops,
    states,
    stop_with,
    temporaries,
)


@pytest.mark.parametrize("ending", [finish, stop_with("shutdown"), crash, kill])
async def test_otp_06_a_permanent_child_is_restarted_after_every_exit(journal, ending):
    async with ac.Supervisor(journal.children("a")) as top:
        assert (await after(journal, top["a"], ending)).endswith("start a")


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        *((stop_with(why), "stopped") for why in ("normal", "shutdown", "shutdown: done")),
        *((ending, "running") for ending in (crash, kill, stop_with("shutdowns"))),
    ],
)
async def test_otp_07_a_transient_child_is_restarted_only_after_a_failure(journal, ending, state):
    async with ac.Supervisor([journal.child("a", restart="transient")]) as top:
        await after(journal, top["a"], ending)
        assert states(top) == {"a": state}


@pytest.mark.parametrize(("who", "ending"), [("t", finish), ("t", crash), ("t", kill), ("a", kill)])
async def test_otp_08_a_temporary_child_is_forgotten_when_it_ends(journal, who, ending):
    children = [journal.child("a"), *temporaries(journal, "t")]
    async with ac.Supervisor(children, strategy="one_for_all") as top:
        assert "start t" not in await after(journal, top[who], ending)
        assert states(top) == {"a": "running"}


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_otp_09_an_exit_without_a_restart_disturbs_nobody_and_costs_nothing(
    journal, strategy
):
    children = [
        journal.child("once", restart="temporary"),
        journal.child("done", restart="transient"),
        journal.child("a"),
    ]
    async with ac.Supervisor(children, strategy=strategy, max_restarts=0) as top:
        assert await after(journal, top["once"], crash) == "stop once ValueError"
        assert await after(journal, top["done"], finish) == "stop done normal"
        assert await top["a"].call(1) == [1]


@on_both_loops
async def test_otp_10_one_for_one_restarts_one_child_from_its_arguments(journal):
    async with ac.Supervisor(journal.children("abc")) as top:
        old = await top["b"].call(itself)
        assert await after(journal, top["b"], kill) == "start b"
        old.stop()  # It must not reach its successor.
        new = await top["b"].call(itself)
        assert (new is old, new.journal is old.journal, journal) == (False, True, [])


@on_both_loops
async def test_otp_11_one_for_all_stops_the_rest_in_reverse_and_starts_all(journal):
    async with ac.Supervisor(journal.children("abcd"), strategy="one_for_all") as top:
        assert await after(journal, top["b"], kill) == (
            "stop d shutdown, stop c shutdown, stop a shutdown, start a, start b, start c, start d"
        )


@on_both_loops
async def test_otp_12_rest_for_one_leaves_earlier_children_alone(journal):
    async with ac.Supervisor(journal.children("abcd"), strategy="rest_for_one") as top:
        assert await after(journal, top["b"], kill) == (
            "stop d shutdown, stop c shutdown, start b, start c, start d"
        )


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
async def test_otp_13_a_group_restart_starts_children_that_were_not_running(journal, strategy):
    children = [journal.child("a"), journal.child("done", restart="transient"), journal.child("b")]
    async with ac.Supervisor(children, strategy=strategy) as top:
        await after(journal, top["done"], finish)
        await top.terminate_child("b")
        assert await after(journal, top["a"], kill) == "start a, start done, start b"
