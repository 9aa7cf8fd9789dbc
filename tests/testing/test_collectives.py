"""The library's promises, on simulated ranks."""

import random

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep
from tests.comm.conformance import ALL_REDUCE, CALLS, assert_equal, conform

NODES = [[1], [1, 1], [2, 1], [4], [1, 3, 1], [2, 4], [3, 1, 1, 2], [5, 3], [2, 3, 4]]


@pytest.mark.parametrize("nodes", NODES, ids=str)
def test_conformance(nodes):
    result = simulate(lambda comm: conform(comm, 1, 1, 0.1 * (comm.size < 6)), nodes)
    assert len(result.values) == sum(nodes)
    assert min(result.values.values()) >= len(CALLS)


def row(rank):
    return np.arange(12.0) + 100**rank


def total(ranks):
    return sum(map(row, ranks))


def rows(ranks):
    return np.stack([row(rank) for rank in ranks])


def all_reduce(algorithm):
    return lambda c, x: (c.all_reduce(x, out=x, algorithm=algorithm), total)


def at_root(comm, expect):
    return expect if comm.rank == comm.leader else lambda ranks: None


# Each starts a call, and says what it must give for any contributors.
COLLECTIVES = {
    **{f"all_reduce {name}": all_reduce(name) for name in ALL_REDUCE},
    "codec": lambda c, x: (c.all_reduce(x, out=x, codec="topk:k=12", key="x"), total),
    "dict": lambda c, x: (c.all_reduce({"x": x}), lambda ranks: {"x": total(ranks)}),
    "reduce": lambda c, x: (c.reduce(x, c.leader), at_root(c, total)),
    "gather": lambda c, x: (c.gather(x, c.leader), at_root(c, rows)),
    "all_gather": lambda c, x: (c.all_gather(x), rows),
    "all_gather_list": lambda c, x: (c.all_gather_list(x), lambda ranks: list(rows(ranks))),
    "broadcast": lambda c, x: (c.broadcast(x, c.leader), lambda _: row(c.leader)),
    "scatter": lambda c, x: (c.scatter(rows(c.members), c.leader), lambda _: row(c.rank)),
    "all_to_all": lambda c, x: (c.all_to_all([x] * c.size), lambda ranks: list(rows(ranks))),
    "reduce_scatter": lambda c, x: (
        c.reduce_scatter(x),
        lambda ranks: np.array_split(total(ranks), c.size)[c.index],
    ),
    "barrier": lambda c, x: (c.barrier(), lambda _: None),
}


@pytest.mark.parametrize("on_failure", ["raise", "shrink"])
@pytest.mark.parametrize("ranks", [None, (3, 0, 4, 1)], ids=["job", "group"])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_survivors_agree_wherever_a_rank_dies(name, ranks, on_failure, request):
    def main(job, victims):
        comm = job if ranks is None or job.rank not in ranks else job.group(ranks)
        outcomes = []
        if job.rank in victims:
            inject(Kill(job.rank, during=3))
        for _ in range(4 if job.rank in (ranks or job.members) else 0):
            x = row(comm.rank)
            operation, expect = COLLECTIVES[name](comm, x)
            try:
                assert_equal(operation.wait(), expect(operation.contributors))
                outcomes.append(operation.contributors)
            except ac.MembershipChanged:
                assert_equal(x, row(comm.rank))
                outcomes.append("raised")
        job.sync().wait()
        return outcomes

    first = request.config.getoption("--kill-seed")
    for seed in range(first, first + request.config.getoption("--kills") // 8):
        rng = random.Random(f"{name} {ranks} {on_failure} {seed}")
        victims = rng.sample(ranks or range(5), rng.choice([1, 1, 2]))
        result = simulate(
            lambda job, victims=victims: main(job, victims),
            [2, 1, 2],
            seed=rng.getrandbits(32),
            on_failure=on_failure,
        )
        # A second victim lives if the first one's death ends its collectives before its own.
        assert set() < set(range(5)) - set(result.values) <= set(victims), seed
        seen = [outcomes for outcomes in result.values.values() if outcomes]
        assert all(outcomes == seen[0] for outcomes in seen), seed
        assert seen[0][-1] == "raised" or len(seen[0][-1]) < len(ranks or range(5)), seed


def test_a_rank_may_fail_while_its_group_waits_for_the_compressor():
    def main():
        with pytest.raises(KeyError), ac.connect() as comm:  # noqa: PT012
            sleep(0.1)
            group = comm.group([0, 1])
            group.all_reduce(np.ones(9), codec="topk:k=2", key="x")._seen = True
            raise KeyError
        return "left"

    assert simulate(main, 2).values == {0: "left", 1: "left"}


def train(comm, actor=None):
    features = np.random.default_rng(0).integers(-3, 4, (64, 5)).astype(float)
    labels, params = features @ np.arange(5.0), {"w": np.zeros(5)}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.AdamW(lr=0.1), global_batch=16, micro_batch=2)
    for step in trainer.steps(64, epochs=4):
        for indices in step:
            error = features[indices] @ params["w"] - labels[indices]
            sleep(0.02)
            step.add({"w": features[indices].T @ error / len(indices)}, np.mean(error**2))
            if actor is not None:
                comm.tree[actor].kill()
    return params["w"]


@pytest.mark.parametrize("seed", range(4))
def test_training_is_the_same_through_kills(seed):
    undisturbed = simulate(train, 1).values[0]
    actor = ["communicator", "compressor", "optimizer", "heartbeat"][seed]
    faults = [Kill(0, at=0.1, during=6), Kill(1 + seed % 3, at=0.4, during=6)]
    result = simulate(lambda comm: train(comm, actor), [2, 2], faults=faults, seed=seed)
    assert sum(line.startswith("replacing") for line in result.log) == 2
    assert len(result.values) == 4
    for weights in result.values.values():
        assert weights.tobytes() == result.values[0].tobytes()
        np.testing.assert_allclose(weights, undisturbed, rtol=1e-9)


@pytest.mark.timeout(600)  # Its threads take turns, which is slow beside other tests.
@pytest.mark.parametrize("ranks", [256, 1024])
def test_many_ranks_start_and_reduce(request, ranks):
    if ranks > 256 and not request.config.getoption("huge"):
        pytest.skip("it takes a minute; pass --huge")
    result = simulate(lambda comm: comm.all_reduce(comm.rank).wait(), [8] * (ranks // 8))
    assert result.values == dict.fromkeys(range(ranks), sum(range(ranks)))
