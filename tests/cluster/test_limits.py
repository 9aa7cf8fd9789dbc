"""Backpressure, and bad input: each is met in bounded memory, and the node serves on."""

import asyncio
import contextlib
import dataclasses
import random
import socket

import msgpack
import numpy as np
import psutil
import pytest
import zmq
import zmq.asyncio

import actorcomm as ac
from actorcomm.cluster import exchange, payloads, registry, wire
from actorcomm.cluster.line import DialedLine
from actorcomm.protocol import records, window
from actorcomm.protocol.joining import Knock
from actorcomm.protocol.messages import PROTOCOL_VERSION
from tests.cluster.nodes import KEYS, PATIENCE_S, death, do, until

MIB = 1 << 20


async def test_a_fast_sender_leaves_memory_flat_on_both_nodes(site, monkeypatch):
    monkeypatch.setattr(window, "COMFORT_BYTES", MIB)
    node = await site.attach(await site.process("b"))
    message, own = do("dawdle", np.ones(MIB // 16, np.uint8)), psutil.Process()
    before = np.array([own.memory_info().rss, await node["y"].call(do("memory"))])
    for number in range(500):  # 31 MiB
        await node["x"].send(message)
        if number % 100 == 99:
            now = np.array([own.memory_info().rss, await node["y"].call(do("memory"))])
            assert max(now - before) < 10 * MIB


@pytest.mark.parametrize("size", [0, MIB])
async def test_a_slow_actor_holds_up_its_own_senders_and_nobody_else(site, monkeypatch, size):
    monkeypatch.setattr(window, "ACTOR_MESSAGES", 2000)
    monkeypatch.setattr(window, "ACTOR_BYTES", 20 * MIB)
    a, b = await site.pair()
    slow, ballast = a.ref("x@b"), bytes(size)
    slow.cast(do("stall"))
    await a.ref("y@b").call(1)
    comfort, limit = (16, 20) if size else (1024, 2000)
    for _ in range(comfort):
        await slow.send(ballast)
    with pytest.raises(ac.CallTimeout) as timeout:
        await slow.send("withdrawn", timeout=0.05)
    assert not timeout.value.delivered
    waiting = asyncio.create_task(slow.send("waited"))
    for _ in range(limit - comfort):
        slow.cast(ballast)
    with pytest.raises(ac.MailboxFull, match=r"await send\(\)"):
        slow.cast(ballast)
    with pytest.raises(ac.MailboxFull):
        await asyncio.to_thread(slow.cast, ballast)
    await a.ref("y@b").send(2)
    assert await a.ref("y@b").call(3) == 3
    assert not waiting.done()
    b.actor().go.set()
    await waiting
    await slow.call("last")
    assert b.actor().kept == [ballast] * limit + ["waited", "last"]


async def test_calls_past_the_limit_wait_here_and_are_known_never_to_have_left(site, monkeypatch):
    monkeypatch.setattr(window, "TOTAL_MESSAGES", 3)
    a, b = await site.pair()
    names = ["x@b", "y@b"] * 10
    assert await asyncio.gather(*(a.ref(name).call(name) for name in names)) == names
    calls = asyncio.gather(*(death(a.ref("x@b").call(do("put_off"))) for _ in range(5)))
    await until(lambda: len(b.actor().replies) == 3)
    await b.mesh.close()
    assert await calls == [("nodedown", True)] * 3 + [("nodedown", False)] * 2


async def test_casts_that_wait_for_a_connection_are_limited(site, monkeypatch):
    monkeypatch.setattr(window, "ACTOR_MESSAGES", 10)
    a, b = await site.node("a"), await site.node("b")
    far = a.ref(f"x@{b.address}")
    for number in range(10):
        far.cast(number)
    with pytest.raises(ac.MailboxFull):
        far.cast(10)
    await far.call("last")
    assert b.actor().kept == [*range(10), "last"]


async def test_a_class_that_the_receiver_lacks_fails_that_message_alone(site, monkeypatch, caplog):
    @ac.message
    @dataclasses.dataclass
    class OnlyHere:
        pass

    a, b = await site.pair()
    far = a.ref("x@b")
    monkeypatch.delitem(registry.by_name, "OnlyHere")
    far.cast(OnlyHere())
    with pytest.raises(ac.InvalidArgument, match="'OnlyHere' is not registered on the receiving"):
        await far.call(OnlyHere())
    assert "dropped a cast from node 'a' for actor 'x'" in caplog.text
    assert await far.call(1) == 1
    assert (b.actor().kept, b.top.status().dead_letters) == ([1], 1)


@pytest.fixture
async def target(site):
    """A node that must still serve an earlier caller and a new one, and has not grown."""
    b = await site.node("b")
    earlier, before = await site.attach(b), psutil.Process().memory_info().rss
    yield b
    assert await earlier["y"].call(1) == await (await site.attach(b))["y"].call(1) == 1
    assert b.actor().kept == []
    assert psutil.Process().memory_info().rss - before < 50 * MIB


def dial(site, node):
    context = site.enter_context(zmq.Context())
    line = DialedLine(context, KEYS, node.address, PATIENCE_S)
    return site.enter_context(contextlib.closing(line))


async def get_in(site, node):
    """A line that has passed the handshake, and what then comes back on it."""
    line, heard = dial(site, node), []
    for message in Knock(PROTOCOL_VERSION), records.Hello("t", "z", None), records.Verdict(True):
        line.send(wire.encode(message))
    await line.receive(records.Hello)
    await line.receive(records.Verdict)
    line.hand_to(heard.append, heard.append)
    return line, heard


async def test_a_wrong_secret_is_refused(site, target):
    with pytest.raises(ac.Disconnected, match=r"another secret.*set the same ACTORCOMM_SECRET"):
        await site.attach(target, secret="wrong")
    assert "another secret" in (await until(lambda: target.said))[0]


async def test_a_zeromq_socket_without_a_secret_is_cut_off(site, target):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as caller:
        caller.linger, caller.reconnect_ivl = 0, 60_000
        with caller.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            caller.connect(f"tcp://{target.address}")
            await caller.send(wire.encode(Knock(PROTOCOL_VERSION)))
            assert await monitor.poll(PATIENCE_S * 1000)
            caller.monitor(None, 0)
        assert not await caller.poll(0)


_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(4096),
        _GREETING + b"\x06" + b"\x01" * 8,
    ],
    ids=["http", "random", "an endless command"],
)
async def test_a_plain_socket_is_cut_off(site, target, data):
    loop, heard = asyncio.get_running_loop(), b""
    with socket.create_connection(target.address) as caller:
        caller.setblocking(False)
        await loop.sock_sendall(caller, data)
        with contextlib.suppress(ConnectionResetError):
            async with asyncio.timeout(10):
                while more := await loop.sock_recv(caller, 1024):
                    heard += more
    assert len(heard) <= len(_GREETING)


async def test_another_version_is_refused(site, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(exchange, "PROTOCOL_VERSION", 99)
        with pytest.raises(ac.Disconnected, match=r"version 99 .* install the same actorcomm"):
            await site.attach(target)


@pytest.mark.parametrize("knocks", [False, True])
async def test_a_malformed_handshake_is_refused(site, target, knocks):
    line = dial(site, target)
    if knocks:
        line.send(wire.encode(Knock(PROTOCOL_VERSION)))
        await line.receive(records.Hello)
    line.send(b"\xc1 nonsense")
    with pytest.raises(ac.Disconnected, match="not a control message"):
        await line.receive(records.Hello)


def frame(*listed):
    return msgpack.packb([0, listed])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xc1 nonsense", b"malformed"),
        (b"\xdd\x00\x0f\x00\x00" * 1000 + bytes(1_000_000), b"malformed"),
        (frame([99]), b"malformed"),
        (frame([0, payloads.MAX_PAYLOAD_BYTES + 1]), b"past the limit of 256 MiB"),
        (frame([1, b"", "x", False]), b"a large message is missing"),
        (frame([4, b"\x01", 5]), b"never made"),
        (frame([2, "x", 1, 1]), b"never sent"),
        (frame(*[[1, b"\x01", "y", False]] * 11), b"more messages are in flight"),
        (frame(*[[3, b"\x01", "y", n, []] for n in range(11)]), b"more messages are in flight"),
        (frame([11, 1, "x", None], [11, 1, "x", None]), b"malformed, or past the limit"),
    ],
    ids=range(10),
)
async def test_a_frame_that_breaks_a_rule_ends_its_connection(
    site, target, monkeypatch, data, reason
):
    monkeypatch.setattr(window, "ACTOR_MESSAGES", 10)
    line, heard = await get_in(site, target)
    line.send(data)
    assert reason in (await until(lambda: heard))[0]
    assert target.mesh.nodes() == {}


async def test_a_frame_past_the_size_limit_ends_its_connection(site, target):
    line, heard = await get_in(site, target)
    line.send(bytes(wire.MAX_MESSAGE_BYTES + 1))
    assert "the connection closed" in (await until(lambda: heard))[0]
    await until(lambda: not target.mesh.nodes())


@pytest.mark.parametrize("depth", [102, 100_000])
async def test_a_message_past_the_nesting_limit_fails_its_call(site, target, depth):
    line, heard = await get_in(site, target)
    line.send(frame([3, b"\x92\x00" * depth + b"\x01", "x", 1, []]))
    assert b"nested more than 100 deep" in (await until(lambda: heard))[0]
    assert list(target.mesh.nodes()) == ["t"]
