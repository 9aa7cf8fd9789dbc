"""Gates, trunks and the search for a job, in one process."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

import pytest

import actorcomm as ac
from actorcomm.cluster import search
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.listeners import listen_for_nodes
from actorcomm.cluster.search import Search
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.trunks import Trunks, is_closed
from actorcomm.protocol.epochs import Envelope, Epoch, Handover, Seat
from actorcomm.protocol.joining import Address, Invitation, Redirect

KEYS = Keys("the right secret")
INVITATION = Invitation("job", "127.0.0.1", 1, 3)
HAS_IPV6 = Path("/proc/net/if_inet6").exists() and " lo" in Path("/proc/net/if_inet6").read_text()


class Site(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.said, self.events = [], asyncio.Queue()

    def gate(self, answer=None, host="127.0.0.1"):
        listener = listen_for_nodes(Address(host, 0), None, print)
        gate = Gate(KEYS, listener, 60, self.said.append)
        gate.answer = answer or gate.own_answer
        self.callback(gate.close)
        return gate

    async def find(self, *addresses, own=None, keys=KEYS, timeout=60):
        return await Search(addresses, keys, own, self.said.append).find(timeout)

    def trunks(self, gate, refusal=None):
        def hear(message):
            self.events.put_nowait(message)
            return refusal

        trunks = Trunks(KEYS, gate, 60, hear, lambda *why: self.events.put_nowait(why))
        self.push_async_callback(trunks.close)
        return trunks

    def nobody(self):
        held = self.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        return Address(*held.getsockname())


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


async def test_the_founder_is_found_past_a_dead_address_and_a_node_that_searches_too(site):
    founder = site.gate(INVITATION).address
    assert await site.find(site.nobody(), site.gate().address, founder) == (founder, INVITATION)


async def test_a_member_on_the_founders_host_redirects_to_its_own_address(site):
    founder = site.gate(INVITATION, "127.0.0.2").address
    member = site.gate(Redirect(founder._replace(host="127.0.0.1")), "127.0.0.2")
    assert await site.find(member.address) == (founder, INVITATION)


async def test_a_node_founds_the_job_only_if_it_is_listed_first_and_there_is_none(site):
    own, other = site.gate(), site.gate(INVITATION)
    by_name = own.address._replace(host="localhost")
    assert await site.find(by_name, site.nobody(), site.gate().address, own=own.own_answer) is None
    with pytest.raises(ac.Disconnected):
        await site.find(site.nobody(), by_name, own=own.own_answer, timeout=0.2)
    found = await site.find(by_name, other.address, own=own.own_answer)
    assert found == (other.address, INVITATION)


@pytest.mark.skipif(not HAS_IPV6, reason="this machine has no IPv6 loopback")
@pytest.mark.parametrize("host", ["::1", "127.0.0.1"])
async def test_a_name_may_lead_to_either_family(site, monkeypatch, host):
    founder = site.gate(INVITATION, host).address
    both = [(0, 0, 0, "", (ip, 0)) for ip in ("::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
    assert await site.find(founder._replace(host="lab-0")) == (founder, INVITATION)


async def test_a_search_gives_up_with_what_it_met(site):
    nobody = site.nobody()
    with pytest.raises(ac.Disconnected, match=f"in 1.2 s. {nobody}: nothing takes a connection"):
        await site.find(nobody, timeout=1.2)
    assert site.said == [f"waiting up to 1.2 s for a node that has --listen at {nobody}"]


async def test_both_ends_name_a_wrong_secret(site):
    finding = asyncio.create_task(site.find(site.gate(INVITATION).address, keys=Keys("wrong")))
    while len(told := [text for text in site.said if "another secret" in text]) < 2:
        await asyncio.sleep(0.01)
    assert not finding.done()
    finding.cancel()
    await asyncio.wait([finding])
    assert sorted(text.split()[0] for text in told) == ["still", "turned"]
    assert all("set the same ACTORCOMM_SECRET" in text for text in told)


async def test_another_version_is_refused(site, monkeypatch):
    monkeypatch.setattr(search, "PROTOCOL_VERSION", 99)
    with pytest.raises(ac.InvalidArgument, match=r"version 99 .* install the same actorcomm"):
        await site.find(site.gate(INVITATION).address)


def envelope(nbytes):
    seat = Seat(0, "token", Address("host", 1))
    return Envelope(1, seat, "to", Handover(Epoch(1, (seat,), 1), os.urandom(nbytes)))


async def test_messages_arrive_in_order_however_many_frames_they_take(site):
    own, other = site.gate(), site.gate()
    site.trunks(other)
    trunks, sent = site.trunks(own), [envelope(nbytes) for nbytes in (1, 3 << 20, 0)]
    for message in sent:
        trunks.send("peer", other.address._replace(host="localhost"), message)
    assert [await site.events.get() for _ in sent] == sent


async def test_a_closed_port_and_a_refusal_are_both_reported(site):
    trunks, strict = site.trunks(site.gate()), site.gate()
    trunks.send("nobody", site.nobody(), envelope(1))
    assert await site.events.get() == ("nobody", None)
    site.trunks(strict, "not here")
    trunks.send("strict", strict.address, message := envelope(1))
    assert [await site.events.get() for _ in range(2)] == [message, ("strict", "not here")]


@pytest.mark.parametrize(
    ("manner", "verdict"), [("dies", True), ("greets", False), ("mute", False)]
)
async def test_a_port_that_takes_one_last_call_is_found_closed(manner, verdict, monkeypatch):
    monkeypatch.setattr("actorcomm.cluster.trunks.GREETING_S", 0.01 if manner == "mute" else 60)
    writers = []

    def answer(reader, writer):
        writers.append(writer)
        if manner == "dies":
            server.close()
            writer.close()
        elif manner == "greets":
            writer.write(b"\xff")

    server = await asyncio.start_server(answer, "127.0.0.1")
    try:
        assert await is_closed(Address(*server.sockets[0].getsockname())) == verdict
    finally:
        for each in (server, *writers):
            each.close()
