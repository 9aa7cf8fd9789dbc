"""Steps that use everything at once, under kills, freezes and slow links drawn from a seed."""

import random

import numpy as np

import actorcomm as ac
from actorcomm.testing import Freeze, Kill, Link, SetLink, simulate, sleep

STEPS = 12


async def job(comm):
    state = {"step": 0, "sum": 0.0}
    groups = {}
    while (state := await comm.sync(state))["step"] < STEPS:
        step, members = state["step"], comm.members
        half = members[comm.index % 2 :: 2]
        group = groups[half] = groups.get(half) or comm.group(half)
        sleep(0.03)
        comm.tree[("communicator", "compressor", "heartbeat")[step % 3]].kill()
        started = [
            comm.send(step, members[comm.index - 1]),
            group.all_reduce(np.ones(8), codec="topk:k=8", key="x"),
            comm.recv(members[(comm.index + 1) % comm.size]),
        ]
        try:
            _, ones, heard = [await operation for operation in started]
            assert (ones[0], heard) == (len(half), step)
            rows = await comm.all_to_all([np.full(500, step)] * comm.size)
        except ac.MembershipChanged:
            for operation in started:
                operation._seen = True
            continue
        state = {"step": step + 1, "sum": state["sum"] + np.mean(rows)}
    return state["sum"]


def draw_fault(rng):
    rank, at = rng.randrange(1, 6), rng.uniform(0.01, 0.5)
    return rng.choice(
        [
            Kill(rank, at=at),
            Kill(rank, at=at, during=4),
            Kill(rank, at=at, during=4),
            Freeze(rank, at=at, seconds=rng.uniform(0, 0.4)),
            SetLink(rng.sample(range(3), 2), Link(rng.uniform(0, 0.003), 1e7), at=at),
        ]
    )


def test_every_step_counts_once(request):
    first = request.config.getoption("--kill-seed")
    for seed in range(first, first + request.config.getoption("--kills") // 3):
        rng = random.Random(seed)
        faults = [draw_fault(rng) for _ in range(6)]
        result = simulate(job, [2, 1, 3], faults=faults, seed=seed, failure_timeout=0.2)
        assert set(result.values.values()) == {sum(range(STEPS))}, seed
        assert not any("waiting" in line for line in result.log), seed
