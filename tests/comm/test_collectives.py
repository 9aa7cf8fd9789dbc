"""Results against numpy, on real ranks."""

import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import actorcomm as ac
from tests.comm.conformance import ALL_REDUCE

NUMPY = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# Around each change of schedule: one cell, a slot, the caller's thread, rounds, and streaming.
EDGES_IN_BYTES = [16 << 10, 32 << 10, 256 << 10, 512 << 10, 1 << 20, 3 << 20, 8 << 20]


def load_bfloat16():
    import ml_dtypes  # It takes a second, which most ranks here are spared.

    return np.dtype(ml_dtypes.bfloat16)


def data(rank, shape, dtype):
    """Small whole numbers, so that every order of summing gives the same result."""
    rng = np.random.default_rng([rank, *shape])
    values = rng.integers(
        0 if dtype.kind in "ub" else -3, 4, (1 + (dtype.kind == "c"), *shape), "i1"
    )
    return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def everyone(comm, shape, dtype):
    return np.stack([data(rank, shape, dtype) for rank in comm.members])


def assert_same(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.flags.writeable
    assert result.flags.aligned
    assert (result == expected).all()


def every_dtype_and_op(comm):
    digest = hashlib.sha256()
    for dtype in [*map(np.dtype, "?bBhHiIqQefdgFDG"), load_bfloat16()]:
        for shape in [(), (0,), (3, 0, 5), (1,), (7,), (4099,), (3, 5, 7), (70_001,)]:
            x, stack = data(comm.rank, shape, dtype), everyone(comm, shape, dtype)
            for op, ufunc in NUMPY.items():
                if dtype.kind != "c" or op in ("sum", "prod"):
                    result = comm.all_reduce(x, op).wait()
                    assert_same(result, np.asarray(ufunc.reduce(stack, dtype=dtype)))
                    digest.update(result.tobytes() if comm.size > 1 else b"")
            mean = comm.all_reduce(x, "mean").wait()
            assert mean.dtype == (np.float64 if dtype.kind in "biu" else dtype)
            error = np.abs(mean.astype(complex) - stack.astype(complex).mean(axis=0))
            assert (error <= (0.02 if dtype.itemsize == 2 else 1e-6)).all()
            assert_same(comm.all_gather(x).wait(), stack)
            root = comm.members[-1]
            assert_same(
                comm.broadcast(x if comm.rank == root else None, root).wait(), stack[-1, ...]
            )
            assert_same(x, stack[comm.index, ...])
    return digest.hexdigest()


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_every_dtype_and_op_equals_numpy_with_the_same_bytes_everywhere(jobs, ranks):
    digests = jobs.run(every_dtype_and_op, ranks)
    assert len(digests) == ranks
    assert len(set(digests.values())) == 1


def every_size(comm):
    float32 = np.dtype("float32")
    for length in (edge // 4 + step for edge in EDGES_IN_BYTES for step in (-1, 0, 1)):
        stack = everyone(comm, (length,), float32)
        x, total = stack[comm.index], stack.sum(axis=0)
        assert_same(comm.all_reduce(x).wait(), total)
        out = np.full(length + 2, 7, float32)
        assert_same(comm.all_reduce(x, out=out[1:-1]).wait(), total)
        assert out[0] == out[-1] == 7
        assert_same(comm.all_gather(x).wait(), stack)
        assert_same(comm.broadcast(x, 0).wait(), stack[0])
        # All ranks, then only the odd ones, let their peers read the input where it lies.
        for is_shared in (True, comm.rank % 2):
            buffer = comm.shared_empty(length + 3) if is_shared else np.empty(length + 3, float32)
            mine = buffer[3:]
            mine[:] = x
            assert comm.all_reduce(mine, out=mine).wait() is mine
            assert_same(mine, total)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_sizes_on_both_sides_of_each_threshold(jobs, ranks):
    assert len(jobs.run(every_size, ranks)) == ranks


def rounding(comm):
    x = np.random.default_rng(comm.rank).normal(size=300_000).astype(np.float32)
    return [comm.all_reduce(x[:length]).wait() for length in (100, 300_000)]


def test_floats_are_summed_in_the_order_of_the_ranks(jobs):
    expected = sum(np.random.default_rng(r).normal(size=300_000).astype("f4") for r in range(3))
    for small, large in jobs.run(rounding, 3).values():
        assert small.tobytes() == expected[:100].tobytes()
        assert large.tobytes() == expected.tobytes()


def layouts(comm):
    r = comm.rank
    table = np.arange(12).reshape(3, 4) + 100 * r
    before, column = table.copy(), table[:, 1]
    assert comm.broadcast(column, 1).wait().tolist() == [101, 105, 109]
    assert comm.all_gather(column[::-1]).wait().tolist() == [[9, 5, 1], [109, 105, 101]]
    assert comm.all_reduce(column, out=column).wait() is column
    assert column.tolist() == [102, 110, 118]
    assert_array_equal(np.delete(table, 1, axis=1), np.delete(before, 1, axis=1))

    dealt = before[:2, ::-2]
    assert comm.scatter(dealt, 1).wait().tolist() == [[103, 101], [107, 105]][r]
    assert comm.reduce_scatter(before[:, 1]).wait().tolist() == [[102, 110], [118]][r]

    turned = (np.array([[1, 2], [3, 4]]) * (r + 1)).T
    comm.all_reduce(turned, out=turned).wait()
    assert turned.tolist() == [[3, 9], [6, 12]]

    ordered = np.array([[1, 2, 3], [4, 5, 6]], order="CF"[r])
    assert comm.all_reduce(ordered).wait().tolist() == [[2, 4, 6], [8, 10, 12]]
    assert comm.broadcast(ordered, 1).wait().tolist() == [[1, 2, 3], [4, 5, 6]]

    swapped = np.array([1, 256], "<>"[r] + "i4")
    assert comm.broadcast(swapped, 1).wait().tolist() == [1, 256]
    assert comm.all_gather(swapped).wait().tolist() == [[1, 256]] * 2
    comm.all_reduce(swapped, out=swapped).wait()
    assert swapped.tolist() == [2, 512]

    misaligned = np.zeros(8 * 50 + 1, np.uint8)[1:].view(np.float64)
    misaligned[:] = np.arange(50) + r
    comm.all_reduce(misaligned, out=misaligned).wait()
    assert_array_equal(misaligned, 2 * np.arange(50) + 1)

    frozen = np.broadcast_to(np.float32(r + 1), (2, 3))
    assert comm.all_reduce(frozen).wait().tolist() == [[3] * 3] * 2

    for length in (1000, 400_000):
        for source, target in ((slice(-5), slice(5, None)), (slice(5, None), slice(-5))):
            line = np.arange(length + 5.0) * (r + 1)
            comm.all_reduce(line[source], out=line[target]).wait()
            assert_array_equal(line[target], np.arange(length + 5.0)[source] * 3)


def test_any_layout_of_input_and_output(jobs):
    assert len(jobs.run(layouts, 2)) == 2


def numerics(comm):
    r, bfloat16 = comm.rank, load_bfloat16()
    for dtype in ("float16", bfloat16, "float32", "float64", "longdouble"):
        x = np.roll([2, np.nan, 7, 3], r).astype(dtype)
        for op in ("min", "max"):
            assert np.isnan(comm.all_reduce(x, op).wait().astype(float)).all()
    extremes = np.array([40000, 2.0**-24], np.float16)
    assert_same(comm.all_reduce(extremes, "mean").wait(), extremes)
    # Rounded after every addition, the ones would be lost.
    assert comm.all_reduce(np.array(1 if r else 256, bfloat16)).wait() == 260
    for algorithm in ALL_REDUCE:
        assert (
            comm.all_reduce(np.array(1 if r else 256, bfloat16), algorithm=algorithm).wait() == 260
        )
        assert_same(comm.all_reduce(extremes, "mean", algorithm=algorithm).wait(), extremes)
        noise = np.random.default_rng(r).normal(size=(3, 99))
        for x in (noise.astype("f4"), noise.astype("g"), noise.astype("G")):
            mean = comm.all_reduce(x, "mean", algorithm=algorithm).wait()
            assert len(set(comm.all_gather_list(mean.tobytes()).wait())) == 1
    assert comm.all_reduce(np.array(r, np.int32), "mean").wait() == 1.5
    assert comm.all_reduce(np.array(90 * (r < 2), np.int8)).wait() == -76
    assert comm.all_reduce(np.array([True])).wait().view(np.uint8) == [1]
    assert comm.all_reduce([2**53, 1, 0, 0][r]).wait() == 2**53 + 1
    assert comm.all_reduce([1 + 2j, 3 + 4j, 1 + 0j, 1 + 0j][r], "prod").wait() == -5 + 10j
    kinds = [type(comm.all_reduce(x).wait()) for x in (1, 1.5, True, np.float32(1), np.array(1))]
    assert kinds == [int, float, bool, np.float32, np.ndarray]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_awkward_numbers(jobs, transport):
    assert len(jobs.run(numerics, 4, transport=transport)) == 4


def values_and_privacy(comm):
    message = {"text": "é", 3: (None, [1.5, b"\0"]), "arrays": [np.ones(3, "u1"), np.arange(3.0)]}
    copy = comm.broadcast(message if comm.rank == 1 else None, root=1).wait()
    assert copy[3] == (None, [1.5, b"\0"])
    assert_same(copy["arrays"][1], np.arange(3.0))
    assert not np.shares_memory(copy["arrays"][1], message["arrays"][1])
    assert comm.broadcast(f"from {comm.rank}", root=0).wait() == "from 0"
    assert comm.broadcast(None, root=0).wait() is None

    # A result that is still referred to, if only by a view, is never handed out again.
    kept = [comm.all_reduce(np.full(100_000, float(n))).wait()[5:9] for n in range(5)]
    assert [view[0] for view in kept] == [0, 2, 4, 6, 8]


def test_broadcast_takes_plain_values_and_results_are_private(jobs):
    assert len(jobs.run(values_and_privacy, 2)) == 2


def uneven_parts(comm):
    rows = np.arange(3.0)[:, None] + 10 * comm.rank
    got = comm.all_to_all(np.split(rows, [2, 2])).wait()
    assert (
        np.concatenate(got).ravel().tolist() == [[0, 1, 10, 11, 20, 21], [], [2, 12, 22]][comm.rank]
    )
    assert [part.shape for part in comm.all_to_all([rows[:0]] * 3).wait()] == [(0, 1)] * 3
    assert comm.all_gather(np.array(comm.rank + 1)).wait().tolist() == [1, 2, 3]
    assert comm.scatter(["a", {"b": 1}, None], 1).wait() == ["a", {"b": 1}, None][comm.rank]
    assert comm.reduce(comm.rank + 1, 2).wait() == [None, None, 6][comm.rank]
    # What one member offers changes from call to call, so the others guess wrongly in turn.
    for turn in range(12):
        lengths = [turn // (member + 1) % 3 for member in range(3)]
        parts = comm.all_gather_list(np.full(lengths[comm.rank], turn)).wait()
        assert [part.tolist() for part in parts] == [[turn] * length for length in lengths]
        assert comm.broadcast([turn // 2] if comm.rank == 0 else None, 0).wait() == [turn // 2]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_parts_may_be_empty_uneven_and_ever_changing(jobs, transport):
    assert len(jobs.run(uneven_parts, 3, transport=transport)) == 3


def repeats_a_state(comm):
    state = {name: np.full(3, n) for n, name in enumerate("abcdef")}
    for turn in range(8):
        got = comm.broadcast(state if comm.rank == 0 else None, 0).wait()
        assert [array[0] for array in got.values()] == list(range(6))
        assert comm.scatter([turn] * 6 if comm.rank == 0 else [], 0).wait() == turn


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_guess_holds_while_some_members_open_a_link(jobs, transport):
    """The planner tries a new algorithm in each call, and with six ranks one needs a new link."""
    assert len(jobs.run(repeats_a_state, 6, transport=transport, op_timeout=30)) == 6


def test_a_plain_process_is_a_job_of_one():
    with ac.connect() as comm:
        assert (comm.rank, comm.members, comm.size, comm.index, comm.leader) == (0, (0,), 1, 0, 0)
        assert not comm.joined_late
        operation = comm.all_reduce(np.arange(3.0), "mean")
        assert operation.wait().tolist() == [0, 1, 2]
        assert (operation.contributors, operation.bytes_sent) == ((0,), 0)
        state = {"step": 1}
        assert comm.sync(state).wait() is state
