"""A rank that drains leaves at a sync, and nothing raises on the others."""

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import mark


def count(comm, drains_at):
    state, sizes = {"step": 0, "total": 0}, []
    if drains_at[comm.rank] == -1:
        comm.drain()
    try:
        while (state := comm.sync(state).wait())["step"] < 6:
            sizes.append(comm.size)
            if state["step"] == drains_at[comm.rank]:
                comm.drain()
            state = {"step": state["step"] + 1, "total": state["total"] + comm.all_reduce(1).wait()}
    except ac.Drained:
        with pytest.raises(ac.Disconnected):
            comm.barrier().wait()
        mark(f"drained-{comm.rank}", sizes)
        raise
    return sizes, state["total"]


def test_ranks_leave_between_steps_but_not_before_the_first_handover(jobs):
    job = jobs.start(count, 4, [-1, 2, None, 2])
    assert job.results() == {2: ([4, 3, 3, 1, 1, 1], 13)}
    left = [(job.folder / f"drained-{rank}").read_text() for rank in (0, 1, 3)]
    assert left == ["[4]", "[4, 3, 3]", "[4, 3, 3]"]
    assert "replac" not in job.output


def test_a_job_ends_well_when_all_drain(jobs):
    assert jobs.run(count, 2, [1, 1]) == {}


async def train(comm):
    params, seen = {"w": np.zeros(1)}, []
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=1), global_batch=6, shuffle=False)
    async for step in trainer.steps(24):
        async for indices in step:
            if (comm.rank, step.index) == (0, 1):
                comm.drain()
            step.add({"w": np.array([indices.mean()])}, 0.0)
        seen.append(step.contributors)
    return seen, params["w"].item()


def test_a_trainer_finishes_its_step_first(jobs):
    contributors = [(0, 1, 2)] * 2 + [(1, 2)] * 2
    assert jobs.run(train, 3) == dict.fromkeys((1, 2), (contributors, -(2.5 + 8.5 + 14.5 + 20.5)))
