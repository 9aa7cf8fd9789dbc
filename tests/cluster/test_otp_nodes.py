"""What Erlang/OTP promises across nodes, with real processes where one dies or freezes."""

import asyncio
import signal

import actorcomm as ac
from tests.cluster.nodes import death, do, until


def reasons(kept):
    return [(type(each), each.reason) for each in kept]


async def test_otp_60_the_last_messages_of_an_actor_precede_its_down_and_exit(site):
    a, _ = await site.pair()
    watcher, far = a.actor(), a.ref("x@b")
    watcher.monitor(far)
    watcher.link(far)
    far.cast(do("last_words", a.top["x"], 3000))
    await until(lambda: len(watcher.kept) == 3002)
    assert watcher.kept[:3000] == list(range(3000))
    assert {type(each) for each in watcher.kept[3000:]} == {ac.Down, ac.Exit}


async def test_otp_61_refs_links_and_monitors_cross_nodes_and_first_use_connects(site):
    b = await site.node("b")
    a = await site.node("a")
    watcher, far = a.actor(), a.ref(f"x@{b.address}")
    await asyncio.sleep(0.02)
    assert a.mesh.nodes() == b.mesh.nodes() == {}
    monitor = watcher.monitor(far)
    watcher.link(far)
    assert await far.call("hello") == "hello"
    assert (a.mesh.nodes(), b.mesh.nodes()) == ({"b": b.address}, {"a": a.address})
    assert (watcher.kept, b.actor().kept) == ([], ["hello"])  # Each node has its own "x".
    far.kill()
    await until(lambda: len(watcher.kept) == 2)
    assert set(watcher.kept) == {ac.Down(monitor, far, "killed"), ac.Exit(far, "killed")}


async def test_otp_62_a_lost_connection_fires_links_fails_calls_and_tells_node_monitors(site):
    b = await site.process("b")
    a = await site.node("a", b)
    far, bystander = a.ref("x@b"), a.actor("y")
    bystander.trap_exits = False
    bystander.link(far)
    a.actor().monitor(a.top["y"])
    (watcher := a.actor("pool/worker")).monitor_node("b")
    pending = asyncio.create_task(death(far.call(do("stall"), None)))
    await a.ref("y@b").call(do("memory"))
    b.send_signal(signal.SIGKILL)
    assert await pending == ("nodedown", True)
    await until(lambda: a.actor().kept and len(watcher.kept) == 2)
    assert reasons(a.actor().kept) == [(ac.Down, "noconnection")]
    assert [(type(each), each.node) for each in watcher.kept] == [
        (ac.NodeUp, "b"),
        (ac.NodeDown, "b"),
    ]
    assert await death(far.call("again")) == ("nodedown", False)


async def test_otp_63_monitors_fire_noconnection_though_the_actor_lives(site):
    a, b = await site.pair()
    a.actor().monitor(a.ref("x@b"))
    b.actor("y").monitor(b.ref("y@a"))
    await a.ref("y@b").call(do("memory"))
    await b.mesh.close()
    await until(lambda: a.actor().kept and b.actor("y").kept)
    assert reasons(a.actor().kept + b.actor("y").kept) == [(ac.Down, "noconnection")] * 2
    assert await b.top["x"].call("alive") == "alive"
    a.actor().monitor(a.ref("x@b"))
    await until(lambda: reasons(a.actor().kept[1:]) == [(ac.Down, "noconnection")])


async def test_otp_64_a_gap_ends_the_connection_and_nothing_behind_it_is_delivered(site, caplog):
    a, b = await site.pair()
    far, receiver = a.ref("x@b"), b.actor()
    receiver.monitor_node("a")
    await far.call(0)
    framer = far.peer.connection._framer
    send, framer._send = framer._send, lambda frame: None
    far.cast("lost")
    await asyncio.sleep(0)
    framer._send = send
    far.cast("behind the gap")
    assert await death(far.call("this too")) == ("nodedown", True)
    await far.call(1)
    up, first, down, up_again, second = receiver.kept
    assert (up, first, up_again, second) == (ac.NodeUp("a"), 0, ac.NodeUp("a"), 1)
    assert "is missing" in down.reason
    assert caplog.text.count("2 casts to it may have been lost") == 1


async def test_otp_65_a_frozen_peer_is_down_after_the_timeout_and_a_busy_one_is_not(site):
    b = await site.process("b", timeout=1)
    a = await site.node("a", timeout=1)
    c = await site.node("c", timeout=1)
    # So b has one connection that it took, and one that it opened.
    await a.ref(f"x@{b.address}").call(do("relay", [f"x@{c.address}"], do("memory")), 20)
    for node in a, c:
        node.actor().monitor_node("b")
    busy = asyncio.create_task(a.ref("x@b").call(do("hold_the_gil", 2.0), 20))
    for number in range(3000):  # More frames than ZeroMQ's queue holds by default.
        a.ref("y@b").cast(number)
        c.ref("y@b").cast(number)
        await asyncio.sleep(0)
    await busy
    assert await c.ref("y@b").call("awake") == "awake"
    assert a.actor().kept == c.actor().kept == [ac.NodeUp("b")]
    frozen_at = asyncio.get_running_loop().time()
    b.send_signal(signal.SIGSTOP)
    calls = [death(node.ref("x@b").call("hello?", None)) for node in (a, c)]
    assert await asyncio.gather(*calls) == [("nodedown", True)] * 2
    assert asyncio.get_running_loop().time() - frozen_at > 0.8


async def test_otp_66_node_up_precedes_the_first_signal_and_node_down_follows_the_last(site):
    a = await site.node("a")
    watcher = a.actor()
    watcher.monitor_node("b")
    await until(lambda: watcher.kept)
    for life in range(2):
        b = await site.node("b")
        b.ref(f"x@{a.address}").cast(("first", life))
        b.actor().link(b.ref(f"x@{a.address}"))
        b.ref(f"x@{a.address}").cast(("last", life))
        await b.mesh.close()
        await until(lambda: isinstance(watcher.kept[-1], ac.NodeDown))
    told = [each if isinstance(each, tuple) else type(each) for each in watcher.kept]
    lives = [[ac.NodeUp, ("first", n), ("last", n), ac.Exit, ac.NodeDown] for n in range(2)]
    assert told == [ac.NodeDown, *lives[0], *lives[1]]
