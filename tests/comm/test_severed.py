"""Payload links that break while both of their ranks live."""

import os
import socket
from functools import partial

import numpy as np

from actorcomm.transports import links
from tests.jobs import await_mark, mark


def cut(link):
    with socket.socket(fileno=os.dup(link.fd)) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def finish_and_cut(finish):
    link, caller = finish()
    cut(link)
    return link, caller


def cut_new_links(count):
    finish, left = links.Opening.finish, [count]

    def finish_and_perhaps_cut(opening):
        if not left[0]:
            return finish(opening)
        left[0] -= 1
        return finish_and_cut(partial(finish, opening))

    links.Opening.finish = finish_and_perhaps_cut


def loses_links(comm, times):
    x = np.arange(100_000.0) * (comm.rank + 1)
    comm.barrier().wait()
    if comm.rank == 1:
        cut_new_links(times - 1)
        cut(comm._channel._transport._links._links[0])
    summing = comm.all_reduce(x, out=x)
    total = summing.wait()
    assert (total == np.arange(100_000.0) * sum(r + 1 for r in summing.contributors)).all()
    return summing.contributors


def test_an_operation_starts_again_on_new_links(jobs):
    job = jobs.start(loses_links, 2, 1, transport="tcp")
    assert job.results() == {0: (0, 1), 1: (0, 1)}
    assert job.output.count("the link between ranks 0, 1 broke; all_reduce") == 1


def test_a_link_that_keeps_breaking_costs_one_of_its_ranks(jobs):
    job = jobs.start(loses_links, 2, 99, transport="tcp", on_failure="shrink")
    [(rank, contributors)] = job.results().items()
    assert contributors == (rank,)
    assert "(retry 3 of 3)" in job.output
    assert f"rank {1 - rank} was removed because its link to rank {rank} kept" in job.output


def loses_a_link_in_each_view(comm, peers):
    parts = [np.full(100_000, comm.rank)] * comm.size
    comm.all_to_all(parts).wait()
    if comm.rank == 0:
        open_link, later = links.LaneLinks._open, dict(enumerate(peers[1:], 2))

        def open_and_cut(lane_links, peer):
            opening = open_link(lane_links, peer)
            if later.get(comm._engine.standing.view.number) == peer:
                opening.finish = partial(finish_and_cut, opening.finish)
            return opening

        links.LaneLinks._open = open_and_cut
        cut(comm._channel._transport._links._links[peers[0]])
    return [part[-1] for part in comm.all_to_all(parts).wait()]


def test_each_link_has_its_own_retries(jobs):
    job = jobs.start(loses_a_link_in_each_view, 3, [1, 1, 1, 2, 2], transport="tcp")
    assert job.results() == {rank: [0, 1, 2] for rank in range(3)}
    assert job.output.count("the link between ranks 0, 2 broke") == 2
    assert "(retry 1 of 3)" in job.output.split("ranks 0, 2 broke")[1]


def posts_through_breaks(comm):
    if comm.rank == 1:
        first = [comm.recv(0).wait()[0] for _ in range(5)]
        [stream] = comm._engine.post._courier._from.values()
        cut(stream.link)
        mark("cut")
        return first + [comm.recv(0).wait()[-1] for _ in range(35)]
    sends = [comm.send(np.full(200_000, n), 1) for n in range(20)]
    await_mark("cut")
    for send in sends + [comm.send(np.full(3, n), 1) for n in range(20, 40)]:
        send.wait()
    return None


def test_messages_arrive_once_and_in_order(jobs):
    assert jobs.run(posts_through_breaks, 2, transport="tcp")[1] == list(range(40))
