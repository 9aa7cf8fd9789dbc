"""Timers, deferred replies, checkpoints and status."""

import asyncio
import threading
import weakref

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    actors,
    after,
    begun,
    do,
    is_gone,
    kill,
    on_both_loops,
    pool,
    refusal,
    template,
)


async def test_a_timer_fires_once_unless_it_is_cancelled_or_its_actor_ends(journal, clock):
    async with ac.Supervisor(journal.children("a")) as top:
        (a,) = await actors(top, "a")
        for seconds in (2, 1, 5, float("inf")):
            a.send_after(seconds, seconds)
        a.send_after(1, "cancelled").cancel()
        await clock.advance(3)
        assert a.kept == [1, 2]
        top["a"].kill()
        a.send_every(1, "too late")
        await clock.advance(9)
        assert await top["a"].call("end") == ["end"]
        assert top.status().dead_letters == 0


async def test_ticks_neither_drift_nor_pile_up(journal, clock):
    async with ac.Supervisor(journal.children("a")) as top:
        (a,) = await actors(top, "a")
        timer, counts = a.send_every(1, "tick"), []
        for seconds in (1.5, 0.5, 10.25, 0.5, 0.25):
            await clock.advance(seconds)
            counts.append(len(a.kept))
        assert counts == [1, 2, 3, 3, 4]
        top["a"].cast(gate := Gate())
        for _ in range(3):
            await clock.advance(1)
        timer.cancel()
        gate.open()
        await clock.advance(9)
        assert len(a.kept) == 5


@on_both_loops
async def test_a_timer_that_has_ended_keeps_nothing(journal):
    class Ring:
        async def __call__(self, actor):
            rung.set()

    async with ac.Supervisor(journal.children("a")) as top:
        (a,), rung, messages = await actors(top, "a"), asyncio.Event(), [Ring(), Ring()]
        weak = [weakref.ref(message) for message in messages]
        a.send_every(100, messages.pop()).cancel()
        a.send_after(0.001, messages.pop())
        await rung.wait()
        assert await is_gone(*weak)


@on_both_loops
async def test_the_first_answer_to_a_deferred_call_counts_from_any_thread(journal):
    async with ac.Supervisor(journal.children("a"), max_restarts=0) as top:
        (a,), defer = await actors(top, "a"), do(lambda a: a.kept.append(a.defer()))
        calls = [await begun(top["a"].call(defer)) for _ in range(2)]
        await after(journal, top["a"], defer)
        for reply, first in zip(a.kept, ["send", "refuse", "send"], strict=True):
            (thread := threading.Thread(target=getattr(reply, first), args=["first"])).start()
            thread.join()  # The loop has had no turn in which to take that answer.
            reply.send("second")
        assert (await calls[0], await refusal(calls[1])) == ("first", "first")


async def test_a_refusal_ends_a_call_that_was_deferred(journal):
    async def waver(actor):
        actor.reply = actor.defer()
        raise ac.Refuse("no")

    async with ac.Supervisor(journal.children("a"), max_restarts=0) as top:
        assert await refusal(top["a"].call(waver)) == "no"
        assert await top["a"].call(do(lambda actor: actor.reply.send(1))) is None


async def test_a_continuation_holds_up_no_start(journal):
    gate = Gate()
    journal.hooks["start a"] = do(lambda actor: actor.continue_with(gate))
    async with ac.Supervisor(journal.children("ab")) as top:
        call = await begun(top["a"].call(1))
        assert not call.done()
        gate.open()
        assert await call == [1]


async def test_a_checkpoint_is_a_copy_that_lasts_until_the_child_is_deleted(journal):
    async def save(actor):
        actor.checkpoint(state := {"seen": [1], "peer": actor.myself()})
        state["seen"].append("after")
        actor.restore()["seen"].append("restored")

    restore = do(lambda actor: actor.restore("nothing"))
    async with ac.Supervisor(journal.children("ab")) as top:
        await top["a"].call(save)
        await after(journal, top["a"], kill)
        await top.terminate_child("a")
        await top.restart_child("a")
        assert await top["a"].call(restore) == {"seen": [1], "peer": top["a"]}
        await top.terminate_child("a")
        await top.delete_child("a")
        await top.start_child(journal.child("a"))
        assert [await top[name].call(restore) for name in "ab"] == ["nothing"] * 2


async def test_status_shows_the_whole_tree_to_any_thread(journal):
    async with ac.Supervisor([journal.child("a"), pool("p", journal.children("x"))]) as top:
        gate = journal.hooks["start x"] = Gate()
        await top.terminate_child("a")
        await after(journal, top["p/x"], kill)
        for name in ("a", "p/x", "p/x"):
            top[name].cast(1)
        status = await asyncio.to_thread(top.status)
        gate.open()
    x = ac.Status("x", "Probe", "starting", restarts=1, mailbox=2)
    a, p = (
        ac.Status("a", "Probe", "stopped", 0, 0),
        ac.Status("p", "Supervisor", "running", 0, 0, 0, (x,)),
    )
    assert status == ac.Status("supervisor", "Supervisor", "running", 0, 0, 1, (a, p))


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda a: a.send_after(-1, None), "seconds must be a number"),
        (lambda a: a.send_every(0, None), "seconds must be a number, above 0"),
        (lambda a: a.link("b"), "needs a reference"),
        (lambda a: a.monitor(a), "needs a reference"),
        (lambda a: a.spawn_link(ac.Actor), "a new instance"),
        (lambda a: a.spawn_link(a), "a new instance"),
        (lambda a: a.stop(ValueError()), "reason must be text"),
        (lambda a: a.defer(), "works only in handle"),
        (lambda a: a.lookup(1), "must be text"),
        (lambda a: a.lookup("b@far"), "in no node"),
        (lambda a: a.supervisor()[1], "must be text"),
        (lambda a: a.supervisor().checkpoint(1), "only a supervisor's child"),
        (lambda a: a.supervisor().supervisor(), "has none above it"),
        (lambda a: a.supervisor().terminate_child(None), "must be text"),
        (lambda a: a.supervisor().terminate_child("a/b"), "is no supervisor"),
        (lambda a: a.supervisor().start_child({}), "must be a Child"),
        (lambda a: a.supervisor().start_child([1], under="p"), "dict of kwargs"),
    ],
)
async def test_misuse_is_refused_and_harms_nobody(journal, misuse, complaint):
    members = ac.Child("p", ac.Pool, kwargs={"template": template(journal)})
    async with ac.Supervisor([journal.child("a"), members], max_restarts=0) as top:
        (a,) = await actors(top, "a")
        with pytest.raises(ac.InvalidArgument, match=complaint):
            await misuse(a)
        assert await top["a"].call(1) == [1]
