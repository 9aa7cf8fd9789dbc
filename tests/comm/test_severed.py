"""Payload links that break while both of their ranks live."""

import os
import socket

import numpy as np

from actorcomm.transports import links
from tests.jobs import await_mark, mark


def cut(link):
    with socket.socket(fileno=os.dup(link.fd)) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def cut_new_links(count):
    finish, left = links.Opening.finish, [count]

    def finish_and_cut(opening):
        link, caller = finish(opening)
        if left[0]:
            left[0] -= 1
            cut(link)
        return link, caller

    links.Opening.finish = finish_and_cut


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
