"""Seeded random calls of every collective, checked against numpy on whatever runs them.

Every member draws all members' inputs, so each can work out its own result without the library.
Values are small whole numbers, which makes a reduction exact in any order. They lie on the
rank's GPU, if it has one and has imported CuPy.
"""

import functools
import math
import random

import numpy as np

from actorcomm.arrays.dtypes import NAMES, by_name
from tests.comm.places import is_on_gpu, lay_out, library_of, put, to_host

OTHERS = ["auto", "ring", "tree", "linear"]
ALL_REDUCE = [*OTHERS, "butterfly", "hierarchical", "torus", "torus:dimensions=3"]
SMALL_SHAPES = [(), (0,), (3, 0, 5), (1,), (2,), (7,), (4099,), (3, 4), (5, 1, 3), (11, 13)]
PIECE_BYTES = 256 << 10
COMBINE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def reduced(arrays, op):
    dtype = arrays[0].dtype
    if op == "mean":
        dtype = np.dtype(float) if dtype.kind in "biu" else dtype
    wide = np.float32 if dtype.itemsize == 2 and dtype.kind in "fV" else dtype
    total = functools.reduce(COMBINE.get(op, np.add), [array.astype(wide) for array in arrays])
    total = np.array(total, wide)
    if op == "mean":
        parts = total.reshape(-1).view(total.real.dtype)
        parts /= len(arrays)
    return total.astype(dtype)


def assert_equal(got, expected):
    if isinstance(expected, list):
        assert type(got) is list
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_equal(list(got.values()), list(expected.values()))
    elif isinstance(expected, np.ndarray):
        got = to_host(got)
        assert (type(got), got.shape) == (np.ndarray, expected.shape)
        assert got.dtype.newbyteorder("=") == expected.dtype
        assert got.flags.writeable
        assert np.array_equal(got, expected)
    else:
        assert got == expected


class Case:
    """One random call. Each method starts it, and returns the operation and the right result."""

    def __init__(self, comm, seed, large=False):
        self.comm, self.rng = comm, random.Random(seed)
        rng = self.rng
        self.dtype, self.root = by_name(rng.choice(NAMES)), rng.choice(comm.members)
        self.is_root, self.place = self.root == comm.rank, comm.members.index(self.root)
        self.op = rng.choice(["sum", "mean", "prod", *["min", "max"] * (self.dtype.kind != "c")])
        edge = rng.choice([1, 2, comm.size, 2 * comm.size]) * PIECE_BYTES // self.dtype.itemsize
        self.shapes = [(edge - 1,), (edge,), (edge + 1,), (7, edge // 5)] if large else SMALL_SHAPES
        self.shape = rng.choice(self.shapes)
        self._own_rng, self._given = random.Random(f"{seed} {comm.rank}"), []

    def draw(self, shape=None):
        shape = self.shape if shape is None else shape
        most = 2 if self.op == "prod" or self.dtype.kind == "b" else 120
        cycle = np.random.default_rng(self.rng.getrandbits(32)).integers(0, most + 1, (2, 1009))
        if self.op == "prod":
            cycle = np.maximum(cycle, 1)
        numbers = cycle[0] + 1j * cycle[1] if self.dtype.kind == "c" else cycle[0]
        return np.resize(numbers.astype(self.dtype), math.prod(shape)).reshape(shape)

    def each(self, uneven=False):
        return [self.draw(self.rng.choice(self.shapes) if uneven else None) for _ in self.members]

    @property
    def members(self):
        return self.comm.members

    def give(self, array, kept=True):
        """Layouts differ by rank."""
        layouts = ["c", "c", "c", "fortran", "strided", "reversed", "swapped", "misaligned"]
        given = lay_out(put(array, library_of(self.comm)), self._own_rng.choice(layouts))
        if kept:
            self._given.append((given, array))
        return given

    def own(self, arrays):
        return self.give(arrays[self.comm.index])

    def check(self, operation, expected):
        result = operation.wait()
        assert_equal(result, expected)
        assert operation.contributors == self.members
        for given, original in self._given:
            assert np.array_equal(to_host(given), original)
            if isinstance(expected, np.ndarray):
                assert is_on_gpu(result) == is_on_gpu(given)
            if type(result) is type(given):
                assert not np.may_share_memory(result, given)

    def all_reduce(self, algorithm):
        arrays, mode = self.each(), self._own_rng.choice(["new", "out", "in place"])
        expected = reduced(arrays, self.op)
        in_place = mode == "in place" and expected.dtype == self.dtype
        x = self.give(arrays[self.comm.index], kept=not in_place)
        out = x if in_place else None
        if mode != "new" and not in_place:
            out = self.give(np.zeros_like(expected), kept=False)
        return self.comm.all_reduce(x, self.op, out=out, algorithm=algorithm), expected

    def all_reduce_dict(self, algorithm):
        tables = {"b": self.each(), "a": self.each()}
        self.dtype, self.shape = by_name("float32"), self.rng.choice(self.shapes)
        third = self.each()
        x = {name: self.own(arrays) for name, arrays in tables.items()} | {0: [self.own(third)]}
        expected = {name: reduced(arrays, self.op) for name, arrays in tables.items()}
        expected[0] = [reduced(third, self.op)]
        return self.comm.all_reduce(x, self.op, algorithm=algorithm), expected

    def reduce(self, algorithm):
        arrays = self.each()
        operation = self.comm.reduce(self.own(arrays), self.root, self.op, algorithm=algorithm)
        return operation, reduced(arrays, self.op) if self.is_root else None

    def reduce_scatter(self, algorithm):
        self.shape = self.shape or (1,)
        arrays = self.each()
        shares = np.array_split(reduced(arrays, self.op), self.comm.size)
        operation = self.comm.reduce_scatter(self.own(arrays), self.op, algorithm=algorithm)
        return operation, shares[self.comm.index]

    def all_gather(self, algorithm):
        arrays = self.each()
        return self.comm.all_gather(self.own(arrays), algorithm=algorithm), np.stack(arrays)

    def all_gather_list(self, algorithm):
        arrays = self.each(uneven=True)
        return self.comm.all_gather_list(self.own(arrays), algorithm=algorithm), arrays

    def broadcast(self, algorithm):
        arrays = self.each()
        x = self.own(arrays) if self.is_root or self._own_rng.random() < 0.5 else None
        return self.comm.broadcast(x, self.root, algorithm=algorithm), arrays[self.place]

    def broadcast_value(self, algorithm):
        value = {"arrays": self.each(uneven=True), "text": "x" * self.rng.choice([1, 99, 5000])}
        x = value if self.is_root else None
        return self.comm.broadcast(x, self.root, algorithm=algorithm), value

    def gather(self, algorithm):
        arrays = self.each()
        expected = np.stack(arrays) if self.is_root else None
        return self.comm.gather(self.own(arrays), self.root), expected

    def scatter(self, algorithm):
        arrays = self.each(uneven=self.rng.random() < 0.7)
        parts = [self.give(array) for array in arrays] if self.is_root else None
        return self.comm.scatter(parts, self.root), arrays[self.comm.index]

    def all_to_all(self, algorithm):
        uneven = self.rng.random() < 0.7
        if self.shapes is not SMALL_SHAPES:  # Each member draws a part for every pair.
            self.shape = (PIECE_BYTES // self.dtype.itemsize + 1,)
            self.shapes = [self.shape, (0,), (5, 1000)]
        rows = [self.each(uneven) for _ in self.members]
        parts = [self.give(array) for array in rows[self.comm.index]]
        return self.comm.all_to_all(parts), [row[self.comm.index] for row in rows]

    def send_and_recv(self, algorithm):
        arrays, me, size = self.each(uneven=True), self.comm.index, self.comm.size
        source = self.members[me - 1]
        self.comm.send(self.own(arrays), self.members[(me + 1) % size], tag=7).wait()
        receipt = self.comm.recv(self._own_rng.choice([source, None]), tag=7)
        assert_equal(receipt.wait(), arrays[me - 1])
        assert receipt.source == source
        return self.comm.barrier(), None


CALLS = [
    *(("all_reduce", algorithm) for algorithm in ALL_REDUCE),
    *(("all_reduce_dict", algorithm) for algorithm in ("auto", "ring")),
    *(
        (name, algorithm)
        for name in ("reduce", "reduce_scatter", "all_gather", "all_gather_list", "broadcast")
        for algorithm in OTHERS
    ),
    *((name, "auto") for name in ("broadcast_value", "gather", "scatter", "all_to_all")),
    ("send_and_recv", "auto"),
]


def conform(comm, seed, repeats, large_share):
    """Returns how many calls were checked. Each is made twice, since a second takes short cuts."""
    rng, count = random.Random(f"{seed} {comm.size}"), 0
    for name, algorithm in CALLS * repeats:
        case_seed, large = rng.getrandbits(32), rng.random() < large_share
        for _ in range(1 if large else 2):
            case = Case(comm, case_seed, large)
            try:
                case.check(*getattr(case, name)(algorithm))
            except AssertionError as error:
                what = f"{name} by {algorithm}, {case.op} of {case.dtype} {case.shape}"
                raise AssertionError(f"{what} among {comm.members}, seed {case_seed}") from error
            count += 1
    return count


def conform_at_every_size(comm, seed, repeats, large_share):
    """In the whole job, and in shuffled groups of each smaller size."""
    count = conform(comm, seed, repeats, large_share)
    for size in range(1, comm.size):
        ranks = random.Random(f"{seed} {size}").sample(comm.members, size)
        if comm.rank in ranks:
            with comm.group(ranks) as group:
                count += conform(group, seed, repeats, large_share)
    comm.barrier().wait()
    return count
