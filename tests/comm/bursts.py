"""Runs of one collective whose results can be checked whoever has contributed to them."""

import numpy as np

import actorcomm as ac
from tests.comm.conformance import ALL_REDUCE, OTHERS, assert_equal
from tests.comm.places import library_of, to_host

UNTOUCHED = -1
MOST_CALLS, BURST_BYTES = 60, 8 << 20


class Burst:
    """Data differs by round, call, position and rank, and a sum shows exactly who is in it.

    A subclass starts one call, and says what it gives. Rank 0 is not always the root.
    """

    algorithms = OTHERS
    waits_for_each = True
    is_collective = True

    def __init__(self, comm, nbytes, rng):
        count = max(2, min(MOST_CALLS, BURST_BYTES // nbytes))
        cycle = np.roll(np.arange(1, 1022, dtype=np.float32), rng.randrange(1021))
        self.base = np.resize(cycle, (count, nbytes // 4))
        self.rank, self.members, self.root = comm.rank, comm.members, rng.choice(comm.members)
        self.algorithm = rng.choice(["auto", rng.choice(self.algorithms)])
        self.library = library_of(comm)
        self.inputs = self.empty(comm)

    def empty(self, comm):
        return self.library.empty(self.base.shape, self.base.dtype)

    def prepare(self):
        self.inputs[...] = self.library.asarray(self.base)
        self.inputs *= 2**self.rank

    def run(self, comm):
        self.operations = []
        for call, x in enumerate(self.inputs):
            self.operations.append(self.start(comm, call, x))
            if self.waits_for_each:
                succeeds(self.operations[-1])
        for operation in self.operations:
            succeeds(operation)

    def check(self):
        """Returns each call's contributors, which are none after a raise."""
        for call, operation in enumerate(self.operations):
            assert succeeds(operation) == bool(operation.contributors)
            if operation.contributors:
                self.compare(operation.wait(), self.expected(call, operation.contributors))
            self.check_buffers(call, bool(operation.contributors))
        return [operation.contributors for operation in self.operations]

    def check_buffers(self, call, committed):
        assert np.array_equal(to_host(self.inputs[call]), self.given(call, self.rank))

    def outlives(self, lost):
        """Whether it finishes over the survivors, in "shrink" mode."""
        return True

    def given(self, call, rank):
        return self.base[call] * 2**rank

    def total(self, call, ranks):
        return self.base[call] * sum(2**rank for rank in ranks)

    def part(self, x, rank):
        return np.array_split(x, len(self.members))[self.members.index(rank)]

    compare = staticmethod(assert_equal)


def succeeds(operation):
    try:
        operation.wait()
    except ac.MembershipChanged:
        return False
    return True


class AllReduce(Burst):
    algorithms = ALL_REDUCE
    expected = Burst.total

    def start(self, comm, call, x):
        return comm.all_reduce(x, algorithm=self.algorithm)


class AllReduceInPlace(AllReduce):
    def start(self, comm, call, x):
        return comm.all_reduce(x, out=x, algorithm=self.algorithm)

    def check_buffers(self, call, committed):
        if not committed:
            super().check_buffers(call, committed)


class AllReduceShared(AllReduceInPlace):
    def empty(self, comm):
        self.library = np
        return comm.shared_empty(self.base.shape)


class AllReduceFused(AllReduceInPlace):
    waits_for_each = False

    def __init__(self, comm, nbytes, rng):
        super().__init__(comm, min(nbytes, 64 << 10), rng)


class AllReduceInto(AllReduce):
    def prepare(self):
        super().prepare()
        self.outs = self.library.full(self.base.shape, UNTOUCHED, self.base.dtype)

    def start(self, comm, call, x):
        return comm.all_reduce(x, out=self.outs[call], algorithm=self.algorithm)

    def check_buffers(self, call, committed):
        super().check_buffers(call, committed)
        assert committed or (to_host(self.outs[call]) == UNTOUCHED).all()


class AllReduceDict(AllReduceInto):
    """Two dtypes take two exchanges, and a death between them must leave the first unwritten."""

    def start(self, comm, call, x):
        out = {"floats": self.outs[call], "ints": self.library.zeros(len(x), np.int32)}
        x = {"floats": x, "ints": x.astype(np.int32)}
        return comm.all_reduce(x, out=out, algorithm=self.algorithm)

    def expected(self, call, ranks):
        return {"floats": (total := self.total(call, ranks)), "ints": total.astype(np.int32)}


class WeightedMean(AllReduceInto):
    def start(self, comm, call, x):
        out, weight = self.outs[call], self.rank + 1
        return comm.all_reduce(x, "mean", out=out, weight=weight, algorithm=self.algorithm)

    def expected(self, call, ranks):
        ranks = np.array(ranks)
        return self.base[call] * np.average(2**ranks, weights=ranks + 1)

    def compare(self, got, expected):
        assert np.allclose(to_host(got), expected, rtol=1e-6, atol=0)


class AllGather(Burst):
    def start(self, comm, call, x):
        return comm.all_gather(x, algorithm=self.algorithm)

    def expected(self, call, ranks):
        return np.stack([self.given(call, rank) for rank in ranks])


class AllGatherList(Burst):
    def start(self, comm, call, x):
        return comm.all_gather_list(x[self.rank + call % 2 :], algorithm=self.algorithm)

    def expected(self, call, ranks):
        return [self.given(call, rank)[rank + call % 2 :] for rank in ranks]


class Barrier(Burst):
    def __init__(self, comm, nbytes, rng):
        super().__init__(comm, 8, rng)

    def start(self, comm, call, x):
        return comm.barrier()

    def expected(self, call, ranks):
        return None


class Rooted(Burst):
    def outlives(self, lost):
        return self.root not in lost


class Reduce(Rooted):
    def start(self, comm, call, x):
        return comm.reduce(x, self.root, algorithm=self.algorithm)

    def expected(self, call, ranks):
        return self.total(call, ranks) if self.rank == self.root else None


class Gather(Rooted):
    def start(self, comm, call, x):
        return comm.gather(x, self.root)

    def expected(self, call, ranks):
        rows = [self.given(call, rank) for rank in ranks]
        return np.stack(rows) if self.rank == self.root else None


class Broadcast(Rooted):
    def start(self, comm, call, x):
        x = x if self.rank == self.root else None
        return comm.broadcast(x, self.root, algorithm=self.algorithm)

    def expected(self, call, ranks):
        return self.given(call, self.root)


class Scatter(Rooted):
    def start(self, comm, call, x):
        parts = np.array_split(x, len(self.members)) if self.rank == self.root else None
        return comm.scatter(parts, self.root)

    def expected(self, call, ranks):
        return self.part(self.given(call, self.root), self.rank)


class OfAll(Burst):
    def outlives(self, lost):
        return False


class ReduceScatter(OfAll):
    def start(self, comm, call, x):
        return comm.reduce_scatter(x, algorithm=self.algorithm)

    def expected(self, call, ranks):
        assert ranks == self.members
        return self.part(self.total(call, ranks), self.rank)


class AllToAll(OfAll):
    def start(self, comm, call, x):
        return comm.all_to_all(np.array_split(x, len(self.members)))

    def expected(self, call, ranks):
        assert ranks == self.members
        return [self.part(self.given(call, rank), self.rank) for rank in ranks]


class SendAndRecv(OfAll):
    """Around a ring. A message left over from an earlier round would have the wrong values."""

    is_collective = False

    def start(self, comm, call, x):
        ring = self.members[comm.index :] + self.members[: comm.index]
        self.source = ring[-1]
        succeeds(comm.send(x, ring[1]))
        return comm.recv(self.source)

    def expected(self, call, ranks):
        assert ranks == (self.source,)
        return self.given(call, self.source)


BURSTS = [
    *(AllReduce, AllReduceInPlace, AllReduceShared, AllReduceFused, AllReduceInto, AllReduceDict),
    *(WeightedMean, AllGather, AllGatherList, Barrier, Reduce, Gather, Broadcast, Scatter),
    *(ReduceScatter, AllToAll, SendAndRecv),
]
