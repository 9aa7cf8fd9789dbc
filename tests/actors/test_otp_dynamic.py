"""Dynamic children, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import (
    STRATEGIES,
    Gate,
    after,
    begun,
    crash,
    crash_times,
    enter_and_leave,
    fragile,
    kill,
    on_both_loops,
    refusal,
    settle,
    states,
    template,
    temporaries,
)


@on_both_loops
async def test_otp_33_a_new_child_goes_last_and_is_not_kept_if_it_fails(journal):
    journal.hooks["start bad"] = crash
    async with ac.Supervisor(journal.children("a"), max_restarts=0) as top:
        with pytest.raises(ac.StartFailed, match="'bad' failed to start: ValueError") as caught:
            await top.start_child(journal.child("bad"))
        assert isinstance(caught.value.__cause__, ValueError)
        assert await top.start_child(journal.child("b")) == top["b"]
        assert list(states(top)) == ["a", "b"]
    assert journal[-2:] == ["stop b shutdown", "stop a shutdown"]


async def test_otp_34_a_name_that_is_taken_is_refused(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        assert await refusal(top.start_child(journal.child("a"))) == "already_started"
        await top.terminate_child("a")
        assert await refusal(top.start_child(journal.child("a"))) == "already_present"


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_otp_35_terminate_child_stops_one_child_or_cancels_its_retry(journal, strategy):
    children = [*journal.children("ab"), *temporaries(journal, "t")]
    async with ac.Supervisor(children, strategy=strategy, max_restarts=0) as top:
        for name in "aat":
            await top.terminate_child(name)
        await settle()
        assert journal[3:] == ["stop a shutdown", "stop t shutdown"]
        assert states(top) == {"a": "stopped", "b": "running"}
    async with ac.Supervisor([fragile()], strategy=strategy, max_restarts=10**9) as top:
        await after(journal, top["bad"], None)
        await top.terminate_child("bad")
        before = top.status()
        await settle()
        assert (top.status(), states(top)) == (before, {"bad": "stopped"})


async def test_otp_36_only_a_stopped_child_is_restarted_or_deleted(journal, clock):
    async with ac.Supervisor([journal.child("a"), journal.child("b", backoff=1)]) as top:
        await after(journal, top["b"], kill)
        for change in (top.restart_child, top.delete_child):
            reasons = [await refusal(change(name)) for name in "abc"]
            assert reasons == ["running", "restarting", "not_found"]
        await top.terminate_child("a")
        journal.hooks["start a"] = crash_times(1)
        with pytest.raises(ac.StartFailed):
            await top.restart_child("a")
        await top.restart_child("a")
        assert await top["a"].call(1) == [1]
        await top.terminate_child("a")
        await top.delete_child("a")
        assert ("a" in top, states(top)) == (False, {"b": "restarting"})


async def test_otp_37_a_pool_builds_its_children_from_one_template(journal):
    async with ac.Pool(template(journal)) as members:
        assert states(members) == {}
        x, y = [await members.start_child({"name": name}) for name in "xy"]
        assert await after(journal, y, crash) == "stop y ValueError, start y"
        for change in (members.restart_child, members.delete_child):
            assert await refusal(change(x.name)) == "pool"
        await members.terminate_child(x.name)
        assert states(members) == {"member-2": "running"}


async def test_otp_38_a_pool_stops_its_children_together_by_one_deadline(journal, clock):
    journal.hooks = {f"stop {name} shutdown": Gate() for name in "xz"}
    members = await ac.Pool(template(journal, shutdown=2)).__aenter__()
    for name in "xyz":
        await members.start_child({"name": name})
    leaving = await begun(members.__aexit__())
    assert sorted(journal[3:]) == [f"stop {name} shutdown" for name in "xyz"]
    await clock.advance(1.9)
    assert not leaving.done()
    await clock.advance(0.2)
    assert leaving.done()


@pytest.mark.parametrize("when", ["start a", "stop a shutdown"])
async def test_otp_39_calling_a_supervisor_that_waits_for_the_caller_raises(journal, when):
    async def call_up(actor):
        with pytest.raises(ac.CallCycle, match="a -> supervisor -> a"):
            await actor.supervisor().start_child(journal.child("b"))
        journal.append("raised")

    journal.hooks[when] = call_up
    await enter_and_leave(ac.Supervisor(journal.children("a")))
    assert ("raised" in journal, "start b" in journal) == (True, False)
