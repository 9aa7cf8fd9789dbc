"""The ways in which asyncio code can get out of hand."""

import asyncio
import weakref

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    actors,
    after,
    begun,
    crash,
    death,
    do,
    enter_and_leave,
    finish,
    is_gone,
    itself,
    leave,
    on_both_loops,
    refuse,
    settle,
)


async def meet_a_cancelled_future(actor):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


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


@pytest.mark.parametrize("late", ["answer", refuse])
@pytest.mark.parametrize("how", ["timeout", "cancel"])
@on_both_loops
async def test_an_abandoned_call_is_still_handled_and_its_reply_dropped(journal, how, late):
    async with ac.Supervisor(journal.children("a"), max_restarts=0) as top:
        top["a"].cast(gate := Gate())
        if how == "timeout":
            with pytest.raises(ac.CallTimeout, match=r"'a' did not answer in 0\.01 s"):
                await top["a"].call(late, timeout=0.01)
        else:
            call = asyncio.create_task(top["a"].call(late))
            await settle()
            call.cancel()
        gate.open()
        assert await top["a"].call("next") == (["next"] if late is refuse else ["answer", "next"])


@on_both_loops
async def test_a_mailbox_that_never_empties_does_not_starve_others(journal):
    spins = []

    async def spin(actor):
        spins.append(None)
        if len(spins) < 100_000:
            actor.lookup("a").cast(spin)

    async with ac.Supervisor(journal.children("ab")) as top:
        top["a"].cast(spin)
        assert await top["b"].call(1) == [1]
        assert 0 < len(spins) < 1000


@on_both_loops
async def test_nothing_that_a_killed_handler_sends_is_delivered(journal):
    outcomes = []

    async def haunt(actor):
        try:
            await Gate()(actor)
        except asyncio.CancelledError:
            actor.checkpoint("stale")
            top["w"].cast("cast")
            for send in (top["w"].send, top["w"].call):
                try:
                    await send("boo")
                except asyncio.CancelledError:
                    outcomes.append("refused")

    async with ac.Supervisor(journal.children("aw")) as top:
        await after(journal, top["a"], haunt)
        top["a"].kill()
        top["w"].cast("from the living")
        await settle()
        assert await top["w"].call("end") == ["from the living", "end"]
        assert await top["a"].call(do(ac.Actor.restore)) is None
    assert (outcomes, top.status().dead_letters) == (["refused"] * 2, 1)


@pytest.mark.parametrize("turns", range(5))
@on_both_loops
async def test_a_cancellation_that_meets_an_answer_is_not_lost(journal, turns):
    async def keep_calling():
        for _ in range(100):
            await top["a"].call(itself)

    async with ac.Supervisor(journal.children("a")) as top:
        caller = asyncio.create_task(keep_calling())
        for _ in range(turns):
            await asyncio.sleep(0)
        caller.cancel()
        await settle()
        assert caller.cancelled()


async def test_a_tree_that_nobody_refers_to_is_not_collected(journal):
    top = weakref.ref(await ac.Supervisor(journal.children("a")).__aenter__())
    assert not await is_gone(top)
    await top().__aexit__()
    assert journal == ["start a", "stop a shutdown"]


async def test_a_task_that_fails_as_its_actor_ends_is_logged(journal, caplog):
    async def work():
        try:
            await Gate()(None)
        finally:
            raise OSError("lost")

    async with ac.Supervisor(journal.children("a")) as top:
        await after(journal, top["a"], do(lambda actor: actor.spawn(work())))
    assert "OSError: lost" in caplog.text


def relay(*names, then=itself):
    """A message that goes from one probe to the next by calls."""
    if not names:
        return then
    return lambda actor: actor.lookup(names[0]).call(relay(*names[1:], then=then))


async def test_a_cycle_of_calls_is_named_at_once(journal, clock):
    async with ac.Supervisor(journal.children("abc"), max_restarts=3) as top:
        error = await death(top["a"].call(relay("b", "c", "a")))
    while isinstance(error, ac.ActorDied):
        error = error.reason
    assert error.names == ("c", "a", "b", "c")


async def test_of_two_actors_that_call_each_other_at_once_one_is_told(journal, clock):
    async def ask_the_other(actor):
        await asyncio.sleep(0)
        try:
            return await top["b" if actor.name == "a" else "a"].call("asked")
        except ac.CallCycle:
            return "cycle"

    async with ac.Supervisor(journal.children("ab")) as top:
        answers = await asyncio.gather(*(top[name].call(ask_the_other) for name in "ab"))
    assert answers == [["asked"], "cycle"]


async def test_a_call_back_is_no_cycle_once_the_first_call_is_deferred_or_from_a_task(journal):
    async def defer_and_call_back(actor):
        actor.defer().send(None)
        actor.kept.append(await top["a"].call("back"))

    async def defer_and_wait(actor):
        actor.spawn(answer(actor.defer()))
        actor.kept.append(await top["a"].call("again"))

    async def answer(reply):
        reply.send(None)

    async with ac.Supervisor(journal.children("ab"), max_restarts=0) as top:
        for message in (defer_and_call_back, defer_and_wait):
            await top["a"].call(relay("b", then=message))
            await settle()
        task = await top["a"].call(do(lambda actor: actor.spawn(top["b"].call(relay("a")))))
        assert (await task).name == "a"
        assert await top["b"].call(0) == [["back"], ["back", "again"], 0]


async def test_calls_with_different_timeouts_each_end_at_their_own(journal, clock):
    async with ac.Supervisor([journal.child("a", shutdown=0)]) as top:
        await top["a"].call(itself, timeout=0.5)
        top["a"].cast(Gate())
        limits = [3, 1, float("inf"), 2, 0, None]
        calls = [await begun(top["a"].call(0, timeout=limit)) for limit in limits]
        for now in range(4):
            assert [call.done() for call in calls] == [n is not None and n <= now for n in limits]
            await clock.advance(1)
    errors = [type(error) for error in await asyncio.gather(*calls, return_exceptions=True)]
    assert errors == [ac.CallTimeout if n in range(4) else ac.ActorDied for n in limits]


@pytest.mark.parametrize("how", ["answer", "timeout", "cancel"])
async def test_nothing_is_kept_of_a_call_that_has_ended(journal, clock, how):
    async with ac.Supervisor(journal.children("a")) as top:
        (a,) = await actors(top, "a")
        call = await begun(top["a"].call(do(lambda a: a.kept.append(a.defer())), timeout=100))
        answer = weakref.ref(*a._ac_cell.belongings)
        await clock.advance(200 if how == "timeout" else 6)
        call.cancel() if how == "cancel" else a.kept[0].send(None)
        await asyncio.gather(call, return_exceptions=True)
        a.kept.clear()
        del call
        assert await is_gone(answer)


async def test_a_reference_does_not_keep_a_dead_actor(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        ref = top["a"]
        old = weakref.ref(await ref.call(itself))
        top["a"].kill()
        assert await is_gone(old)
        assert await ref.call(1) == [1]


@pytest.mark.parametrize("run", [asyncio.run, ac.run], ids=["asyncio", "uvloop"])
def test_a_loop_that_has_ended_is_not_kept(journal, run):
    async def main():
        async with ac.Supervisor(journal.children("a")) as top:
            await top["a"].call(1)
        return weakref.ref(asyncio.get_running_loop())

    assert asyncio.run(is_gone(run(main())))
