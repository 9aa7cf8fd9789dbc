"""Only a node of the same job gets a payload connection, and strangers do no harm."""

import asyncio
import contextlib
import random
import socket

import pytest

import actorcomm as ac
from actorcomm.node import porch
from tests.node.patchbays import GREETING_BYTES, on_uvloop, receive, send

both_ways = pytest.mark.parametrize("tls", [False, True])


async def assert_nothing_was_queued(site, node):
    await site.result(node.client().dial("name", "the first", 1, True))
    assert (await site.result(node.client().accept("name")))[1] == "the first"


@both_ways
@pytest.mark.parametrize("difference", [{"secret": "a guess"}, {"job": "another"}])
@on_uvloop
async def test_another_secret_or_job_is_refused(site, tls, difference):
    first, second = site.pair(difference, tls=tls)
    with pytest.raises(ac.ActorcommError, match=r"another secret.*ACTORCOMM_SECRET"):
        await site.result(first.client().dial("name", "", 1, True))
    await assert_nothing_was_queued(site, second)


@both_ways
@on_uvloop
async def test_tls_on_one_side_only_is_refused(site, tls):
    first, second = site.pair({"tls": not tls}, tls=tls)
    with pytest.raises(ac.ActorcommError, match="--tls to every node or to none"):
        await site.result(first.client().dial("name", "", 1, True))
    await assert_nothing_was_queued(site, second)


@on_uvloop
async def test_a_replayed_handshake_fails_in_both_directions(site):
    first, second = site.pair()
    proxy, forth, back = await site.recorder(second.address)
    first.patchbay.set_directory(0, {1: proxy})
    await site.link(first, second)

    stranger = await site.connect(second.address)
    await send(stranger, forth)
    await receive(stranger)
    await assert_nothing_was_queued(site, second)

    async def replay(reader, writer):
        writer.write(back)
        await reader.read()

    first.patchbay.set_directory(0, {1: await site.server(replay)})
    with pytest.raises(ac.ActorcommError, match="another secret"):
        await site.result(first.client().dial("name", "label", 1, True))


# The nonce, the node, the session, the view, the name and the label.
@pytest.mark.parametrize("offset", [-1, 7, 15, 23, 25, 154])
@on_uvloop
async def test_an_altered_claim_is_refused(site, offset):
    first, second = site.pair()
    proxy, _, _ = await site.recorder(second.address, flip=GREETING_BYTES + offset)
    first.patchbay.set_directory(0, {1: proxy})
    with pytest.raises(ac.ActorcommError, match="altered"):
        await site.result(first.client().dial("name", "label", 1, True))
    await assert_nothing_was_queued(site, second)


@both_ways
@on_uvloop
async def test_garbage_is_dropped_without_a_word(site, caplog, tls):
    first, second = site.pair(tls=tls)
    rng = random.Random(0)
    for size in [0, 1, 52, 53, 400, 100_000] * 4:
        with await site.connect(second.address) as stranger, contextlib.suppress(OSError):
            greeting = await receive(stranger, GREETING_BYTES)
            await send(stranger, rng.choice([b"", greeting]) + rng.randbytes(size))
            stranger.shutdown(socket.SHUT_WR)
            await receive(stranger)
    await assert_nothing_was_queued(site, second)
    await site.link(first, second)
    assert caplog.records == []


@on_uvloop
async def test_a_port_that_is_not_a_nodes_is_named(site):
    async def babble(reader, writer):
        writer.write(bytes(1000))
        await reader.read()

    node = site.node()
    node.patchbay.set_directory(0, {1: await site.server(babble)})
    with pytest.raises(ac.ActorcommError, match=r"127\.0\.0\.1.*not the payload port"):
        await site.result(node.client().dial("name", "", 1, True))


@on_uvloop
async def test_an_idle_stranger_is_dropped(site, monkeypatch):
    monkeypatch.setattr(porch, "HANDSHAKE_TIMEOUT_S", 0.05)
    assert len(await receive(await site.connect(site.node().address))) <= GREETING_BYTES


@on_uvloop
async def test_a_crowd_of_strangers_makes_way(site, monkeypatch):
    monkeypatch.setattr(porch, "MAX_STRANGERS", 4)
    monkeypatch.setattr(porch, "CROWDED_TIMEOUT_S", 0.05)
    monkeypatch.setattr(porch, "HANDSHAKE_TIMEOUT_S", 100)
    first, second = site.pair()
    strangers = [await site.connect(second.address) for _ in range(10)]
    await site.link(first, second)
    heard = await asyncio.gather(*map(receive, strangers[:7]))
    assert max(map(len, heard)) == GREETING_BYTES
