"""How nodes find each other, keep one connection, and tell a restart from a clash of names."""

import asyncio
import signal

import pytest

import actorcomm as ac
from actorcomm.cluster import exchange, mesh
from actorcomm.cluster.search import Search
from tests.cluster.nodes import KEYS, SECRET, death, do, until


async def test_nodes_start_in_any_order_and_find_a_peer_that_comes_back(site, monkeypatch):
    monkeypatch.setattr(mesh, "STARTUP_S", 15)
    address = site.nobody()
    a = await site.node("a", address)
    early = asyncio.create_task(a.ref("x@b").call("early", 20))
    await asyncio.sleep(0.1)
    b = await site.node("b", port=address.port)
    assert await early == "early"
    connection = a.mesh._exchange.by_name["b"]
    await b.aclose()
    assert not connection.is_open
    # A second line may have been opening. Then it is the connection until its hang-up arrives.
    await until(lambda: a.mesh.nodes() == {})
    b = await site.node("b", port=address.port)
    await until(lambda: b.mesh.nodes() == {"a": a.address})


async def test_a_name_is_found_by_asking_and_an_unknown_one_is_down(site, caplog):
    a, b = await site.pair()
    c = await site.node("c", b)
    assert await c.ref("x@a").call(1) == 1
    assert list(a.mesh.nodes()) == ["b", "c"]
    for _ in range(2):
        c.ref("x@d").cast("dropped")
        with pytest.raises(ac.ActorDied, match=r"found no node 'd'.*`join`"):
            await c.ref("x@d").send(1)
    assert caplog.text.count("dropped 1 casts") == 1


@pytest.mark.parametrize("head_start_s", [0, 0.0001, 0.0005, 0.001, 0.002, 0.004])
async def test_nodes_that_dial_each_other_at_once_share_one_connection(site, head_start_s):
    a, b = await site.node("a"), await site.node("b")
    for near, far in (a, b), (b, a):
        near.actor().monitor_node(str(far.address))
        for number in range(50):
            near.ref(f"x@{far.address}").cast(number)
        await asyncio.sleep(head_start_s)
    for node in a, b:
        await until(lambda node=node: len(node.actor().kept) >= 51)
        await until(lambda node=node: not node.mesh._exchange._opening)
        assert [each for each in node.actor().kept if isinstance(each, int)] == list(range(50))
        assert not any(isinstance(each, ac.NodeDown) for each in node.actor().kept)
    assert len(a.gate._lines) + len(b.gate._lines) == 1


async def test_a_node_may_list_and_call_its_own_address(site):
    address = site.nobody()
    a = await site.node("a", address, port=address.port)
    assert await a.ref(f"y@localhost:{address.port}").call(1) == 1
    assert (a.actor("y").kept, a.mesh.nodes(), a.said) == ([1], {}, [])


@pytest.mark.parametrize("name", ["a", "b"])
async def test_a_second_node_of_one_name_is_refused(site, name):
    a, b = await site.pair()
    twin = await site.node(name, b)
    for node in twin, b:
        assert f"two nodes are named {name!r}" in (await until(lambda node=node: node.said))[0]
    assert (twin.mesh.nodes(), b.mesh.nodes()) == ({}, {"a": a.address})


async def test_a_restarted_node_replaces_an_incarnation_that_is_not_yet_known_to_be_dead(site):
    old = await site.process("b")
    a = await site.node("a", old)
    await a.ref("x@b").call(1, 20)
    a.actor().monitor_node("b")
    old.send_signal(signal.SIGSTOP)
    new = await site.node("b", a)
    await until(lambda: a.mesh._exchange.by_name["b"]._questions)
    old.send_signal(signal.SIGKILL)
    await until(lambda: len(a.actor().kept) == 3)
    assert [type(each) for each in a.actor().kept] == [ac.NodeUp, ac.NodeDown, ac.NodeUp]
    assert await a.ref("x@b").call(2) == 2
    assert (new.actor().kept, new.said, a.said) == ([2], [], [])


async def test_connections_past_the_limit_are_refused(site, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_CONNECTIONS", 1)
    b = await site.node("b")
    node = await site.attach(b)
    with pytest.raises(ac.Disconnected, match="1 connections, which is its limit"):
        await site.attach(b)
    assert await node["x"].call(1) == 1


async def test_attach_names_the_cause_and_the_remedy(site):
    with pytest.raises(ac.Disconnected, match=r"nothing takes a connection there; start"):
        async with ac.attach(str(site.nobody()), secret=SECRET):
            pass
    b = await site.node("b")
    await b.mesh.close()
    with pytest.raises(ac.Disconnected, match="it serves no actors; start it with"):
        await site.attach(b)
    silent = await site.enter_async_context(
        await asyncio.start_server(lambda _, writer: site.callback(writer.close), "127.0.0.1")
    )
    with pytest.raises(ac.Disconnected, match=r"did not answer in 0\.1 s"):
        async with ac.attach(f"127.0.0.1:{silent.sockets[0].getsockname()[1]}", timeout=0.1):
            pass


@pytest.mark.parametrize("name", ["x@", "x@a/b", "x@host:port", "x@b@c", "\n@b", "x" * 2000 + "@b"])
async def test_a_malformed_name_is_refused(site, name):
    a = await site.node("a")
    with pytest.raises(ac.InvalidArgument):
        a.ref(name)


async def test_a_node_without_a_job_refuses_one_that_joins_and_serves_on(site):
    a, b = await site.pair()
    search = Search([b.address], KEYS, None, print)
    with pytest.raises(ac.InvalidArgument, match="it runs no job"):
        await search.find(60)
    assert (await death(a.ref("x@b").call(do("crash"))))[1]
