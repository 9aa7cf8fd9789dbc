import numpy as np
import pytest

import actorcomm as ac
from actorcomm.compression import Threshold, TopK, sparse


def split(codec, values, dtype=np.float32):
    """What arrives, and what is left behind."""
    residual = np.array(values, dtype)
    sent = np.zeros_like(residual)
    codec.decode(codec._take(residual, 0), sent)
    return sent, residual


def test_values_are_ranked_by_magnitude():
    sent, residual = split(TopK(k=2), [1, -9, 3, 0.5])
    assert (sent.tolist(), residual.tolist()) == ([0, -9, 3, 0], [1, 0, 0, 0.5])


@pytest.mark.parametrize(
    ("codec", "size", "kept"),
    [
        (TopK(fraction=0.001), 4, 1),
        (TopK(fraction=0.07), 100, 7),
        (TopK(fraction=1), 5, 5),
        (TopK(), 1000, 10),
        (TopK(k=3), 8, 3),
        (TopK(k=3), 1, 1),
        (TopK(k=3), 0, 0),
        (TopK(), 0, 0),
    ],
)
def test_exactly_that_many_are_kept_even_among_ties(codec, size, kept):
    values = np.resize(np.float32([0.3, -0.3]), size)
    sent, residual = split(codec, values)
    assert np.count_nonzero(sent) == kept
    assert np.array_equal(sent + residual, values)


def test_zeros_stay_exact_zeros():
    assert [part.tolist() for part in split(TopK(k=3), [0] * 64)] == [[0] * 64] * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [1, 17, 999])
def test_the_kept_values_are_those_that_a_sort_gives(k, dtype):
    values = np.random.default_rng(k).normal(size=1000).astype(dtype)
    is_large = np.abs(values) >= np.sort(np.abs(values))[-k]
    sent, residual = split(TopK(k=k), values, dtype)
    assert np.array_equal(sent, values * is_large)
    assert np.array_equal(residual, values * ~is_large)


SIZE = 100_003
HARD = {
    "noise": lambda rng: rng.normal(size=SIZE),
    "heavy tails": lambda rng: rng.standard_cauchy(SIZE),
    "constant": lambda rng: np.full(SIZE, -2.0),
    "mostly zeros": lambda rng: rng.normal(size=SIZE) * (rng.random(SIZE) < 0.001),
    "few levels": lambda rng: rng.integers(-3, 4, SIZE),
    "rising": lambda rng: np.arange(SIZE),
    "large only where sampled": lambda rng: (
        rng.normal(size=SIZE) + 100 * rng.random(SIZE) * np.isin(range(SIZE), sparse._sampled(SIZE))
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", HARD)
def test_a_sample_never_changes_which_magnitudes_are_kept(kind, dtype):
    values = HARD[kind](np.random.default_rng(0)).astype(dtype)
    for k in (1, 1000, 30_000, 90_000):
        indices, kept = TopK(k=k).encode(values)
        assert len(set(indices.tolist())) == k
        assert np.array_equal(kept, values[indices])
        assert np.array_equal(np.sort(np.abs(kept)), np.sort(np.abs(values))[-k:])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [1e-300, 0.5, 2.0, 1e300])
def test_a_threshold_keeps_all_that_reach_it(value, dtype):
    values = np.random.default_rng(0).normal(size=1001).round(1).astype(dtype)
    sent, residual = split(Threshold(value=value), values, dtype)
    assert np.array_equal(sent, values * (np.abs(values.astype(float)) >= value))
    assert np.array_equal(sent + residual, values)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, -np.nan])
@pytest.mark.parametrize("size", [2, 9, 300])
def test_an_overflow_is_always_sent(bad, size):
    for at in (0, size // 2, size - 1):
        values = np.full(size, 1e38)
        values[at] = bad
        sent, residual = split(TopK(k=1), values)
        np.testing.assert_equal(sent[at], bad)
        assert np.isfinite(residual).all()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"k": 1, "fraction": 0.5}, "not both"),
        *(({"k": k}, "k must be a whole number, 1 or more") for k in (0, 1.5, True, "2")),
        *(({"fraction": f}, "fraction must be a number, above 0") for f in (0, -1, np.nan, "1")),
        ({"fraction": 1.5}, "at most 1"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        TopK(**settings)
