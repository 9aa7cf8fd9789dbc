"""Calls and mailboxes, as in OTP."""

import asyncio

import pytest

import actorcomm as ac
from tests.actors.probes import (
    Gate,
    actors,
    begun,
    crash,
    crash_times,
    death,
    do,
    on_both_loops,
    refusal,
    settle,
)


@on_both_loops
async def test_otp_40_messages_are_handled_one_at_a_time_in_order(journal):
    async def slow(actor):
        actor.kept.append("in")
        await settle()
        actor.kept.append("out")

    async def start(actor):
        for message in (*range(200), slow):
            actor.myself().cast(message)
        await slow(actor)

    journal.hooks["start a"] = start
    async with ac.Supervisor(journal.children("a")) as top:
        assert await top["a"].call("end") == ["in", "out", *range(200), "in", "out", "end"]


async def test_otp_41_a_failed_start_frees_the_name_and_runs_no_on_stop(journal):
    journal.hooks["start a"] = crash_times(1)
    async with ac.Supervisor([]) as top:
        with pytest.raises(ac.StartFailed):
            await top.start_child(journal.child("a"))
        await top.start_child(journal.child("a"))
        await refusal(top.start_child(journal.child("a")))
        assert journal == ["start a", "start a"]


@on_both_loops
async def test_otp_42_a_continuation_goes_first_and_a_reply_can_be_deferred(journal):
    async def go_on(actor):
        actor.continue_with("first")
        actor.continue_with("second")
        actor.reply = actor.defer()
        return "no answer"

    async with ac.Supervisor(journal.children("a")) as top:
        deferred = asyncio.create_task(top["a"].call(go_on))
        assert await asyncio.create_task(top["a"].call("third")) == ["first", "second", "third"]
        assert not deferred.done()
        top["a"].cast(do(lambda actor: actor.reply.send("later")))
        assert await deferred == "later"


@on_both_loops
async def test_otp_43_a_handler_that_raises_runs_on_stop_and_fails_its_caller(journal, caplog):
    async with ac.Supervisor(journal.children("a")) as top:
        died = await death(top["a"].call(crash))
        assert journal[:2] == ["start a", "stop a ValueError"]
    assert died.reason is died.__cause__
    assert str(died) == "actor 'a' ended (ValueError: boom) while handling the message"
    assert "actor 'a' crashed" in caplog.text


@on_both_loops
async def test_otp_44_every_actor_finishes_its_queue_and_runs_on_stop(journal):
    async def work(actor):
        await settle()
        journal.append("worked")

    async with ac.Supervisor(journal.children("a")) as top:
        top["a"].cast(work)
        top["a"].cast(work)
    assert journal == ["start a", "worked", "worked", "stop a shutdown"]


async def test_otp_45_a_call_times_out_after_five_seconds_and_is_still_handled(journal, clock):
    async with ac.Supervisor(journal.children("a")) as top:
        top["a"].cast(gate := Gate())
        call = await begun(top["a"].call("slow"))
        await clock.advance(4.9)
        assert not call.done()
        await clock.advance(0.2)
        assert (type(call.exception()), call.exception().delivered) == (ac.CallTimeout, True)
        gate.open()
        assert await top["a"].call("next") == ["slow", "next"]


async def test_otp_46_a_late_reply_never_reaches_the_callers_mailbox(journal, clock):
    async with ac.Supervisor(journal.children("ab"), max_restarts=0) as top:
        gate = Gate()

        async def ask(actor):
            with pytest.raises(ac.CallTimeout):
                await top["b"].call(gate, timeout=1)

        top["a"].cast(ask)
        await clock.advance(2)
        gate.open()
        await settle()
        assert (await top["a"].call(1), await top["b"].call(2)) == ([1], [2])


async def test_otp_47_a_call_to_nobody_or_to_oneself_fails_at_once(journal, clock):
    async def call_myself(actor):
        actor.myself().cast("cast")
        with pytest.raises(ac.CallCycle, match="'a' cannot call itself"):
            await actor.myself().call("call")

    async with ac.Supervisor(journal.children("ab")) as top:
        await top.terminate_child("b")
        gone = await death(top["b"].call(1))
        assert (gone.reason, gone.delivered) == ("noproc", False)
        await top["a"].call(call_myself)
        assert await top["a"].call("end") == ["cast", "end"]


async def test_otp_48_a_death_fails_every_open_call_at_once(journal, clock):
    async with ac.Supervisor(journal.children("a")) as top:
        messages = (do(ac.Actor.defer), crash, "queued")
        deaths = await asyncio.gather(*(death(top["a"].call(message)) for message in messages))
    assert [died.delivered for died in deaths] == [True, True, False]
    assert [str(died.reason) for died in deaths] == ["boom"] * 3


async def test_otp_49_a_cast_to_nobody_is_no_error(journal):
    async with ac.Supervisor(journal.children("a")) as top:
        await top.terminate_child("a")
        assert top["a"].cast(1) is None
    assert top["a"].cast(2) is None
    assert top.status().dead_letters == 2


@on_both_loops
async def test_otp_50_references_follow_a_restart_but_state_mail_and_ties_do_not(journal):
    async with ac.Supervisor(journal.children("aw"), max_restarts=2) as top:
        ref, (watcher,) = top["a"], await actors(top, "w")
        watcher.trap_exits = True
        watcher.link(ref)
        watcher.monitor(ref)
        for _ in range(2):
            for message in ("before", crash, "after"):
                ref.cast(message)
            await settle()
            assert await ref.call("new") == ["new"]
        assert [type(signal) for signal in watcher.kept] == [ac.Exit, ac.Down]


@on_both_loops
async def test_otp_51_a_call_during_a_restart_gets_noproc_and_then_waits_for_the_start(journal):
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
