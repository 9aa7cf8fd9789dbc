"""`all_reduce_sparse`, against a dense sum in numpy."""

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.testing import Kill, inject, simulate, sleep

ROWS = 50


def given(rank, row_shape=(3,), dtype=np.float64):
    """Rank 1 has nothing, and the others repeat indices."""
    rng = np.random.default_rng(rank)
    count = 0 if rank == 1 else 20 + 7 * rank
    return rng.integers(ROWS, size=count), rng.integers(-9, 9, (count, *row_shape)).astype(dtype)


def expected(ranks, *form):
    indices, rows = map(np.concatenate, zip(*(given(rank, *form) for rank in ranks), strict=True))
    np.add.at(dense := np.zeros((ROWS, *rows.shape[1:]), rows.dtype), indices, rows)
    return np.unique(indices), dense[np.unique(indices)]


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("form", [((), "f"), ((3,), "d"), ((2, 5), "e"), ((0,), "f")], ids=str)
def test_it_equals_the_dense_sum_and_mean(ranks, form):
    def job(comm):
        return [
            comm.all_reduce_sparse(*given(comm.rank, *form), op).wait() for op in ("sum", "mean")
        ]

    indices, rows = expected(range(ranks), *form)
    for total, mean in simulate(job, ranks).values.values():
        np.testing.assert_equal((total, mean), ((indices, rows), (indices, rows / ranks)))
        assert total[1].dtype == rows.dtype


def test_it_goes_on_over_the_survivors_and_with_nothing_at_all():
    def job(comm):
        indices, rows = comm.all_reduce_sparse(*given(1)).wait()
        assert (indices.shape, rows.shape) == ((0,), (0, 3))
        if comm.rank == 0:
            inject(Kill(0))
            sleep(1)
        return comm.all_reduce_sparse(*given(comm.rank)).wait()

    results = simulate(job, 4, on_failure="shrink").values
    np.testing.assert_equal(results, dict.fromkeys([1, 2, 3], expected([1, 2, 3])))


def test_16_bit_rows_are_rounded_once():
    def job(comm):
        rows = np.float16([[2048, 40000], [1, 40000]] if comm.rank else [[-2048, 0], [0, 0]])
        return comm.all_reduce_sparse(np.zeros(2, int), rows, "mean").wait()[1].tolist()

    assert simulate(job, 2).values[0] == [[0.5, 40000]]


def test_an_embeddings_gradient_comes_back_as_tensors():
    import torch

    embedding = torch.nn.Embedding(ROWS, 4, sparse=True)
    embedding(torch.tensor([7, 3, 7])).sum().backward()
    gradient = embedding.weight.grad.coalesce()
    with ac.connect() as comm:
        indices, rows = comm.all_reduce_sparse(gradient.indices()[0], gradient.values()).wait()
    assert torch.equal(rows, gradient.to_dense()[indices])
    assert indices.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((np.ones(2), np.ones(2)), "indices must be integers"),
        ((np.ones((1, 2), int), np.ones(2)), "along one axis"),
        ((np.arange(2), np.ones(3)), "a row for each of the 2 indices"),
        ((np.arange(2), np.arange(2)), "values must be floats"),
        ((np.arange(2), np.ones(2), "max"), "op must be one of sum, mean"),
    ],
)
def test_a_bad_call_raises_here_and_is_a_mismatch_elsewhere(arguments, complaint):
    def job(comm):
        with pytest.raises(ac.Mismatch if comm.rank else ac.InvalidArgument, match=complaint):
            comm.all_reduce_sparse(*(given(0) if comm.rank else arguments)).wait()
        with pytest.raises(ac.Mismatch, match="rows of"):
            comm.all_reduce_sparse(*given(0, (1 + comm.rank,))).wait()

    assert len(simulate(job, 2).values) == 2
