"""Schedules for rules that live in the real links or the trainer, on `actorcomm.testing`."""

import numpy as np

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate
from tests.simulator.promises import ALL_OR_NOTHING, NO_SILENT_HANG, TRAINING, require

CALLS, SAMPLES, BATCH, RATE = 4, 48, 12, 0.1


def kills(seed):
    def given(rank, call):
        return np.arange(64) * (rank + 1) + call

    def job(comm):
        outcomes = []
        if comm.rank == seed % 4:
            inject(Kill(comm.rank, during=CALLS))
        for call in range(CALLS):
            x = given(comm.rank, call)
            try:
                comm.all_reduce(x, out=x, algorithm="ring").wait()
            except ac.MembershipChanged:
                is_untouched = (x == given(comm.rank, call)).all()
                require(is_untouched, ALL_OR_NOTHING, "rank {} finds x changed", comm.rank)
                return outcomes
            is_right = (x == sum(given(rank, call) for rank in comm.members)).all()
            require(is_right, ALL_OR_NOTHING, "rank {} gets a wrong sum", comm.rank)
            outcomes.append(call)
        return outcomes

    first, *others = simulate(job, [2, 2], seed=seed).values.values()
    require(all(each == first for each in others), ALL_OR_NOTHING, "survivors differ")


def mismatches(seed):
    def job(comm):
        x = np.ones(8)
        comm.all_reduce(x, algorithm="ring").wait()
        try:
            comm.all_reduce(x, "max" if comm.rank == seed % 3 else "sum", algorithm="ring").wait()
        except ac.Mismatch:
            return
        require(False, NO_SILENT_HANG, "rank {} misses a mismatch", comm.rank)

    simulate(job, [1, 2], seed=seed)


def training(seed):
    data = np.random.default_rng(0).normal(size=(SAMPLES, 3))
    expected = np.zeros(3)
    for batch in data.reshape(-1, BATCH, 3):
        expected -= RATE * (expected - batch.mean(0))

    def job(comm):
        params = {"w": np.zeros(3)}
        rule = ac.optim.SGD(lr=RATE)
        trainer = ac.ArrayTrainer(comm, params, rule, global_batch=BATCH, shuffle=False)
        for step in trainer.steps(SAMPLES):
            if (step.index, comm.rank) == (1, seed % 3):
                inject(Kill(comm.rank, during=2))
            for indices in step:
                step.add({"w": params["w"] - data[indices].mean(0)}, 0.0)
        return params["w"]

    result = simulate(job, 3, seed=seed, restarts=0, on_failure=("raise", "shrink")[seed % 2])
    for rank, weights in result.values.items():
        require(np.allclose(weights, expected), TRAINING, "rank {} ends with {}", rank, weights)


def compression(seed):
    gradients = np.random.default_rng(seed).normal(size=(3, 4))

    def job(comm):
        owed = np.zeros_like(gradients)
        if comm.rank == seed % 3:
            inject(Kill(comm.rank, during=3))
        for _ in range(2 * CALLS):
            try:
                total = comm.all_reduce(gradients[comm.rank], codec="topk:k=1", key="g").wait()
            except ac.MembershipChanged:
                comm.sync().wait()
                continue
            owed += gradients
            sent = owed * (abs(owed) == abs(owed).max(1, keepdims=True))
            owed -= sent
            is_right = np.allclose(total, sent[list(comm.members)].sum(0), atol=1e-5)
            require(is_right, TRAINING, "rank {} has lost some of a gradient", comm.rank)

    simulate(job, 3, seed=seed)


SCENARIOS = {each.__name__: each for each in (kills, mismatches, training, compression)}
