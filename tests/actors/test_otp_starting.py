"""Starting, as in OTP."""

import pytest

import actorcomm as ac
from tests.actors.probes import (
    after,
    crash,
    enter_and_leave,
    finish,
    ignore,
    kill,
    leave,
    on_both_loops,
    pool,
    settle,
    states,
    template,
    temporaries,
)


@on_both_loops
async def test_otp_01_children_start_in_order_and_the_start_waits_for_the_last(journal):
    async def dawdle(actor):
        await settle()
        journal.append("...")

    steps = [f"start {name}" for name in "axyb"] + [f"stop {name} shutdown" for name in "byxa"]
    journal.hooks = dict.fromkeys(steps, dawdle)
    children = [journal.child("a"), pool("p", journal.children("xy")), journal.child("b")]
    async with ac.Supervisor(children) as top:
        assert len(journal) == 8
    assert journal == [entry for step in steps for entry in (step, "...")]
    await top.wait()


async def test_otp_02_the_defaults_are_one_for_one_and_one_restart_in_five_seconds(journal, clock):
    async with ac.Supervisor(journal.children("ab")) as top:
        assert await after(journal, top["a"], finish) == "stop a normal, start a"
        await clock.advance(5.1)
        assert await after(journal, top["a"], kill) == "start a"
        await clock.advance(4.9)
        assert await after(journal, top["a"], kill) == "stop b shutdown"


async def test_otp_03_bad_settings_fail_before_any_child_runs(journal):
    for names, options, complaint in [
        ("aa", {}, "two children are named 'a'"),
        ("a", {"max_restarts": -1}, "max_restarts must be a whole number"),
        ("a", {"period": 0}, "period must be a number, above 0"),
        ("a", {"strategy": "one_for_some"}, "strategy must be one of one_for_one"),
    ]:
        with pytest.raises(ac.InvalidArgument, match=complaint):
            ac.Supervisor(journal.children(names), **options)
        with pytest.raises(ac.StartFailed, match=complaint):
            await enter_and_leave(ac.Supervisor([pool("p", journal.children(names), **options)]))
    assert journal == []


@pytest.mark.parametrize(("hook", "cause"), [(crash, ValueError), (leave, SystemExit)])
@on_both_loops
async def test_otp_04_a_failed_start_stops_earlier_children_and_is_not_retried(
    journal, hook, cause
):
    journal.hooks["start c"] = hook
    with pytest.raises(ac.StartFailed, match=f"'c' failed to start: {cause.__name__}") as caught:
        await enter_and_leave(ac.Supervisor(journal.children("abcd"), max_restarts=9))
    assert isinstance(caught.value.__cause__, cause)
    assert journal == ["start a", "start b", "start c", "stop b shutdown", "stop a shutdown"]


async def test_otp_05_a_child_that_ignores_its_start_is_listed_as_stopped_or_forgotten(journal):
    journal.hooks = dict.fromkeys(["start a", "start once", "start m"], ignore)
    members = ac.Child("p", ac.Pool, kwargs={"template": template(journal)})
    children = [journal.child("a"), *temporaries(journal, ["once"]), members]
    async with ac.Supervisor(children) as top:
        await top.start_child({"name": "m"}, under="p")
        assert (states(top), states(top, "p")) == ({"a": "stopped", "p": "running"}, {})
    assert journal == ["start a", "start once", "start m"]
