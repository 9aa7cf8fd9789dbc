"""A start that hangs does not keep a supervisor from stopping in order."""

import asyncio

import pytest

import actorcomm as ac
from tests.actors.probes import Gate, on_both_loops, pool, settle


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
@on_both_loops
async def test_a_restart_that_hangs_is_killed_and_named(journal, caplog, strategy, nested):
    children = [journal.child("a"), journal.child("b", shutdown=0.01), journal.child("c")]
    top = ac.Supervisor(
        [pool("in", children, strategy=strategy)] if nested else children, strategy=strategy
    )
    async with top:
        journal.hooks["start b"] = gate = Gate()
        top[name := "in/b" if nested else "b"].kill()
        await gate.reached.wait()
    before = ["start b", "stop c shutdown"][:: 1 if strategy == "one_for_one" else -1]
    assert journal[3:] == [*before, "stop a shutdown"]
    assert f"actor {name!r} was still starting 0.01 s after" in caplog.text


@pytest.mark.parametrize("in_time", [False, True])
async def test_a_first_start_gets_its_shutdown_time_and_no_other_begins(journal, clock, in_time):
    journal.hooks["start b"] = gate = Gate()
    inner = pool("in", [journal.child("b", shutdown=20), journal.child("c")])
    top = ac.Supervisor([journal.child("a"), inner, journal.child("d")])
    entering = asyncio.create_task(top.__aenter__())
    await gate.reached.wait()
    await clock.advance(100)
    top.stop("shutdown")
    await clock.advance(19)
    assert journal.take() == ["start a", "start b"]
    if in_time:
        gate.open()
        await entering
        await settle()
    else:
        await clock.advance(2)
        with pytest.raises(ac.StartFailed, match="'b' failed to start: killed"):
            await entering
    assert journal == ["stop b shutdown"] * in_time + ["stop a shutdown"]
