"""Full mailboxes, senders that wait for room, and dead letters."""

import asyncio
import weakref

import pytest

import actorcomm as ac
from actorcomm.actors import call_until_answered
from tests.actors.probes import (
    Gate,
    Thing,
    actors,
    begun,
    death,
    finish,
    is_gone,
    on_both_loops,
    pool,
    settle,
)


@on_both_loops
async def test_a_full_mailbox_refuses_messages_but_not_a_shutdown(journal):
    async def note(actor):
        journal.append("handled")

    async with ac.Supervisor([journal.child("a", mailbox=3)]) as top:
        top["a"].cast(gate := Gate())
        await gate.reached.wait()
        for _ in range(3):
            top["a"].cast(note)
        with pytest.raises(ac.MailboxFull, match="'a' has 3 messages waiting"):
            top["a"].cast(note)
        with pytest.raises(ac.CallTimeout, match="never delivered") as caught:
            await top["a"].call(note, timeout=0.001)
        assert not caught.value.delivered
        opening = asyncio.create_task(settle())
        opening.add_done_callback(lambda _: gate.open())
    assert journal == ["start a", "handled", "handled", "handled", "stop a shutdown"]


async def hold(ref, *messages):
    """Block an actor, with these messages behind it. Returns the gate."""
    ref.cast(gate := Gate())
    await gate.reached.wait()
    for message in messages:
        ref.cast(message)
    return gate


@pytest.mark.parametrize(
    ("limit", "nbytes", "most"), [(4, 0, 4), (None, 0, 1024), (None, 2**24, 4)]
)
@on_both_loops
async def test_a_fast_sender_stays_a_fixed_way_ahead(journal, limit, nbytes, most):
    depths = []

    class Work(Thing):
        async def __call__(self, actor):
            depths.append(actor.mailbox_depth())
            await asyncio.sleep(0)

    async with ac.Supervisor([journal.child("a", mailbox=limit)]) as top:
        for _ in range(2 * most + 9):
            await top["a"].send(Work(nbytes))
    assert len(depths) == 2 * most + 9
    assert most - 1 <= max(depths) <= most + 1  # One more may be the request to stop.


@on_both_loops
async def test_senders_and_callers_get_room_in_the_order_they_came(journal):
    async with ac.Supervisor([journal.child("a", mailbox=1)]) as top:
        gate = await hold(ref := top["a"], 0)
        waiting = asyncio.gather(ref.send(1), ref.call(2), ref.send(3), ref.call(4))
        await settle()
        gate.open()
        assert await waiting == [None, [0, 1, 2], None, [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("verb", ["send", "call"])
@pytest.mark.parametrize("how", ["cancel", "timeout", "kill the sender"])
async def test_a_sender_that_gives_up_takes_its_message_back(journal, clock, verb, how):
    async with ac.Supervisor([journal.child("a", mailbox=1), journal.child("s")]) as top:
        gate, things = await hold(top["a"], 0), [Thing()]
        thing = weakref.ref(things[0])

        async def send(_):
            with pytest.raises(ac.CallTimeout, match="never delivered") as caught:
                await getattr(top["a"], verb)(things.pop(), timeout=1)
            assert not caught.value.delivered

        first = await begun(send(None) if how == "cancel" else top["s"].call(send))
        second = await begun(top["a"].call(2))
        if how == "timeout":
            await clock.advance(1)
            await first
        else:
            first.cancel() if how == "cancel" else top["s"].kill()
        await asyncio.gather(first, return_exceptions=True)
        del first
        assert await is_gone(thing)
        gate.open()
        assert await second == [0, 2]


@pytest.mark.parametrize("ending", [ac.Ref.kill, None])
@on_both_loops
async def test_senders_that_wait_fail_with_their_actor(journal, ending):
    async with ac.Supervisor([journal.child("a", mailbox=1, shutdown=0)]) as top:
        await hold(ref := top["a"], 0)
        waiting = await begun(
            asyncio.wait_for(asyncio.gather(death(ref.send(1)), death(ref.call(2))), None)
        )
        if ending:
            ending(ref)
            assert await call_until_answered(ref, 3) == [3]
    assert [(died.reason, died.delivered) for died in await waiting] == [("killed", False)] * 2
    assert (await death(ref.send(4))).reason == "noproc"


async def test_waiting_for_room_that_only_the_sender_could_make_raises(journal, clock):
    async def flood(actor):
        for number in range(2):
            await top["a"].send(number)
        with pytest.raises(ac.CallCycle):
            await top["a"].send(2)

    async with ac.Supervisor([journal.child("a", mailbox=2), journal.child("b")]) as top:
        await top["a"].call(flood)
        await top["a"].call(lambda _: top["b"].call(flood))
        assert await top["a"].call("end") == [0, 1, 0, 1, "end"]


async def test_a_full_mailbox_takes_signals_and_replies(journal, clock):
    async def ask(actor):
        actor.monitor(top["b"])
        actor.send_after(0, "tick")
        actor.myself().cast("fills it")
        await settle()
        await top["b"].call(finish)
        await settle()

    async with ac.Supervisor([journal.child("a", mailbox=1), journal.child("b")]) as top:
        await top["a"].call(ask)
        filler, tick, down, _ = await top["a"].call("end")
        assert (filler, tick, down.reason) == ("fills it", "tick", "normal")


async def test_missed_casts_go_to_the_nearest_taker_of_dead_letters(journal, clock):
    children = [journal.child("post"), pool("p", [journal.child("a", backoff=1)], "temporary")]
    async with ac.Supervisor(children, dead_letters="post") as top:
        (a,) = await actors(top, ["p/a"])
        await hold(ref := top["p/a"], "queued")
        a.continue_with("no mail")
        call = await begun(death(ref.call("its caller is told")))
        ref.kill()
        ref.cast("restarting")
        await call
        assert top.status().children[1].dead_letters == 2
        top["p"].kill()
        ref.cast("gone")
        assert (await top["post"].call(None))[:-1] == [
            ac.DeadLetter("p/a", "queued", "killed"),
            ac.DeadLetter("p/a", "restarting", "noproc"),
            ac.DeadLetter("p/a", "gone", "noproc"),
        ]


async def test_dead_letters_breed_no_more_of_their_kind(journal):
    children = [journal.child("post", mailbox=1), journal.child("a")]
    async with ac.Supervisor(children, dead_letters="post") as top:
        await top.terminate_child("a")
        await hold(top["post"])
        for number in range(3):
            top["a"].cast(number)
        assert top.status().children[0].mailbox == 1
        top["post"].kill()
        assert await call_until_answered(top["post"], "end") == ["end"]


async def test_a_cast_from_a_thread_to_a_full_mailbox_is_a_dead_letter_and_warns(journal, caplog):
    async with ac.Supervisor([journal.child("a", mailbox=1), journal.child("b")]) as top:
        await top.terminate_child("b")
        for _ in range(4):
            top["b"].cast("quiet")
        gate = await hold(top["a"], 0)
        await asyncio.to_thread(top["a"].cast, 1)
        gate.open()
        assert await top["a"].call(2) == [0, 2]
    assert caplog.messages == ["a message (int) for actor 'a' was never handled (mailbox full)"]
