"""With TLS a rank's socket behaves as without, and the wire shows nothing."""

import asyncio
import contextlib
import gc
import random
import socket
import subprocess
import sys

import pytest

import actorcomm as ac
from actorcomm.node import relay
from actorcomm.node.stream import Stream
from actorcomm.node.tls import Tls
from tests.jobs import ROOT
from tests.node.patchbays import (
    GREETING_BYTES,
    descriptors,
    on_uvloop,
    readable,
    receive,
    send,
    until,
)

MARKER = b"the weights of a model"
BULK = random.Random(0).randbytes(6 << 20)


async def fill(end, patience=10, nodes=()):
    """Write until nothing more goes in, and return what did.

    A refusal counts only once the relays of the `nodes` have had a turn.
    """
    written, refusals = bytearray(), 0
    while refusals < patience:
        assert len(written) < 200 << 20, "nothing pushes back"
        try:
            written += BULK[: end.send(BULK)]
            refusals = 0
        except BlockingIOError:
            refusals += 1
            await asyncio.sleep(0.002)
            for node in nodes:
                await asyncio.wrap_future(node.patchbay._relay._thread.submit(asyncio.sleep(0)))
    return written


@pytest.mark.parametrize("tls", [False, True])
@on_uvloop
async def test_only_tls_hides_the_payload(site, tls):
    first, second = site.pair(tls=tls)
    proxy, forth, back = await site.recorder(second.address)
    first.patchbay.set_directory(0, {1: proxy})
    near, far = await site.link(first, second)
    for source, sink in [(near, far), (far, near)]:
        await send(source, MARKER)
        assert await receive(sink, len(MARKER)) == MARKER
    assert [MARKER in forth, MARKER in back, b"label" in forth] == [not tls] * 3


@on_uvloop
async def test_a_connection_within_a_node_is_not_relayed(site):
    node, _ = site.pair(tls=True)
    near, far = await site.link(node, node, 0)
    assert near.getpeername() == far.getsockname() == node.address


@on_uvloop
async def test_a_man_in_the_middle_is_refused(site):
    first, second = site.pair(tls=True)
    port = site.enter_context(socket.create_server(("127.0.0.1", 0)))
    first.patchbay.set_directory(0, {1: port.getsockname()})
    dial = site.enter_context(first.client().dial("name", "label", 1, True))
    await readable(port)
    dialer, listener = site.enter_context(port.accept()[0]), await site.connect(second.address)
    dialer.setblocking(False)
    await send(dialer, await Stream(listener).receive(GREETING_BYTES))
    await send(listener, await Stream(dialer).receive(GREETING_BYTES))
    tls = Tls()
    front = await tls.start(dialer, server_side=True)
    rear = await tls.start(listener, server_side=False)
    claim = await front.receive_some(1000)
    assert b"label" in claim
    await rear.send(claim)
    await front.send(await rear.receive_some(1000))
    with pytest.raises(ac.ActorcommError, match="something in between"):
        await site.result(dial)


@on_uvloop
async def test_altered_bytes_never_reach_a_rank(site, caplog):
    first, second = site.pair(tls=True)
    proxy, _, _ = await site.recorder(second.address, flip=100_000)
    first.patchbay.set_directory(0, {1: proxy})
    near, far = await site.link(first, second)
    with contextlib.suppress(ConnectionError):
        await send(near, BULK[:150_000])
    arrived = await receive(far)
    assert len(arrived) < 100_000
    assert BULK.startswith(arrived)
    assert "altered" in caplog.text


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@on_uvloop
async def test_bulk_goes_both_ways_and_each_ends_by_itself(site, host):
    near, far = await site.link(*site.pair(tls=True, host=host))
    _, _, here, there = await asyncio.gather(
        send(near, BULK), send(far, BULK[::-1]), receive(near, len(BULK)), receive(far, len(BULK))
    )
    assert (here == BULK[::-1], there == BULK) == (True, True)
    near.shutdown(socket.SHUT_WR)
    assert await receive(far) == b""
    await send(far, MARKER)
    far.close()
    assert await receive(near) == MARKER


@pytest.mark.parametrize("closed", ["end", "end and node", "node"])
@pytest.mark.parametrize("peer_writes", [False, True])
@on_uvloop
async def test_the_last_bytes_arrive(site, closed, peer_writes):
    first, second = site.pair(tls=True)
    near, far = await site.link(first, second)
    if peer_writes:
        await fill(far)
    written = await fill(near)
    if "end" in closed:
        near.close()
    if "node" in closed:
        first.close()
    if peer_writes:
        with contextlib.suppress(ConnectionError):
            await send(far, BULK)
    arrived = await receive(far)
    assert (len(arrived), arrived == written) == (len(written), True)


LAST_WORDS = """
import sys, actorcomm
from tests.node.patchbays import Node, readable, send

async def main():
    node = Node(tls=True)
    node.patchbay.set_directory(0, {1: ("127.0.0.1", int(sys.argv[1]))})
    with node.client().dial("name", "", 1, True) as dial:
        await readable(dial)
        with dial.result()[0] as end:
            await send(end, bytes(1 << 20))
    node.close()

actorcomm.run(main())
"""


@on_uvloop
async def test_the_last_bytes_leave_before_the_node_exits(site):
    _, node = site.pair(tls=True)
    command = [sys.executable, "-W", "error", "-c", LAST_WORDS, str(node.address[1])]
    ran = asyncio.to_thread(subprocess.run, command, cwd=ROOT, capture_output=True, timeout=60)
    process = asyncio.create_task(ran)
    far, _ = await site.result(node.client().accept("name"))
    assert len(await receive(far)) == 1 << 20
    assert ((await process).returncode, (await process).stderr) == (0, b"")


@on_uvloop
async def test_a_peer_that_never_reads_does_not_hold_up_the_end(site, monkeypatch, caplog):
    monkeypatch.setattr(relay, "FLUSH_TIMEOUT_S", 0.05)
    first, second = site.pair(tls=True)
    near, _ = await site.link(first, second)
    await fill(near, patience=150, nodes=[first, second])
    first.close()
    await first.patchbay.wait_closed()
    assert "dropped the last bytes of 1 " in caplog.text


@on_uvloop
async def test_a_writer_learns_that_its_peer_has_gone(site):
    near, far = await site.link(*site.pair(tls=True))
    await fill(near)
    far.close()

    async def write_on():
        for _ in range(1000):
            await send(near, BULK)

    with pytest.raises(ConnectionError):
        await write_on()


@on_uvloop
async def test_relayed_connections_leave_no_descriptor_behind(site):
    first, second = site.pair(tls=True)
    near, far = await site.link(first, second)
    await send(near, b"x")
    await receive(far, 1)  # The relays' loops are running after this.
    gc.collect()
    before = descriptors()
    for _ in range(10):
        for end in await site.link(first, second):
            end.close()
        (await site.result(first.client().dial("unclaimed", "", 1, True)))[0].close()
    second.broker.retire(0, 1)
    await until(lambda: descriptors() <= before)
    assert descriptors() == before


@on_uvloop
async def test_a_missing_package_is_named_at_the_start(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ac.Unavailable, match=r"pip install '\.\[tls\]'"):
        site.node(tls=True)
