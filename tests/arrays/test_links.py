"""Sends and receives in the native loop and its Python twin, over sockets and over pipes."""

import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from actorcomm.arrays import fallback
from actorcomm.arrays._native import DONE, FLAG_BYTES, PIPES_BYTES, STALLED, Lane, Link
from actorcomm.schedules.program import Place, commit, copy, encode, receive, send

TARGET, SOURCE = 3, 4
FOREVER_NS = 10**11
NBYTES = 5_000_001  # more than any buffer on the way


@pytest.fixture(params=["socket", "pipes", "python", "mixed"])
def lanes(request):
    pipes, lanes = mmap.mmap(-1, PIPES_BYTES), []
    for side, end in enumerate(socket.socketpair()):
        if request.param == "python" or (request.param, side) == ("mixed", 0):
            link = fallback.Link(end.detach())
            lanes.append(fallback.Lane(b"", side, 2, 0, 0))
        else:
            link = Link(end.detach(), *((pipes, side) if request.param == "pipes" else ()))
            lanes.append(Lane(bytearray(2 * FLAG_BYTES), side, 2, 0, 0))
        lanes[-1].attach(1 - side, link)
    return lanes


def swap(peer):
    outward, inward = send(peer, Place(SOURCE), NBYTES), receive(peer, Place(TARGET), NBYTES)
    return encode([*outward, *inward, *commit()])


def test_two_facing_sends_do_not_block_each_other(lanes):
    sources, targets = [os.urandom(NBYTES) for _ in lanes], [bytearray(NBYTES) for _ in lanes]
    with ThreadPoolExecutor(2) as threads:
        runs = [
            threads.submit(lane.run, swap(1 - n), FOREVER_NS, targets[n], sources[n])
            for n, lane in enumerate(lanes)
        ]
        assert [run.result(30) for run in runs] == [DONE, DONE]
    assert targets == sources[::-1]


def test_a_write_waits_for_the_send_that_reads_there(lanes):
    data = os.urandom(NBYTES)
    buffer, got = bytearray(data), bytearray(NBYTES)
    overwrite = copy(Place(TARGET), Place(SOURCE), NBYTES)
    sending = encode([*send(1, Place(TARGET), NBYTES), *overwrite, *commit()])
    receiving = encode(receive(0, Place(TARGET), NBYTES))
    while not lanes[1].finished:
        if not lanes[0].finished:
            lanes[0].run(sending, 0, buffer, bytes(NBYTES))
        lanes[1].run(receiving, 0, got)
    assert (got, buffer) == (data, bytes(NBYTES))


@pytest.mark.parametrize("peer_has_gone", [False, True])
def test_only_a_halt_ends_a_wait_for_a_silent_peer(lanes, peer_has_gone):
    waiter = lanes[0]
    if peer_has_gone:
        del lanes[1]
    with ThreadPoolExecutor(1) as threads:
        run = threads.submit(waiter.run, swap(1), FOREVER_NS, bytearray(NBYTES), bytes(NBYTES))
        with pytest.raises(TimeoutError):
            run.result(0.05)
        waiter.halt()
        assert (run.result(30), waiter.held) == (STALLED, False)


def test_what_was_sent_before_the_end_still_arrives(lanes):
    assert lanes.pop().run(encode([*send(0, Place(TARGET), 4), *commit()]), 0, b"last") == DONE
    got = bytearray(4)
    assert (lanes[0].run(encode(receive(1, Place(TARGET), 4)), 0, got), got) == (DONE, b"last")


@pytest.mark.parametrize(
    "program",
    [
        send(0, Place(SOURCE), 1),
        send(2, Place(SOURCE), 1),
        send(1, Place(SOURCE), 9),
        receive(-1, Place(TARGET), 1),
        receive(1, Place(TARGET, 1), 8),
        receive(1, Place(SOURCE), 1),
    ],
)
def test_a_transfer_out_of_range_is_refused(program):
    lane, (near, far) = Lane(bytearray(2 * FLAG_BYTES), 0, 2, 0, 0), socket.socketpair()
    lane.attach(1, Link(near.detach()))
    with far, pytest.raises(ValueError, match="instruction 0 is invalid"):
        lane.run(encode(program), 0, bytearray(8), b"12345678")
