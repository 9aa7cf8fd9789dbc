"""All-reduces of lists and dicts, and weighted means."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actorcomm as ac
from tests.jobs import die


def noise(rank, dtype="f8"):
    return np.random.default_rng(rank).normal(size=(3, 5)).astype(dtype)


def bundles_and_weights(comm):
    me, weights = comm.rank, [1, 0, 3]
    x = {"w": noise(me), "n": me, "more": (np.arange(3) * me, [])}
    total = comm.all_reduce(x if me else dict(reversed(x.items()))).wait()
    assert list(total) == (["w", "n", "more"] if me else ["more", "n", "w"])
    assert (total["n"], total["more"][0].tolist(), total["more"][1]) == (3, [0, 3, 6], [])
    assert_allclose(total["w"], noise(0) + noise(1) + noise(2))
    assert comm.all_reduce([]).wait() == []

    pair = [noise(me).T, np.arange(4, dtype="i2") + me]
    assert comm.all_reduce(pair, "max", out=pair).wait() is pair
    assert pair[1].tolist() == [2, 3, 4, 5]
    assert (pair[0] == np.max([noise(rank).T for rank in range(3)], axis=0)).all()

    for dtype, tolerance in {"f8": 1e-12, "f4": 1e-6, "f2": 2e-3}.items():
        own = noise(me, dtype) * (np.nan if me == 1 else 1)  # Without weight, it does not count.
        expected = np.average([noise(r, dtype).astype("f8") for r in range(3)], 0, weights)
        mean = comm.all_reduce(own, "mean", weight=weights[me]).wait()
        assert mean.dtype == dtype
        assert_allclose(mean, expected, atol=tolerance)
    lossless = comm.all_reduce([own], "mean", weight=weights[me], codec="topk:k=15", key="k")
    assert_allclose(lossless.wait()[0], expected, atol=tolerance)
    assert comm.all_reduce([1, 99, 5][me], "mean", weight=weights[me]).wait() == 4.0
    assert comm.all_reduce(np.float16(60000), "mean", weight=1e6).wait() == 60000

    with pytest.raises(ac.InvalidArgument, match="weights add up to 0"):
        comm.all_reduce(pair[0], "mean", weight=0, out=pair[0]).wait()
    assert np.isfinite(pair[0]).all()

    comm.barrier().wait()
    if me == 2:
        die()
    assert comm.all_reduce(me * 4, "mean", weight=me + 3).wait() == pytest.approx(16 / 7)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_bundles_and_weights(jobs, transport):
    assert len(jobs.run(bundles_and_weights, 3, transport=transport, on_failure="shrink")) == 2
