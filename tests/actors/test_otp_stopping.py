"""Stopping, as in OTP."""

import asyncio

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    after,
    begun,
    crash,
    death,
    enter_and_leave,
    kill,
    on_both_loops,
    pool,
    settle,
)


@on_both_loops
async def test_otp_22_children_stop_in_reverse_one_at_a_time_and_the_supervisor_last(journal):
    gates = {name: Gate() for name in "cba"}
    journal.hooks = {f"stop {name} shutdown": gate for name, gate in gates.items()}
    leaving = await begun(enter_and_leave(top := ac.Supervisor(journal.children("abc"))))
    del journal[:3]
    for name, gate in gates.items():
        assert (journal.take(), top.status().state) == ([f"stop {name} shutdown"], "running")
        gate.open()
        await settle()
    assert leaving.done()


@pytest.mark.parametrize(("shutdown", "limit"), [(None, 5), (60, 60)])
async def test_otp_23_a_child_that_does_not_stop_in_time_is_killed(journal, clock, shutdown, limit):
    top = ac.Supervisor([journal.child("a"), journal.child("b", shutdown=shutdown)])
    await top.__aenter__()
    call = asyncio.create_task(death(top["b"].call(Gate(), timeout=None)))
    leaving = asyncio.create_task(top.__aexit__())
    await clock.advance(limit - 0.1)
    assert journal.take() == ["start a", "start b"]
    await clock.advance(0.2)
    assert (call.result().reason, journal, leaving.done()) == ("killed", ["stop a shutdown"], True)


async def test_otp_24_a_worker_gets_five_seconds_and_a_supervisor_no_limit(journal, clock):
    journal.hooks = {"stop x shutdown": (gate := Gate()), "stop b shutdown": Gate()}
    children = [pool("p", [journal.child("x", shutdown=float("inf"))]), journal.child("b")]
    leaving = await begun(enter_and_leave(ac.Supervisor(children)))
    await clock.advance(4.9)
    assert journal[-1] == "stop b shutdown"
    await clock.advance(0.2)
    assert journal[-1] == "stop x shutdown"
    await clock.advance(1e6)
    assert not leaving.done()
    gate.open()
    await leaving


@on_both_loops
async def test_otp_25_a_shutdown_of_zero_kills_without_cleanup(journal):
    await enter_and_leave(ac.Supervisor([journal.child("a", shutdown=0)]))
    assert journal == ["start a"]


@pytest.mark.parametrize(("hook", "why"), [(crash, "ValueError: boom"), (kill, "killed")])
@on_both_loops
async def test_otp_26_a_failure_while_stopping_is_logged_and_halts_nothing(
    journal, caplog, hook, why
):
    journal.hooks["stop b shutdown"] = hook
    await enter_and_leave(ac.Supervisor(journal.children("ab")))
    assert journal[2:] == ["stop b shutdown", "stop a shutdown"]
    assert f"actor 'b' was asked to stop, and ended with: {why}" in caplog.text


async def test_otp_27_unlinking_does_not_end_supervision(journal):
    async def unlink(actor):
        actor.link(supervisor := actor.supervisor().myself())
        actor.unlink(supervisor)

    journal.hooks["start a"] = unlink
    async with ac.Supervisor(journal.children("a")) as top:
        assert await after(journal, top["a"], kill) == "start a"
    assert journal == ["stop a shutdown"]


@on_both_loops
async def test_otp_28_killing_a_supervisor_kills_all_below_it(journal):
    children = [pool("p", [journal.child("x"), pool("q", journal.children("y"))], "temporary")]
    async with ac.Supervisor(children) as top:
        calls = asyncio.gather(*(death(top[name].call(Gate())) for name in ("p/x", "p/q/y")))
        await settle()
        top["p"].kill()
        assert [died.reason for died in await calls] == ["killed", "killed"]
        await settle()
    assert journal == ["start x", "start y"]
