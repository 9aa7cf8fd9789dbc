"""Top-k through `all_reduce`, on real ranks, against error feedback written out in numpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actorcomm as ac
from actorcomm.arrays.dtypes import by_name
from tests.jobs import die

K, STEPS, FATAL_STEP = 5, 8, 3


def gradient(rank, step):
    return np.random.default_rng([rank, step]).normal(size=(6, 7))


def expected_means(survivors):
    residuals, means = dict.fromkeys(range(3), 0), []
    for step in range(STEPS):
        sent = []
        for rank in range(3) if step < FATAL_STEP else survivors:
            owed = gradient(rank, step) + residuals[rank]
            sent.append(np.where(np.abs(owed) >= np.sort(np.abs(owed), axis=None)[-K], owed, 0))
            residuals[rank] = owed - sent[-1]
        means.append(np.mean(sent, axis=0))
    return means


def compressed_means(comm, victim):
    means = []
    while (step := len(means)) < STEPS:
        if step == FATAL_STEP and comm.rank == victim:
            die()
        x = np.asfortranarray(gradient(comm.rank, step))
        operation = comm.all_reduce(x, "mean", out=x, codec=ac.compression.TopK(k=K), key="w")
        try:
            means.append(operation.wait())
            assert 0 < operation.bytes_sent < x.nbytes / 2
        except ac.MembershipChanged:
            assert (x == gradient(comm.rank, step)).all()
            comm.sync().wait()
    return np.stack(means)


@pytest.mark.parametrize(("victim", "on_failure"), [(None, "raise"), (0, "raise"), (1, "shrink")])
def test_residuals_change_only_when_an_operation_commits(jobs, victim, on_failure):
    results = jobs.run(compressed_means, 3, victim, on_failure=on_failure)
    assert list(results) == [rank for rank in range(3) if rank != victim]
    assert len({means.tobytes() for means in results.values()}) == 1
    assert_allclose(results[2], expected_means(list(results)), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_any_float_and_any_shape(dtype):
    dtype = by_name(dtype)
    with ac.connect() as comm:
        for shape in [(), (0,), (3, 0, 5), (1,)]:
            result = comm.all_reduce(np.full(shape, 3, dtype), codec="topk", key=str(shape)).wait()
            assert (result.shape, result.dtype) == (shape, dtype)
            assert (result == 3).all()
        x = np.array([1, -9, 3, 0.5], dtype)
        keyless = [comm.all_reduce(x, codec="topk:k=2").wait().tolist() for _ in range(5)]
        assert keyless == [[0, -9, 3, 0]] * 5
