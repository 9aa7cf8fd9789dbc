"""A reference to an actor on another node does what a local one does."""

import asyncio
import gc

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.cluster import inbound, tethers
from tests.cluster.nodes import SECRET, Probe, death, do, until


async def test_casts_sends_and_calls_keep_their_order_while_the_connection_opens(site):
    b = await site.node("b")
    far = (await site.node("a", b)).ref("pool/worker@b")
    for number in range(0, 300, 3):
        far.cast(number)
        await far.send(number + 1)
        assert await far.call(number + 2) == number + 2
    assert b.actor("pool/worker").kept == list(range(300))


async def test_a_large_message_and_its_answer_are_copies_among_small_ones(site):
    a, b = await site.pair()
    far, array = a.ref("x@b"), np.arange(700_001.0)
    far.cast(array)
    array += 1
    answers = await asyncio.gather(far.call(1), far.call([array, b"z" * 300_000]), far.call(2))
    assert answers[::2] == [1, 2]
    np.testing.assert_array_equal(answers[1][0], array)
    np.testing.assert_array_equal(b.actor().kept[0], array - 1)


async def test_a_crash_arrives_as_text_and_fails_the_calls_behind_it(site):
    a, _ = await site.pair()
    far = a.ref("x@b")
    (reason, delivered), queued = await asyncio.gather(
        death(far.call(do("crash"))), death(far.call(1))
    )
    assert isinstance(reason, ac.RemoteError)
    assert (reason.type_name, reason.text, delivered) == ("KeyError", "'as asked'", True)
    assert "in crash" in reason.traceback
    assert queued[1] is False
    assert await far.call("restarted") == "restarted"


async def test_a_missing_actor_is_noproc(site):
    a, _ = await site.pair()
    for name in "nobody@b", "x/below@b", "#admin@b":
        assert await death(a.ref(name).call(1)) == ("noproc", False)
    a.actor().monitor(a.ref("nobody@b"))
    assert (await until(lambda: a.actor().kept))[0].reason == "noproc"


async def test_refusals_and_deferred_replies(site):
    a, _ = await site.pair()
    far = a.ref("x@b")
    with pytest.raises(ac.Refuse, match="as asked") as refusal:
        await far.call(do("refuse", ("busy", 3)))
    assert refusal.value.reason == ("busy", 3)
    first, second = (asyncio.create_task(far.call(do("put_off"))) for _ in range(2))
    await asyncio.sleep(0)
    await far.call(do("answer", 7))
    assert await first == 7
    far.kill()
    assert await death(second) == ("killed", True)


async def test_a_timeout_says_whether_the_message_left_and_frees_its_room(site, monkeypatch):
    monkeypatch.setattr(inbound, "SWEEP_EVERY_S", 0.01)
    b = await site.node("b")
    a = await site.node("a")
    far = a.ref(f"x@{b.address}")
    with pytest.raises(ac.CallTimeout) as queued_here:
        await far.call("never", timeout=0)
    await far.call("connected")
    with pytest.raises(ac.CallTimeout) as sent:
        await far.call(do("put_off"), timeout=0.01)
    assert (queued_here.value.delivered, sent.value.delivered) == (False, True)
    await until(lambda: not far.peer.connection.outbound._pending)
    await far.call(do("answer", "late"))
    assert b.actor().kept == ["connected"]


async def test_what_cannot_be_encoded_fails_only_its_own_call(site):
    a, b = await site.pair()
    far, actor = a.ref("x@b"), b.actor()
    with pytest.raises(ac.InvalidArgument, match=r"message\[0\] is a set.*@actorcomm.message"):
        far.cast([{1}])
    with pytest.raises(ac.InvalidArgument, match="is a function"):
        await far.call(death)
    with pytest.raises(ac.RemoteError, match="handled the message, but its answer is a set"):
        await far.call(do("unfit"))
    assert await far.call(1) == 1
    assert b.actor() is actor


@pytest.mark.parametrize(
    ("route", "cycle"),
    [
        (["x@b", "x@a"], ["x", "x", "x"]),
        (["y", "x@b", "y", "x@a"], ["x", "y", "x", "y", "x"]),
        (["x@b", "y@a", "x"], ["x", "x", "y", "x"]),
        (["x@b", "y@a"], None),
    ],
)
async def test_a_call_cycle_across_nodes_fails_at_once(site, route, cycle):
    a, _ = await site.pair()
    outcome = await a.top["x"].call(do("relay", route, None))
    assert (outcome and [name.partition("@")[0] for name in outcome]) == cycle


async def test_a_link_kills_across_nodes_unless_it_was_removed(site):
    a, b = await site.pair()
    unlinked, linked = a.actor(), a.actor("y")
    linked.trap_exits = False
    for actor in unlinked, linked:
        actor.link(a.ref("x@b"))
    unlinked.unlink(a.ref("x@b"))
    unlinked.monitor(a.ref("x@b")).cancel()
    linked.link(a.ref("y@b"))
    a.ref("x@b").cast(do("crash"))
    (exit,) = await until(lambda: b.actor("y").kept)
    assert (exit.ref, exit.reason.type_name) == (b.ref("y@a"), "KeyError")
    assert unlinked.kept == []


async def test_an_actor_that_ends_while_its_link_waits_for_the_connection_is_heard_of(site):
    b = await site.node("b")
    a = await site.node("a")
    a.actor().link(a.ref(f"x@{b.address}"))
    a.top["x"].kill()
    assert await until(lambda: b.actor().kept) == [ac.Exit(b.ref("x@a"), "killed")]


async def test_ties_past_the_limit_fire(site, monkeypatch):
    monkeypatch.setattr(tethers, "MAX_TIES", 3)
    a, _ = await site.pair()
    monitors = [a.actor().monitor(a.ref("x@b")) for _ in range(4)]
    await a.ref("x@b").call(1)
    assert [(down.monitor, down.reason[:12]) for down in a.actor().kept] == [
        (monitors[3], "system_limit")
    ]


async def test_references_travel_and_stay_equal(site):
    a, b = await site.pair()
    far = a.ref("x@b")
    assert await far.call(a.top["pool/worker"]) == a.top["pool/worker"] == a.ref("pool/worker@a")
    assert b.actor().kept == [b.ref("pool/worker@a")]
    assert {await far.call(do("myself")), far} == {far} != {a.ref("y@b")}
    by_address = a.ref(f"x@{b.address}")
    await by_address.call(1)
    assert {by_address, far} == {far}
    nameless = await far.call(do("anonymous"))
    assert await nameless.call(do("myself")) == nameless
    nameless.kill()
    assert await death(nameless.call(1)) == ("noproc", False)
    b.actor().kept.clear()
    gc.collect()
    await far.call(nameless)
    assert await death(b.actor().kept[-1].call(1)) == ("noproc", False)


async def test_a_reference_to_a_third_node_or_an_attached_process_works(site):
    a, b = await site.pair()
    c = await site.node("c")
    assert await a.ref(f"x@{c.address}").call(do("relay", [a.ref("y@b")], "to b")) == "to b"
    assert b.actor("y").kept == ["to b"]
    node = await site.attach(a)
    async with ac.Supervisor([ac.Child("own", Probe)]) as top:
        # Node b cannot call this process, so it has this process call it.
        assert await node["x"].call(do("relay", ["x@b", top["own"]], "home")) == "home"
        assert top["own"].find().actor.kept == ["home"]
    assert await node["y@c"].call("to c") == "to c"
    assert list(a.mesh.nodes()) == ["b", "c"]


async def test_a_service_has_its_name_and_a_tree_that_has_not_started_has_none(site):
    async with ac.Supervisor([ac.Child("admin", Probe)]) as services:
        a = await site.node("a", services={"#admin": services["admin"]})
        node = await site.attach(a)
        assert await node["#admin"].call(do("myself")) == node["#admin"]
        a.mesh.serve(ac.Supervisor([ac.Child("z", Probe)]), {})
        assert await death(node["z"].call(1)) == ("noproc", False)


async def test_any_thread_and_loop_may_use_a_reference(site):
    b = await site.node("b")
    node = await site.attach(b)

    async def elsewhere():
        async with ac.Supervisor([ac.Child("own", Probe)]) as top:
            own = top["own"].find().actor
            own.monitor(node["y"])
            for number in range(100):
                node["x"].cast(number)
            await node["x"].send(100)
            assert await node["x"].call(do("relay", [top["own"]], "back")) == "back"
            node["y"].kill()
            await until(lambda: len(own.kept) == 2)
            return own.kept[1].reason

    assert await asyncio.to_thread(ac.run, elsewhere()) == "killed"
    assert b.actor().kept == list(range(101))


async def test_leaving_attach_delivers_the_last_casts_and_cuts_the_references(site, caplog):
    a, b = await site.node("a"), await site.node("b")
    async with ac.attach(str(b.address), secret=SECRET) as node:
        assert node.name == "b"
        a.actor().monitor(far := node["x"])
        for number in range(5000):
            far.cast(number)
    await until(lambda: len(b.actor().kept) == 5000 and a.actor().kept)
    assert a.actor().kept[0].reason == "noconnection"
    assert caplog.text == ""
    with pytest.raises(ac.ActorDied, match=r"did not get the message.*attach\(\) has been left"):
        await far.call(1)
