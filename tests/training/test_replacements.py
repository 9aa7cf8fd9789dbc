"""Scripts that do more than one plain loop, and lose a rank."""

import itertools
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import await_mark, die, mark, until


def make_trainer(comm, **options):
    params = {"w": np.zeros(1)}
    return params["w"], ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=1), global_batch=4, **options)


def take(step):
    for _ in step:
        step.add({"w": -np.ones(1)}, 0.0)
    time.sleep(0.02)


def decaying(comm):
    """Both founders die in turn. A founder's own sync comes first, and is not the trainer's."""
    if not comm.joined_late:
        comm.sync({"config": 1}).wait()
    history, counts = [], Counter()
    weights, trainer = make_trainer(comm, extra={"history": history, "counts": counts})
    for step in trainer.steps(8, max_steps=100_000):
        if comm.size == 2 and counts["together"] == 3 + 3 * comm.rank and not comm.joined_late:
            die()
        take(step)
        trainer.optimizer.lr *= 0.99
        history.append(step.index)
        counts["together"] += len(step.contributors) == 2
        if counts["together"] == 10:
            return weights[0], history, comm.joined_late
    raise AssertionError


def test_the_learning_rate_and_the_users_containers_are_handed_over(jobs):
    first, second = jobs.run(decaying, 2).values()
    weight, history, is_late = first
    assert first == second
    assert is_late
    assert history == list(range(len(history)))
    assert weight == pytest.approx(sum(0.99**step for step in history))


def reduces_between_calls(comm):
    _, trainer = make_trainer(comm)
    for epoch in itertools.count(1):
        for step in trainer.steps(8, epochs=epoch):
            if step.index == 4 and comm.rank == 1:
                die()
            take(step)
        if comm.joined_late:
            with pytest.raises(ac.InvalidArgument, match="passing through calls of steps"):
                comm.all_reduce(1)
            mark("refused")
            return "refused"
        try:
            if comm.all_reduce(int(epoch > 3 and Path("refused").exists())).wait():
                return "went on"
        except ac.MembershipChanged:  # The replacement came in at the sync that ended steps().
            comm.sync().wait()
    raise AssertionError


def test_a_replacement_that_is_behind_cannot_pair_its_calls_with_the_others(jobs):
    assert jobs.run(reduces_between_calls, 2) == {0: "went on", 1: "refused"}


def syncs_inside_a_step(comm):
    _, trainer = make_trainer(comm, shuffle=False)
    for step in trainer.steps(4):
        for indices in step:
            if comm.rank == 1:
                die()
            comm.sync().wait()
            step.add({"w": np.ones(1)}, indices.mean())
        return step.loss
    raise AssertionError


def test_a_sync_of_the_users_inside_a_step_loses_no_sample(jobs):
    assert jobs.run(syncs_inside_a_step, 2, restarts=0) == {0: 1.5}


def syncs_only_at_the_top(comm):
    comm.sync({"config": 1}).wait()
    if comm.rank == 1:
        die()
    for step in make_trainer(comm)[1].steps(4, max_steps=3):
        take(step)
    await_mark("told")


def test_the_node_says_what_a_replacement_waits_for(jobs):
    job = jobs.start(syncs_only_at_the_top, 2)
    until(lambda: "rank 1 has waited 5 s for the others to call sync()" in job.output)
    mark(job.folder / "told")
    assert job.results() == {0: None}
