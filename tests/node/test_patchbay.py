"""Ranks get connections from their nodes."""

import asyncio
import contextlib
import dataclasses
import gc
import os
import resource
import select
import socket

import pytest

import actorcomm as ac
from actorcomm.node import patchbay
from actorcomm.transports import broker, depot
from actorcomm.transports.broker import LASTING
from actorcomm.transports.memory import MemoryFile
from tests.node.patchbays import descriptors, on_uvloop, readable, receive, send, until

KINDS = {"pair": (0, False), "tcp to itself": (0, True), "tcp": (1, True)}


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("accept_first", [False, True])
@on_uvloop
async def test_a_dial_meets_an_accept(site, host, kind, accept_first):
    nodes, (number, tcp) = site.pair(host=host), KINDS[kind]
    name, label = "n" * 128, "é" * 64
    accept = nodes[number].client().accept(name) if accept_first else None
    near, _ = await site.result(nodes[0].client().dial(name, label, number, tcp))
    await send(near, b"early")
    far, given = await site.result(accept or nodes[number].client().accept(name))
    await send(far, b"reply")
    assert (given, await receive(far, 5), await receive(near, 5)) == (label, b"early", b"reply")
    for end in (near, far):
        assert not os.get_blocking(end.fileno())
        assert not end.get_inheritable()
        assert (end.family == socket.AF_UNIX) != tcp
        assert not tcp or end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert not tcp or end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    near.close()
    assert await receive(far) == b""  # The node kept no copy.


@on_uvloop
async def test_ends_are_kept_apart_by_session_view_and_name_and_come_in_order(site):
    node, _ = site.pair()
    places = [(0, 1, "a"), (0, 1, "b"), (0, 2, "a"), (1, 1, "a"), (0, LASTING, "a")]
    for turn in range(2):
        for *view, name in places:
            await site.result(node.client(*view).dial(name, f"{view} {name} {turn}", 0, False))
    for *view, name in reversed(places):
        for turn in range(2):
            _, label = await site.result(node.client(*view).accept(name))
            assert label == f"{view} {name} {turn}"


@pytest.mark.parametrize("closed", ["unread", "waiting", "answered"])
@on_uvloop
async def test_a_closed_accept_loses_no_end(site, closed):
    node, _ = site.pair()
    client = node.client()
    with client.accept("name") as abandoned:
        if closed != "unread":
            await asyncio.to_thread(client.drop, "a round trip")
            with pytest.raises(BlockingIOError):
                abandoned.result()
        if closed != "answered":
            abandoned.close()
        near, _ = await site.result(client.dial("name", "first", 0, False))
        await site.result(client.dial("name", "second", 0, False))
    far, label = await site.result(client.accept("name"))
    await send(near, b"x")
    assert (label, await receive(far, 1)) == ("first", b"x")


@pytest.mark.parametrize("tcp", [False, True])
@on_uvloop
async def test_hundreds_at_once_leave_no_descriptor_behind(site, tcp):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    site.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    node, _ = site.pair()
    gc.collect()
    client, before = node.client(), descriptors()
    dials = [client.dial(str(n % 64), str(n), 0, tcp) for n in range(400)]
    accepts = [client.accept(str(n % 64)) for n in range(400)]
    for near, label in await asyncio.gather(*map(site.result, dials)):
        with near:
            near.send(label.encode())
    labels = set()
    for far, label in await asyncio.gather(*map(site.result, accepts)):
        with far:
            assert await receive(far) == label.encode()
        labels.add(label)
    assert len(labels) == 400
    assert descriptors() == before


@on_uvloop
async def test_retiring_closes_unclaimed_and_late_ends_but_not_lasting_ones(site):
    first, second = site.pair()
    unclaimed, _ = await site.result(first.client().dial("a", "", 1, True))
    await site.result(first.client(view=LASTING).dial("a", "lasting", 1, True))
    await site.result(first.client(view=2).dial("a", "next", 1, True))
    waiting, dialing = second.client().accept("b"), second.client().dial("b", "", 7, True)
    await asyncio.to_thread(second.client().drop, "a round trip")
    second.broker.retire(0, 1)
    late, _ = await site.result(first.client().dial("a", "", 1, True))
    assert await receive(unclaimed) == await receive(late) == b""
    for request in (waiting, dialing, second.client().accept("a")):
        with pytest.raises(ac.ActorcommError, match="view 1 has ended"):
            await site.result(request)
    assert (await site.result(second.client(view=LASTING).accept("a")))[1] == "lasting"
    assert (await site.result(second.client(view=2).accept("a")))[1] == "next"


@on_uvloop
async def test_finished_sessions_do_not_pile_up(site):
    node, _ = site.pair()
    counts = []
    gc.collect()
    for session in range(8):
        for view in (1, LASTING):
            client = node.client(session, view)
            await asyncio.to_thread(client.share, "file", MemoryFile())
            (await site.result(client.dial("unclaimed", "", 0, False)))[0].close()
        node.broker.retire(session, 1)
        await asyncio.to_thread(node.client(max(0, session - 1), LASTING).share, "file")
        await asyncio.to_thread(client.drop, "a round trip")
        counts.append(descriptors())
    assert len(set(counts[1:])) == 1


@on_uvloop
async def test_a_dial_waits_for_the_directory_and_for_the_other_node(site):
    first, second = site.node(), site.node()
    dial = first.client().dial("name", "", 1, True)
    for node, number in [(first, 0), (second, 1)]:
        await asyncio.sleep(0.02)
        assert select.select([dial], [], [], 0)[0] == []
        node.patchbay.set_directory(number, {1: ("localhost", second.address[1])})
    assert (await site.result(dial))[0].getpeername() == second.address


@pytest.mark.parametrize("fault", ["refused", "another node", "no answer"])
@on_uvloop
async def test_an_unreachable_node_is_named_with_the_remedy(site, monkeypatch, fault):
    monkeypatch.setattr(patchbay, "DIAL_TIMEOUT_S", 0.3)
    node, port = site.node(), site.enter_context(socket.socket())
    port.bind(("127.0.0.1", 0))
    if fault == "no answer":
        port.listen()
    address = node.address if fault == "another node" else port.getsockname()
    node.patchbay.set_directory(0, {1: address})
    expected = rf"node 1 at 127.0.0.1:{address[1]} .*{fault}.*--advertise.*firewall.*--ports"
    with pytest.raises(ac.ActorcommError, match=expected):
        await site.result(node.client().dial("name", "", 1, True))


@pytest.mark.parametrize("closed", ["request", "patchbay"])
@on_uvloop
async def test_closing_stops_a_dial(site, closed):
    node, port = site.node(), site.enter_context(socket.create_server(("127.0.0.1", 0)))
    node.patchbay.set_directory(0, {1: port.getsockname()})
    with node.client().dial("name", "", 1, True) as dial:
        await readable(port)
        attempt = site.enter_context(port.accept()[0])
        attempt.setblocking(False)
        (dial if closed == "request" else node.patchbay).close()
        assert await receive(attempt) == b""


@on_uvloop
async def test_bad_requests_are_explained(site):
    node, _ = site.pair()
    client = node.client()
    with pytest.raises(ac.InvalidArgument, match="name has at most 128 bytes"):
        client.accept("é" * 65)
    with pytest.raises(ac.InvalidArgument, match="label has at most 128 bytes"):
        client.dial("name", "x" * 129, 0, True)
    with pytest.raises(ac.ActorcommError, match="other nodes are reached by TCP"):
        await site.result(client.dial("name", "", 1, False))
    with pytest.raises(ac.ActorcommError, match="another secret"):
        await site.result(dataclasses.replace(client, token=b"guess").dial("name", "", 0, False))
    waiting = client.accept("name")
    node.close()
    with pytest.raises(ac.ActorcommError, match="it is ending"):
        await site.result(waiting)
    with pytest.raises(ac.ActorcommError, match="it has ended"):
        client.accept("name")


@on_uvloop
async def test_full_queues_are_explained(site, monkeypatch):
    monkeypatch.setattr(depot, "MAX_QUEUED_ENDS", 1)
    monkeypatch.setattr(broker, "MAX_OPEN_REQUESTS", 2)
    client = site.pair()[0].client()
    await site.result(client.dial("name", "", 0, False))
    for tcp in (False, True):
        with pytest.raises(ac.ActorcommError, match="that no rank has taken"):
            await site.result(client.dial("name", "", 0, tcp))
    with client.accept("a"), client.accept("b"), pytest.raises(ac.ActorcommError, match="2 open"):
        await site.result(client.accept("c"))


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("tcp", [False, True])
@on_uvloop
async def test_a_node_without_descriptors_says_so_and_goes_on(site, spare, tcp):
    node, _ = site.pair()
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as shortage:
        dial = node.client().dial("name", "", 0, tcp)
        shortage.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 8, limits[1]))
        fillers = []
        with contextlib.suppress(OSError):
            while True:
                fillers.append(shortage.enter_context(socket.socket()))
        for filler in fillers[:spare]:
            filler.close()
        await until(lambda: select.select([dial], [], [], 0)[0])
    with pytest.raises(ac.ActorcommError, match=r"the node is at its limit.*ulimit -n"):
        await site.result(dial)
    await site.link(node, node, 0, tcp)
