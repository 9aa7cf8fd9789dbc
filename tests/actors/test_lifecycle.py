"""Starting and stopping, and the ways in which asyncio code can get out of hand."""

import asyncio
import sys

import pytest

import actorcomm as ac
from tests.actors.probes import Gate, crash, death, finish, itself, on_both_loops, pool, settle


async def leave(actor):
    sys.exit(3)


async def meet_a_cancelled_future(actor):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def enter_and_leave(supervisor):
    async with supervisor:
        pass


@on_both_loops
async def test_children_start_in_order_and_stop_in_reverse_one_at_a_time(journal):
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


@pytest.mark.parametrize(("hook", "cause"), [(crash, ValueError), (leave, SystemExit)])
@on_both_loops
async def test_a_failed_start_stops_earlier_children_and_is_not_retried(journal, hook, cause):
    journal.hooks["start c"] = hook
    with pytest.raises(ac.StartFailed, match=f"'c' failed to start: {cause.__name__}") as caught:
        await enter_and_leave(ac.Supervisor(journal.children("abcd"), max_restarts=9))
    assert isinstance(caught.value.__cause__, cause)
    assert journal == ["start a", "start b", "start c", "stop b shutdown", "stop a shutdown"]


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


@pytest.mark.parametrize("stuck", ["start b", "stop b shutdown"])
@on_both_loops
async def test_cancelling_a_start_or_a_stop_leaves_no_task_behind(journal, stuck):
    before = asyncio.all_tasks()
    gate = journal.hooks[stuck] = Gate()
    task = asyncio.create_task(enter_and_leave(ac.Supervisor(journal.children("ab"))))
    await gate.reached.wait()
    task.cancel()
    await settle()
    assert task.cancelled()
    assert asyncio.all_tasks() == before


@on_both_loops
async def test_a_shutdown_waits_for_the_messages_ahead_of_it(journal):
    async def work(actor):
        await settle()
        journal.append("worked")

    async with ac.Supervisor(journal.children("a")) as top:
        top["a"].cast(work)
        top["a"].cast(work)
    assert journal == ["start a", "worked", "worked", "stop a shutdown"]


@pytest.mark.parametrize(("shutdown", "limit"), [(None, 5), (60, 60)])
async def test_a_child_that_does_not_stop_in_time_is_killed(journal, clock, shutdown, limit):
    top = ac.Supervisor([journal.child("a"), journal.child("b", shutdown=shutdown)])
    await top.__aenter__()
    call = asyncio.create_task(death(top["b"].call(Gate(), timeout=None)))
    leaving = asyncio.create_task(top.__aexit__())
    await clock.advance(limit - 0.1)
    assert journal.take() == ["start a", "start b"]
    await clock.advance(0.2)
    assert (call.result().reason, journal, leaving.done()) == ("killed", ["stop a shutdown"], True)


async def test_a_supervisor_has_all_the_time_it_needs_to_stop(journal, clock):
    gate = journal.hooks["stop x shutdown"] = Gate()
    children = [pool("p", [journal.child("w"), journal.child("x", shutdown=float("inf"))])]
    leaving = asyncio.create_task(enter_and_leave(ac.Supervisor(children)))
    await clock.advance(1e6)
    assert not leaving.done()
    gate.open()
    await leaving
    assert journal[2:] == ["stop x shutdown", "stop w shutdown"]


@on_both_loops
async def test_a_shutdown_of_zero_kills_without_cleanup(journal):
    await enter_and_leave(ac.Supervisor([journal.child("a", shutdown=0)]))
    assert journal == ["start a"]


@on_both_loops
async def test_a_crash_while_stopping_is_logged_and_the_rest_still_stop(journal, caplog):
    journal.hooks["stop b shutdown"] = crash
    await enter_and_leave(ac.Supervisor(journal.children("ab")))
    assert journal[2:] == ["stop b shutdown", "stop a shutdown"]
    assert "actor 'b' crashed" in caplog.text


async def test_a_crash_in_on_stop_does_not_hide_the_first(journal):
    journal.hooks["stop a ValueError"] = leave
    async with ac.Supervisor(journal.children("a")) as top:
        assert isinstance((await death(top["a"].call(crash))).reason, ValueError)


@pytest.mark.parametrize("how", ["kill", "shutdown"])
@on_both_loops
async def test_an_actor_that_swallows_cancellation_is_dead_all_the_same(journal, how):
    first, second = Gate(), Gate()

    async def stubborn(actor):
        try:
            await first(actor)
        except asyncio.CancelledError:
            await second(actor)
        return "from the grave"

    async with ac.Supervisor(
        [journal.child("a", shutdown=0.01 if how == "shutdown" else 0)]
    ) as top:
        calls = asyncio.gather(death(top["a"].call(stubborn)), death(top["a"].call(crash)))
        await first.reached.wait()
        if how == "kill":
            top["a"].kill()
            await settle()
            assert await top["a"].call("new") == ["new"]
    assert [(died.reason, died.delivered) for died in await calls] == [
        ("killed", True),
        ("killed", False),
    ]
    await second.reached.wait()
    second.open()
    await settle()
    assert set(journal) == {"start a"}


@pytest.mark.parametrize("turns", range(6))
@on_both_loops
async def test_a_kill_at_any_point_of_a_restart_is_survived(journal, turns):
    async with ac.Supervisor(journal.children("a"), max_restarts=2) as top:
        top["a"].kill()
        for _ in range(turns):
            await asyncio.sleep(0)
        top["a"].kill()
        await settle()
        assert await top["a"].call(1) == [1]


@pytest.mark.parametrize(
    ("message", "reason"), [(leave, SystemExit), (meet_a_cancelled_future, asyncio.CancelledError)]
)
@on_both_loops
async def test_an_exit_or_a_stray_cancellation_is_an_ordinary_crash(journal, message, reason):
    async with ac.Supervisor([journal.child("a", restart="transient")]) as top:
        assert isinstance((await death(top["a"].call(message))).reason, reason)
        await settle()
        assert journal == ["start a", f"stop a {reason.__name__}", "start a"]


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize(("work", "reason"), [(crash, "ValueError"), (leave, "SystemExit")])
@on_both_loops
async def test_a_spawned_task_that_raises_crashes_its_actor(journal, work, reason, busy):
    async def spawn(actor):
        actor.spawn(work(actor))
        if busy:
            await Gate()(actor)

    async with ac.Supervisor(journal.children("a")) as top:
        top["a"].cast(spawn)
        await settle()
        assert journal == ["start a", f"stop a {reason}", "start a"]


@pytest.mark.parametrize("ending", [finish, crash, None])
@on_both_loops
async def test_spawned_tasks_end_with_their_actor(journal, ending):
    async def spawn(actor):
        return actor, actor.spawn(Gate()(actor)), actor.spawn(asyncio.sleep(0, "result"))

    async with ac.Supervisor(journal.children("a")) as top:
        actor, endless, brief = await top["a"].call(spawn)
        assert await brief == "result"
        assert await top["a"].call(1) == [1]
        top["a"].cast(ending) if ending else top["a"].kill()
        await settle()
        too_late = actor.spawn(crash(actor))
        await settle()
        assert (endless.cancelled(), too_late.cancelled()) == (True, True)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: ac.Supervisor([ac.Child("a", ac.Actor)] * 2), "two children are named 'a'"),
        (lambda: ac.Supervisor([ac.Actor]), "each child must be a Child"),
        (lambda: ac.Supervisor([], "one_for_some"), "strategy must be one of one_for_one"),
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
