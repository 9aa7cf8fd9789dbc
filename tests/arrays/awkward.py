"""Values on which two implementations of arithmetic are most likely to differ."""

import numpy as np

from actorcomm.arrays.dtypes import is_float


@np.errstate(all="ignore")
def awkward(rng, shape, dtype):
    """A third each of ordinary numbers, arbitrary bits, and the edges of the type's range."""
    if dtype.kind == "c":
        return awkward(rng, (*shape, 2), np.finfo(dtype).dtype).view(dtype).reshape(shape)
    bits = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    if dtype.kind == "b":
        return (bits.view(np.uint8) * (rng.random(shape) < 0.6)).view(bool)
    if not is_float(dtype):
        return bits | 1 if rng.random() < 0.5 else bits.copy()
    import ml_dtypes

    info = ml_dtypes.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal]
    edges = np.array([sign * float(edge) for edge in edges for sign in (1, -1)]).astype(dtype)
    ordinary, kind = rng.normal(0, 2, shape).astype(dtype), rng.integers(3, size=shape)
    return np.where(kind == 0, ordinary, np.where(kind == 1, bits, rng.choice(edges, shape)))


@np.errstate(invalid="ignore")
def assert_same_bits(got, expected, what=""):
    """Any NaN will do for another."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), what
    if got.dtype.kind == "c":
        got, expected = (each.reshape(-1).view(each.real.dtype) for each in (got, expected))
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(got), is_nan), what
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes(), what
