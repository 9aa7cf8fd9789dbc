"""Calls, casts and mailboxes."""

import asyncio
import gc
import weakref

import pytest

import actorcomm as ac
from actorcomm.actors import call_until_answered
from tests.actors.probes import Gate, crash, death, finish, on_both_loops, pool, settle


async def refuse(actor):
    raise ac.Refuse({"code": 7})


@on_both_loops
async def test_messages_are_handled_one_at_a_time_in_order(journal):
    async def slow(actor):
        actor.kept.append("in")
        await settle()
        actor.kept.append("out")

    async with ac.Supervisor(journal.children("a")) as top:
        for message in (slow, *range(200), slow):
            assert top["a"].cast(message) is None
        assert await top["a"].call("end") == ["in", "out", *range(200), "in", "out", "end"]


@on_both_loops
async def test_a_refusal_fails_one_call_and_nothing_else(journal, caplog):
    async with ac.Supervisor(journal.children("a"), max_restarts=0) as top:
        top["a"].cast(1)
        with pytest.raises(ac.Refuse) as caught:
            await top["a"].call(refuse)
        top["a"].cast(refuse)
        assert await top["a"].call(2) == [1, 2]
    assert caught.value.reason == {"code": 7}
    assert "'a' refused a cast" in caplog.text


async def test_actors_without_a_handler_refuse():
    async with ac.Supervisor([ac.Child("bare", ac.Actor), pool("pool", [])]) as top:
        for name, text in [("bare", "handles no messages"), ("pool", "must be a Child")]:
            with pytest.raises(ac.Refuse, match=text):
                await top[name].call("hello")


@on_both_loops
async def test_a_crash_fails_the_call_in_hand_and_those_queued(journal, caplog):
    async with ac.Supervisor(journal.children("a")) as top:
        calls = [death(top["a"].call(message, timeout=None)) for message in (crash, "queued")]
        in_hand, queued = await asyncio.gather(*calls)
        assert journal[:2] == ["start a", "stop a ValueError"]
    assert (in_hand.delivered, queued.delivered) == (True, False)
    assert in_hand.reason is in_hand.__cause__ is queued.reason
    assert str(in_hand) == "actor 'a' ended (ValueError: boom) while handling the message"
    assert "actor 'a' crashed" in caplog.text


@on_both_loops
async def test_stop_answers_the_current_call_and_no_later_one(journal):
    async with ac.Supervisor([journal.child("a", restart="transient")]) as top:
        answer, later = await asyncio.gather(top["a"].call(finish), death(top["a"].call(1)))
        assert (answer, later.reason, later.delivered) == (None, "normal", False)
        gone = await death(top["a"].call(2, timeout=None))
        assert (gone.reason, gone.delivered) == ("noproc", False)
        top["a"].cast(3)
        top["a"].kill()
    assert journal == ["start a", "stop a normal"]


@on_both_loops
async def test_a_restart_gives_fresh_state_and_an_empty_mailbox(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        ref = top["a"]
        for message in ("before", crash, "after"):
            ref.cast(message)
        await settle()
        assert await ref.call("new") == ["new"]


@on_both_loops
async def test_a_call_during_a_restart_gets_noproc_and_then_waits_for_the_start(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        gate = journal.hooks["start a"] = Gate()
        top["a"].kill()
        assert (await death(top["a"].call(1))).reason == "noproc"
        await gate.reached.wait()
        call = asyncio.create_task(top["a"].call(2))
        await settle()
        assert not call.done()
        gate.open()
        assert await call == [2]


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


async def test_a_call_times_out_after_five_seconds_by_default(journal, clock):
    async with ac.Supervisor(journal.children("a")) as top:
        call = asyncio.create_task(top["a"].call(gate := Gate()))
        await clock.advance(4.9)
        assert not call.done()
        await clock.advance(0.2)
        assert isinstance(call.exception(), ac.CallTimeout)
        gate.open()


@pytest.mark.parametrize("timeout", ["5", -1, float("nan")])
async def test_a_bad_timeout_is_refused_before_the_message_is_sent(journal, timeout):
    async with ac.Supervisor(journal.children("a")) as top:
        with pytest.raises(ac.InvalidArgument, match="timeout must be a number"):
            await top["a"].call("first", timeout=timeout)
        assert await top["a"].call("second") == ["second"]


@on_both_loops
async def test_an_actor_may_cast_to_itself_but_not_call_itself(journal):
    async def both(actor):
        actor.lookup("a").cast("cast")
        with pytest.raises(ac.InvalidArgument, match="cannot call itself"):
            await actor.lookup("a").call("call", timeout=None)

    async with ac.Supervisor(journal.children("a")) as top:
        await top["a"].call(both)
        assert await top["a"].call("end") == ["cast", "end"]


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


async def test_an_idle_actor_keeps_neither_message_nor_answer(journal):
    class Echo:
        async def __call__(self, actor):
            return self

    async with ac.Supervisor(journal.children("a")) as top:
        answer = weakref.ref(await top["a"].call(Echo()))
        await settle()
        gc.collect(1)
        assert answer() is None


@on_both_loops
async def test_lookup_takes_the_nearest_name_and_paths_follow_restarts(journal):
    def ask(name):
        return lambda actor: actor.lookup(name).call(f"for {name}")

    children = [*journal.children(["twin", "uncle"]), pool("p", journal.children(["twin", "me"]))]
    async with ac.Supervisor(children) as top:
        me = top["p/me"]
        assert await me.call(ask("twin")) == ["for twin"]
        assert await me.call(ask("uncle")) == ["for uncle"]
        assert await top["uncle"].call(ask("p/twin")) == ["for twin", "for p/twin"]
        assert await top["twin"].call("mine") == ["mine"]
        top["p"].kill()
        assert await call_until_answered(me, "again") == ["again"]
        assert "has a child 'nobody'" in str((await death(me.call(ask("nobody")))).reason)


@pytest.mark.parametrize("name", ["b", "", "p/b", "a/a", "p/a/a", "p/"])
async def test_an_unknown_name_is_refused(journal, name):
    async with ac.Supervisor([journal.child("a"), pool("p", journal.children("a"))]) as top:
        with pytest.raises(ac.InvalidArgument, match=f"no child {name!r}"):
            top[name]


@on_both_loops
async def test_call_until_answered_outlasts_many_kills(journal):
    async def die_ten_times(actor):
        if journal.count("start a") <= 10:
            actor.lookup("a").kill()
        return journal.count("start a")

    async with ac.Supervisor(journal.children("a"), max_restarts=10) as top:
        assert await call_until_answered(top["a"], die_ten_times) == 11


@pytest.mark.parametrize(("max_restarts", "tries"), [(100, 3), (1, 2), (0, 1)])
@on_both_loops
async def test_call_until_answered_gives_up_on_a_poisonous_message(journal, max_restarts, tries):
    async with ac.Supervisor(journal.children("a"), max_restarts=max_restarts) as top:
        await death(call_until_answered(top["a"], crash))
    assert journal.count("stop a ValueError") == tries


@pytest.mark.parametrize(
    ("called", "ended", "ending"),
    [
        ("once", "once", crash),
        ("once", "a", crash),
        ("done", "done", finish),
        ("p/x", "p/x", crash),
        ("q/y", "q/y", crash),
    ],
)
@on_both_loops
async def test_call_until_answered_does_not_wait_for_an_actor_that_is_gone_for_good(
    journal, called, ended, ending
):
    children = [
        journal.child("a"),
        journal.child("once", restart="temporary"),
        journal.child("done", restart="transient"),
        pool("p", [journal.child("x", restart="temporary")]),
        pool("q", journal.children("y"), "transient", max_restarts=0),
    ]
    async with ac.Supervisor(children, "one_for_all") as top:
        top[ended].cast(ending)
        await settle()
        assert (await death(call_until_answered(top[called], 1))).reason == "noproc"
