"""Ranks meet in threads here, at each kind of place."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from actorcomm import Disconnected
from actorcomm.cluster.meetings import base, sockets, store
from actorcomm.protocol.joining import Address
from tests.jobs import PATIENCE_S, until


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def address(jobs):
    return Address("127.0.0.1", jobs.reserve_port())


@pytest.fixture(params=["port", "host", "store"])
def meeting(request, address, tmp_path):
    """`meeting(rank, size)` opens one, always at the same place."""
    if request.param == "store":
        from torch.distributed import HashStore

        shared = HashStore()
        return lambda rank, size, timeout=PATIENCE_S: store.StoreMeeting(
            shared, rank, size, timeout
        )
    where, job = address if request.param == "port" else None, str(tmp_path)
    return lambda rank, size, timeout=PATIENCE_S: sockets.SocketMeeting(
        rank, size, timeout, where, job
    )


def attend(meeting, rounds=(b"",)):
    with contextlib.closing(meeting):
        try:
            return [meeting.all_gather(word * (meeting.rank + 1)) for word in rounds]
        except Disconnected as error:
            return str(error)


def test_one_meeting_after_another(meeting, pool):
    for words in ([b"a", b"b" * 3000], [b"c"], [b"d", b"e", b"f"]):
        ends = [pool.submit(attend, meeting(rank, 4), words) for rank in (2, 3, 0, 1)]
        expected = [[word * (rank + 1) for rank in range(4)] for word in words]
        assert [end.result() for end in ends] == [expected] * 4


def test_all_hear_who_is_missing_by_the_earliest_deadline(meeting, pool):
    hub = pool.submit(attend, meeting(0, 4))
    assert "ranks 1, 3 did not come" in attend(meeting(2, 4, 1.0))
    assert "ranks 1, 3 did not come" in hub.result()


def test_a_missing_rank_0_is_named_while_it_is_awaited(meeting, monkeypatch, caplog):
    monkeypatch.setattr(base, "FIRST_NOTICE_S", 0)
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=itertools.count(0, 0.002).__next__))
    assert "rank 0 did not come" in attend(meeting(1, 2, 0.05))
    assert "rank 1 has waited 0 s for rank 0" in caplog.text


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ([(0, 2), (1, 3)], "size is 2 on rank 0 but 3 on rank 1"),
        ([(0, 3), (1, 3), (1, 3)], "two processes say that they are rank 1"),
        ([(0, 2), (0, 2)], "two processes say that they are rank 0"),
    ],
)
def test_all_hear_of_a_contradiction(meeting, pool, claims, words):
    for end in [pool.submit(attend, meeting(*claim)) for claim in claims]:
        assert words in end.result()


def call(address):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(address)


def test_strangers_at_the_port_disturb_nothing(address, pool):
    hub = pool.submit(attend, sockets.SocketMeeting(0, 2, PATIENCE_S, address, "ours"), [b"a"])
    with contextlib.ExitStack() as stack:
        for words in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", b"\0\0", *[b""] * 80):
            stack.enter_context(until(lambda: call(address))).sendall(words)
        other = attend(sockets.SocketMeeting(1, 2, 0.2, address, "another"))
        assert "another program or job holds the address" in other
        ours = attend(sockets.SocketMeeting(1, 2, PATIENCE_S, address, "ours"), [b"a"])
    assert ours == hub.result() == [[b"a", b"aa"]]


def test_a_rank_writes_nothing_to_another_programs_port(address):
    with socket.create_server(address) as server:
        assert "did not come" in attend(sockets.SocketMeeting(1, 2, 0.05, address, ""))
        with server.accept()[0] as caller:
            assert caller.recv(1) == b""


@pytest.mark.parametrize("quitter", [0, 1])
def test_a_rank_that_ends_between_rounds_is_named(address, pool, quitter):
    meetings = [sockets.SocketMeeting(rank, 2, PATIENCE_S, address, "") for rank in range(2)]
    pool.submit(attend, meetings[quitter])
    assert f"rank {quitter} has ended" in attend(meetings[1 - quitter], [b"", b""])
