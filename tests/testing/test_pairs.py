"""Features in combinations drawn from a seed, while ranks die, drain and are replaced.

Each rank checks its results against numpy, and notes how each call ended. Survivors' notes must
agree. `--kills` sets the number of jobs.
"""

import asyncio
import contextlib
import random
import zlib
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actorcomm as ac
from actorcomm.testing import Kill, simulate
from tests.comm.conformance import ALL_REDUCE, OTHERS

STEPS, CALLS = 8, 4
ACTORS = ["communicator", "compressor", "heartbeat", "optimizer", None, None]
# These lose nothing of a vector of small whole numbers.
EXACT = ["fp16", "bf16", "topk:fraction=1", "randomk:fraction=1", "threshold:value=1e-9"]
EXACT += ["powersgd:rank=2", "adaptive:error=1e-9"]
LOSSY = ["quantize:bits=4", "onebit", "topk:k=3", "randomk:k=3", "powersgd:rank=1", "adaptive"]


class Draw:
    """One call. Each kind starts it, and returns the operation and a check of its result."""

    KINDS = (
        *("all_reduce", "compressed") * 3,
        *("sparse", "reduce", "reduce_scatter", "all_gather", "all_gather_list", "gather"),
        *("broadcast", "scatter", "all_to_all", "barrier", "mismatch", "gather_stats"),
    )

    def __init__(self, comm, rng, lengths):
        self.comm, self.rng = comm, rng
        self.length, self.salt = rng.choice(lengths), rng.randrange(7)
        self.root = comm.members[rng.randrange(60) % comm.size]
        self.algorithm, self.kind = rng.choice(OTHERS), rng.choice(self.KINDS)
        self.x = comm.shared_empty(self.length) if rng.random() < 0.3 else self.of(0)
        self.x[:], self.spare = self.of(comm.rank), None  # an `out` that is not `x`
        self.operation, self.check = getattr(self, self.kind)()

    def of(self, rank):
        return ((np.arange(self.length) + self.salt) % 5 + rank).astype(np.float32)

    def rows(self, ranks):
        return np.stack([self.of(rank) for rank in ranks])

    def expect(self, operation, expected):
        return operation, lambda got, ranks: np.testing.assert_equal(got, expected(ranks))

    def at_root(self, expected):
        return lambda ranks: expected(ranks) if self.comm.rank == self.root else None

    def all_reduce(self, codec=None):
        rng, rank = self.rng, self.comm.rank
        algorithm = self.algorithm if codec else rng.choice(ALL_REDUCE)
        weight = rng.choice([None, rank + 1])
        x = self.x.reshape(2, -1) if codec in LOSSY else self.x
        out = rng.choice([None, x, np.zeros((*x.shape, 2), np.float32)[..., 0]])
        is_bundle, self.spare = rng.random() < 0.5, None if out is x else out
        operation = self.comm.all_reduce(
            {"x": [x]} if is_bundle else x,
            "sum" if weight is None else "mean",
            out={"x": [out]} if is_bundle and out is not None else out,
            algorithm=algorithm,
            codec=codec,
            key=f"{codec} {self.length} {is_bundle}" if codec in LOSSY else None,
            weight=weight,
        )

        def check(got, ranks):
            got = got["x"][0] if is_bundle else got
            assert out is None or got is out
            if codec in LOSSY:
                assert np.isfinite(got).all()
            elif weight is None:
                assert_array_equal(got, self.rows(ranks).sum(0))
            else:
                mean = np.average(self.rows(ranks), 0, np.add(ranks, 1))
                assert_allclose(got, mean, rtol=2e-2 if codec in ("fp16", "bf16") else 1e-5)
            return zlib.crc32(got.tobytes())

        return operation, check

    def compressed(self):
        return self.all_reduce(self.rng.choice(EXACT + LOSSY))

    def sparse(self):
        operation = self.comm.all_reduce_sparse(np.array([self.comm.rank]), self.x[None])
        return self.expect(operation, lambda ranks: (sorted(ranks), self.rows(sorted(ranks))))

    def reduce(self):
        operation = self.comm.reduce(self.x, self.root, algorithm=self.algorithm)
        return self.expect(operation, self.at_root(lambda ranks: self.rows(ranks).sum(0)))

    def reduce_scatter(self):
        share = np.array_split(self.rows(self.comm.members).sum(0), self.comm.size)[self.comm.index]
        operation = self.comm.reduce_scatter(self.x, algorithm=self.algorithm)
        return self.expect(operation, lambda _: share)

    def all_gather(self):
        return self.expect(self.comm.all_gather(self.x, algorithm=self.algorithm), self.rows)

    def all_gather_list(self):
        operation = self.comm.all_gather_list(self.x[self.comm.rank :], algorithm=self.algorithm)
        return self.expect(operation, lambda ranks: [self.of(rank)[rank:] for rank in ranks])

    def gather(self):
        return self.expect(self.comm.gather(self.x, self.root), self.at_root(self.rows))

    def broadcast(self):
        x = self.x if self.comm.rank == self.root else None
        operation = self.comm.broadcast(x, self.root, algorithm=self.algorithm)
        return self.expect(operation, lambda _: self.of(self.root))

    def scatter(self):
        operation = self.comm.scatter([self.x + rank for rank in self.comm.members], self.root)
        return self.expect(operation, lambda _: self.of(self.root + self.comm.rank))

    def all_to_all(self):
        parts = [self.of(rank + 10 * self.comm.rank) for rank in self.comm.members]
        operation = self.comm.all_to_all([self.x + 10 * rank for rank in self.comm.members])
        return self.expect(operation, lambda _: parts)

    def barrier(self):
        return self.expect(self.comm.barrier(), lambda _: None)

    def mismatch(self):
        x = self.x[self.comm.rank == self.root :]

        def check(_, ranks):
            assert self.root not in ranks or len(ranks) == 1

        return self.comm.all_reduce(x, algorithm=self.algorithm), check

    def gather_stats(self):
        return self.comm.gather_stats(), lambda stats, _: str(stats) and None

    async def outcome(self):
        allowed = (ac.MembershipChanged, *[ac.Mismatch] * (self.kind == "mismatch"))
        try:
            result = await self.operation
        except allowed as error:
            assert_array_equal(self.x, self.of(self.comm.rank))
            assert self.spare is None or not self.spare.any()
            return type(error).__name__
        return self.operation.contributors, self.check(result, self.operation.contributors)


async def abandon(operation):
    waiting = asyncio.ensure_future(operation)
    await asyncio.sleep(0)
    waiting.cancel()
    with contextlib.suppress(asyncio.CancelledError, ac.MembershipChanged, ac.Mismatch):
        await waiting


async def end_step(comm, rng, state, folder):
    """With an operation of the whole job."""
    x, members = np.full(6, comm.rank + 1.0), comm.members
    match rng.randrange(4):
        case 0:
            await comm.checkpoint(folder, state)
        case 1:
            calls = {"sum": ac.Call("all_reduce", x), "all": ac.Call("all_gather", "sum")}
            results = await (await comm.plan(calls)).run()
            assert_array_equal(results["all"], np.full((comm.size, 6), sum(members) + comm.size))
        case 2:
            await comm.send(state["round"], members[comm.index - 1])
            assert await comm.recv(members[(comm.index + 1) % comm.size]) == state["round"]
    await comm.barrier()


async def job(comm, seed, folder, lengths=(6, 2000), spared=0):
    """One rank is `spared`, so that the state lives on."""
    state, notes, groups = {"step": 0, "round": 0}, {}, {}
    with contextlib.suppress(ac.Drained):
        while (state := await comm.sync(state))["step"] < STEPS:
            state["round"] += 1
            draws = {}
            for number in range(CALLS):
                rng = random.Random(f"{seed} {state['round']} {number}")
                ranks = rng.choice([(), comm.members[::-1], comm.members[comm.index % 2 :: 2]])
                if ranks and ranks not in groups:
                    groups[ranks] = comm.group(ranks)
                draw = Draw(groups[ranks] if ranks else comm, rng, lengths)
                own = random.Random(f"{seed} {state['round']} {number} {comm.rank}")
                if actor := own.choice(ACTORS):
                    comm.tree[actor].kill()
                if own.random() < 0.3:
                    await abandon(draw.operation)
                if own.random() < 0.01 and comm.rank != spared:
                    comm.drain()
                draws[state["round"], number, draw.kind, ranks] = draw
            notes |= {place: await draw.outcome() for place, draw in draws.items()}
            with contextlib.suppress(ac.MembershipChanged):
                await end_step(comm, random.Random(f"{seed} {state}"), state, folder)
                state["step"] += 1
            notes[state["round"]] = state["step"]
            await asyncio.sleep(0.03)
    return notes


def assert_agreed(notes_by_rank):
    agreed = {}
    for rank, notes in notes_by_rank.items():
        for place, outcome in notes.items():
            assert agreed.setdefault(place, outcome) == outcome, (rank, place)
    assert STEPS in agreed.values()


def play(seed, on_failure, folder):
    rng = random.Random(seed)
    spared, *victims = rng.sample(range(5), 4)
    faults = [Kill(rank, at=rng.uniform(0, 0.3), during=6) for rank in victims]
    result = simulate(
        partial(job, seed=seed, folder=folder, spared=spared),
        rng.choice([[5], [2, 3], [2, 1, 2]]),
        faults=faults,
        seed=seed,
        on_failure=on_failure,
    )
    assert_agreed(result.values)
    assert not any("waiting" in line for line in result.log), result.log


@pytest.mark.parametrize("on_failure", ["raise", "shrink"])
def test_each_call_is_right_and_ends_alike_on_all_survivors(request, tmp_path, on_failure):
    first = request.config.getoption("--kill-seed")
    for seed in range(first, first + request.config.getoption("--kills") // 8):
        play(seed, on_failure, tmp_path / str(seed))
