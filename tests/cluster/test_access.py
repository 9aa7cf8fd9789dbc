"""Only holders of the secret get in."""

import asyncio
import dataclasses
import os
import random
import stat

import pytest
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

import actorcomm as ac
from actorcomm.cluster import wire
from actorcomm.cluster.secret import Keys, find_secret
from actorcomm.cluster.switchboard import Switchboard
from actorcomm.protocol import messages
from actorcomm.protocol.messages import Knock, Member
from actorcomm.transports.broker import Broker, BrokerClient
from actorcomm.transports.memory import MemoryFile

KEYS = Keys("the right secret")
HELLO = messages.Hello(1, "job", Member(2, 0), messages.Terms(), 5.0, 1234)


def with_a_key_of_its_own(socket):
    KEYS.secure_as_rank(socket)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()


@pytest.mark.parametrize(
    "dress", [lambda socket: None, Keys("a wrong secret").secure_as_rank, with_a_key_of_its_own]
)
async def test_a_caller_without_the_secret_is_never_heard(dress):
    heard = asyncio.Queue()
    switchboard = Switchboard(KEYS, 2, lambda _, message: heard.put_nowait(message))
    context = zmq.asyncio.Context()
    try:
        stranger, rank = (wire.open_socket(context, zmq.DEALER) for _ in range(2))
        dress(stranger)
        monitor = stranger.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        )
        stranger.connect(switchboard.endpoint)
        await stranger.send(wire.encode(Knock("stranger")))
        event = parse_monitor_message(await monitor.recv_multipart())["event"]
        stranger.monitor(None, 0)
        assert event == zmq.EVENT_DISCONNECTED

        KEYS.secure_as_rank(rank)
        rank.connect(switchboard.endpoint)
        await rank.send_multipart([b"\xc1 not msgpack", wire.encode(Knock("second frame"))])
        await rank.send(wire.encode(Knock("rank")))
        assert await heard.get() == Knock("rank")
    finally:
        context.destroy(linger=0)
        switchboard.close()


async def test_shared_memory_needs_the_token_and_goes_with_its_view():
    job = os.urandom(8).hex()
    broker, client = Broker(job, b"token"), BrokerClient(job, b"token", session=0, view=1)
    try:
        first = MemoryFile()
        await asyncio.to_thread(client.share, "area", first)
        kept = await asyncio.to_thread(client.share, "area", MemoryFile())
        assert os.path.sameopenfile(kept.fd, first.fd)
        with pytest.raises(ac.ActorcommError, match="did not arrive"):
            await asyncio.to_thread(dataclasses.replace(client, token=b"guess").share, "area")
        broker.retire(session=0, view=1)
        with pytest.raises(ac.ActorcommError, match="did not arrive"):
            await asyncio.to_thread(client.share, "area")
    finally:
        broker.close()


def test_damaged_messages_are_refused_or_still_well_typed():
    rng, data = random.Random(0), wire.encode(HELLO)
    assert wire.decode(data, messages.ToNode) == HELLO
    refused = 0
    for _ in range(3000):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            message = wire.decode(bytes(damaged), messages.ToNode)
        except ValueError:
            refused += 1
        else:
            assert [type(field) for field in message.member] == [int, int]
    assert 2000 < refused < 3000


def test_the_secret_is_made_once_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    secret, path = find_secret(), tmp_path / "actorcomm" / "secret"
    assert len(secret) == 64
    assert find_secret() == secret
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]

    path.chmod(0o644)
    with pytest.raises(ac.InvalidArgument, match="chmod 600"):
        find_secret()
    monkeypatch.setenv("ACTORCOMM_SECRET", "from the environment")
    assert find_secret() == "from the environment"
