"""Starts that go wrong, and bad arguments."""

import sys

import pytest

import actorcomm as ac
from tests.actors.probes import crash, death, enter_and_leave, itself, leave, pool, settle


@pytest.mark.parametrize(
    ("child", "why"),
    [
        (ac.Child("bad", ac.Actor, kwargs={"size": 1}), "TypeError"),
        (ac.Child("bad", dict), "dict must derive from Actor"),
        (ac.Child("bad", sys.exit), "SystemExit"),
        (ac.Child("bad", lambda: ac.Actor().stop()), "has not started"),
        (pool("bad", [ac.Child("deep", dict)]), "'deep' failed to start"),
    ],
)
async def test_a_child_that_cannot_be_built_fails_the_start(journal, child, why):
    with pytest.raises(ac.StartFailed, match=f"'bad' failed to start: .*{why}"):
        await enter_and_leave(ac.Supervisor([journal.child("a"), child]))
    assert journal == ["start a", "stop a shutdown"]


async def test_a_crash_in_on_stop_does_not_hide_the_first(journal):
    journal.hooks["stop a ValueError"] = leave
    async with ac.Supervisor(journal.children("a")) as top:
        assert isinstance((await death(top["a"].call(crash))).reason, ValueError)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: ac.Supervisor([ac.Child("a", ac.Actor)] * 2), "two children are named 'a'"),
        (lambda: ac.Supervisor([ac.Actor]), "each child must be a Child"),
        (lambda: ac.Supervisor([], strategy="one_for_some"), "strategy must be one of one_for_one"),
        (lambda: ac.Supervisor([], max_restarts=-1), "max_restarts must be a whole number"),
        (lambda: ac.Supervisor([], max_restarts=1.5), "max_restarts must be a whole number"),
        (lambda: ac.Supervisor([], period=0), "period must be a number, above 0"),
        (lambda: ac.Supervisor([], period=float("nan")), "period must be a number, above 0"),
        (lambda: ac.Supervisor([ac.Child("a", ac.Actor)])["a"], "has not started"),
        (lambda: ac.Child("", ac.Actor), "name must be text"),
        (lambda: ac.Child("a/b", ac.Actor), "name must be text"),
        (lambda: ac.Child("a@b", ac.Actor), "name must be text"),
        (lambda: ac.Child("a", ac.Actor()), "not an instance"),
        (lambda: ac.Child("a", ac.Actor, restart="always"), "restart must be one of"),
        (lambda: ac.Child("a", ac.Actor, shutdown=-1), "shutdown must be a number"),
    ],
)
def test_bad_arguments_are_refused(build, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        build()


async def test_a_supervisor_runs_only_once():
    await enter_and_leave(top := ac.Supervisor([]))
    with pytest.raises(ac.InvalidArgument, match="has already run"):
        await enter_and_leave(top)


async def test_spawn_refuses_a_function_that_was_not_called(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        actor = await top["a"].call(itself)
        with pytest.raises(ac.InvalidArgument, match="spawn needs a coroutine"):
            actor.spawn(settle)
