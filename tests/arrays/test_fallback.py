"""The numpy twins of the C extension's kernels give its bits."""

import itertools

import numpy as np
import pytest

from actorcomm.arrays import _native, fallback
from actorcomm.arrays.dtypes import by_name
from actorcomm.arrays.fallback.views import STRETCH
from actorcomm.arrays.launch import FORMATS
from tests.arrays.awkward import assert_same_bits, awkward
from tests.arrays.rule_cases import RULES, TYPES

SIZES = (0, 1, 15, 777, STRETCH + 1003)
each_real = pytest.mark.parametrize("real", [np.dtype("f"), np.dtype("d")], ids=str)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compare(name, *arguments):
    """Each gets its own copies of the arrays, and must leave the same in them."""
    seen = []
    for module in (fallback, _native):
        own = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
        result = np.array([getattr(module, name)(*own) or 0], np.float64)
        seen.append([result, *(each for each in own if isinstance(each, np.ndarray))])
    for got, expected in zip(*seen, strict=True):
        assert_same_bits(got, expected, (name, arguments))


def samples(rng, dtype, sizes=SIZES):
    """Ordinary numbers too, since one NaN would hide the order of a sum."""
    for size in sizes:
        yield rng.normal(0, 3, size).astype(dtype)
        if 1 < size < STRETCH:
            yield awkward(rng, (size,), dtype)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_it_has_the_same_interface():
    assert set(fallback.__all__) == public(_native)
    for name in ("KERNELS", "MAX_MEMBERS", "DONE", "STALLED", "PAUSED"):
        assert getattr(fallback, name) == getattr(_native, name)
    assert public(_native.Lane) <= public(fallback.Lane(b"", 0, 1, 0, 0))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_reductions(rng, count):
    for kernel, name in enumerate(_native.KERNELS):
        dtype = by_name(name.partition(":")[2])
        length = STRETCH + 5 if name in ("mean:bfloat16", "prod:complex64") else 1500
        if dtype.char in "gG":  # Arbitrary bits are not all long doubles.
            rows = awkward(rng, (count, length), np.dtype("d" if dtype.char == "g" else "D"))
            with np.errstate(invalid="ignore"):
                rows = rows.astype(dtype)
        else:
            rows = awkward(rng, (count, length), dtype)
        got, expected = (np.full(length * dtype.itemsize, 7, "B").view(dtype) for _ in range(2))
        fallback.combine(kernel, got, rows, count)
        _native.combine(kernel, expected, rows, count)
        assert_same_bits(got, expected, name)


@each_real
def test_sums_and_searches(rng, real):
    for x in samples(rng, real):
        other = rng.permutation(x)
        compare("energy", x)
        compare("owe", other, x, 0.3)
        compare("owe", other, x, 0.3, other)
        compare("sum_of_squares", (x, x[::2].astype("d")), 3, 256)
        compare("add_at", x, rng.permutation(x.size).astype(np.uint32), other)
        low, high = np.array([1, 5], real).view(f"i{real.itemsize}").tolist()
        for room in (3, x.size):
            compare("between", np.zeros(room, np.int64), x, low, high)
        for is_brain in (False, True):
            halves = awkward(rng, x.shape, by_name("bfloat16" if is_brain else "float16"))
            compare("narrow", halves, x, is_brain)
            for sign in (0, 1, -1):
                compare("widen", x, halves, is_brain, sign)


@each_real
@pytest.mark.parametrize("bits", [1, 2, 3, 8])
def test_quantizing(rng, real, bits):
    for x, block in itertools.product(samples(rng, real), (8, 1000, 1 << 20)):
        codes = rng.integers(256, size=-(-x.size * bits // 8), dtype=np.uint8)
        scales = awkward(rng, (-(-x.size // block),), real)
        for seed in (-1, 2**62 + 12345):
            compare("quantize", codes, scales, x, block, bits, seed)
        compare("dequantize", x, codes, scales, block, bits, rng.integers(-1, 2))


@each_real
@pytest.mark.parametrize(("rank", "rows", "columns"), [(1, 1, 1), (2, 301, 9), (3, 130, 601)])
def test_matrices(rng, real, rank, rows, columns):
    matrix, left, right = (
        rng.normal(size=shape).astype(real)
        for shape in [(rows, columns), (rank, rows), (rank, columns)]
    )
    compare("project", left, right, matrix, rank, True)
    compare("project", right, left, matrix, rank, False)
    for sign in (0, 1, -1):
        compare("outer", matrix, left, right, rank, sign)
    vectors = np.vstack([right, 0 * right[0], 2 * right[0]]).astype("d")
    compare("orthonormalise", vectors, len(vectors))
    matrix[:, 0], starts = -0.0, np.unique([0, rows, *rng.integers(rows, size=rows // 3)])
    sums = np.ones((starts.size - 1, columns), real)
    compare("sum_runs", sums, matrix, rng.permutation(rows), starts, columns)


@pytest.mark.parametrize(("stored", "real"), TYPES, ids=str)
@np.errstate(all="ignore")
def test_steps(rng, stored, real):
    form, spilled = FORMATS[stored.name], np.zeros(1, np.int64)
    for x in samples(rng, stored, (777, STRETCH + 3)):
        total, fixed = awkward(rng, x.shape, real), awkward(rng, x.shape, spilled.dtype)
        compare("from_fixed", fixed, total, FORMATS[real.name], 2.0**-44 / 3)
        for is_first in (0, 1):
            compare("add_scaled", total, x, form, 0.3, is_first)
            compare(
                "add_fixed",
                fixed,
                x,
                form,
                2.0**44 / 3,
                is_first,
                2.0 ** (60 + 9 * is_first),
                spilled,
            )
        for rule in RULES if x.size < STRETCH else RULES[3::4]:
            gradient, moments = next(samples(rng, real, [x.size])), {}
            for count in (1, 2):
                own = rule._kernel_arguments(gradient, moments, count)
                compare(rule._kernel.name, gradient, x, form, 0.7, *own)
                rule._apply(x.copy(), gradient, 1.3, moments, count)
