"""Handing state over: at the start, and to replacements."""

import os
import time

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import await_mark, die, mark, sync_until_size


def first_sync(comm):
    mine = {"rank": comm.rank, 7: (np.full((2, 2), comm.rank, "float16").T, [None, "é", 2**100])}
    state = comm.sync(mine, shard=("stage", comm.rank % 2)).wait()
    assert state[7][0].tolist() == [[comm.rank % 2] * 2] * 2
    assert state[7][1] == [None, "é", 2**100]
    assert comm.sync(mine, shard=("stage", comm.rank % 2)).wait() is mine
    return state["rank"]


def test_the_first_sync_gives_each_shard_its_first_members_state(jobs):
    assert jobs.run(first_sync, 4) == {0: 0, 1: 1, 2: 0, 3: 1}


def state_that_cannot_travel(comm):
    with pytest.raises(ac.InvalidArgument, match=r"on rank 0, state\['a'\]\[1\] is a set"):
        comm.sync({"a": [1, {2}]}).wait()
    return comm.sync({"a": comm.rank}).wait()


def test_state_that_cannot_be_sent_raises_everywhere(jobs):
    assert jobs.run(state_that_cannot_travel, 2) == {0: {"a": 0}, 1: {"a": 0}}


async def descent(comm):
    """The loop from the manual. Rank 0 dies at step 5, and rank 2 with it."""
    state = {"step": 0, "weights": np.arange(500_000.0) + 1000 * comm.joined_late}
    if comm.joined_late:
        with pytest.raises(ac.InvalidArgument, match="first operation must be sync"):
            comm.barrier()
    while (state := await comm.sync(state))["step"] < 10 or comm.size < 3:
        if state["step"] == 5 and comm.rank != 1 and not comm.joined_late:
            die()
        try:
            gradient = await comm.all_reduce(np.ones(500_000), "mean")
        except ac.MembershipChanged:
            continue
        state = {"step": state["step"] + 1, "weights": state["weights"] - gradient}
    assert (state["weights"] == np.arange(500_000.0) - state["step"]).all()
    return comm.joined_late, comm.members, state["step"]


def test_replacements_take_a_peers_state(jobs):
    late, members, steps = zip(*jobs.run(descent, 3).values(), strict=True)
    assert late == (True, False, True)
    assert set(members) == {(0, 1, 2)}
    assert len(set(steps)) == 1


def lose_ranks(comm, victims):
    state, shard = {"owner": comm.rank}, comm.rank % 2
    if not comm.joined_late:
        state = comm.sync(state, shard=shard).wait()
        if comm.rank in victims:
            die()
        with pytest.raises(ac.MembershipChanged):
            comm.barrier().wait()
    try:
        return sync_until_size(comm, state, 3, shard=shard)
    except ac.StateLost as error:
        return str(error)


def test_a_replacement_takes_the_state_of_its_own_shard(jobs):
    assert jobs.run(lose_ranks, 3, [2]) == {0: {"owner": 0}, 1: {"owner": 1}, 2: {"owner": 0}}


def test_a_shard_without_a_holder_is_lost_for_all(jobs):
    messages = jobs.run(lose_ranks, 3, [1])
    assert len(messages) == 3
    assert all("no living rank holds the state of shard 1" in text for text in messages.values())


def last_holder_dies(comm):
    operation = comm.sync({})
    if comm.joined_late:
        mark("knocked")
        with pytest.raises(ac.StateLost):
            operation.wait()
        return "lost"
    operation.wait()
    if comm.rank == 1:
        await_mark("knocked")
    return die()


def test_a_waiting_replacement_learns_that_the_last_holder_died(jobs):
    job = jobs.start(last_holder_dies, 2)
    assert job.exit_code() == 137
    assert job.returned() == {0: "lost"}


class DiesWhenRead(dict):
    def items(self):
        return die()


def donor_dies(comm):
    state = {"weights": np.arange(1_000_000) * (not comm.joined_late)}
    if not comm.joined_late:
        state = comm.sync(state).wait()
        if comm.rank == 2:
            die()
        with pytest.raises(ac.MembershipChanged):
            comm.barrier().wait()
        if comm.rank == 0:
            state = DiesWhenRead(state)
    state = sync_until_size(comm, state, 3)
    return comm.joined_late, int(state["weights"].sum())


def test_a_sync_outlives_its_donor(jobs):
    total = sum(range(1_000_000))
    assert jobs.run(donor_dies, 3) == {0: (True, total), 1: (False, total), 2: (True, total)}


def slow_newcomer(comm):
    if comm.joined_late:
        mark("connected", os.getpid())
        time.sleep(300)
    comm.sync({}).wait()
    if comm.rank == 1:
        die()
    await_mark("connected")
    for _ in range(20):
        comm.sync({}).wait()
    return comm.members


def test_a_replacement_that_has_not_reached_sync_holds_nobody_up(jobs):
    assert jobs.run(slow_newcomer, 2) == {0: (0,)}


def test_state_that_goes_bad_later_is_found_before_a_recovery_needs_it():
    with ac.connect() as comm:
        for _ in range(3):
            comm.sync({"seen": []}).wait()
        with pytest.raises(ac.InvalidArgument, match="is a set"):
            comm.sync({"seen": set()})
