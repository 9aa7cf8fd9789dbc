"""Refusals, names and calls that are made again."""

import asyncio
import gc
import weakref

import pytest

import actorcomm as ac
from actorcomm.actors import call_until_answered
from tests.actors.probes import (
    Gate,
    begun,
    crash,
    death,
    finish,
    on_both_loops,
    pool,
    refuse,
    settle,
)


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
async def test_stop_answers_the_current_call_and_no_later_one(journal):
    async with ac.Supervisor([journal.child("a", restart="transient")]) as top:
        answer, later = await asyncio.gather(top["a"].call(finish), death(top["a"].call(1)))
        assert (answer, later.reason, later.delivered) == (None, "normal", False)
        gone = await death(top["a"].call(2, timeout=None))
        assert (gone.reason, gone.delivered) == ("noproc", False)
        top["a"].cast(3)
        top["a"].kill()
    assert journal == ["start a", "stop a normal"]


@pytest.mark.parametrize("timeout", ["5", -1, float("nan")])
async def test_a_bad_timeout_is_refused_before_the_message_is_sent(journal, timeout):
    async with ac.Supervisor(journal.children("a")) as top:
        with pytest.raises(ac.InvalidArgument, match="timeout must be a number"):
            await top["a"].call("first", timeout=timeout)
        assert await top["a"].call("second") == ["second"]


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
    async with ac.Supervisor(children, strategy="one_for_all") as top:
        top[ended].cast(ending)
        await settle()
        assert (await death(call_until_answered(top[called], 1))).reason == "noproc"


@pytest.mark.parametrize("slow", ["start x", "stop x shutdown"])
async def test_call_until_answered_outlasts_a_slow_restart_of_the_supervisor(journal, slow):
    children = [journal.child("a"), pool("p", journal.children("xy"))]
    async with ac.Supervisor(children, strategy="one_for_all") as top:
        gate = journal.hooks[slow] = Gate()
        top["a"].kill()
        await gate.reached.wait()
        call = await begun(call_until_answered(top["p/y"], 1))
        gate.open()
        assert await call == [1]
