"""The C loops for running sums and sums of squares against numpy, bit for bit."""

import itertools

import numpy as np
import pytest

from actorcomm.arrays import _native, kernels, sums
from actorcomm.arrays.dtypes import by_name
from actorcomm.arrays.launch import FORMATS
from tests.arrays.awkward import assert_same_bits, awkward

VALUE_TYPES = [by_name(name) for name in (*FORMATS, "int64", "bool")]
SHAPES = [(), (0,), (7,), (3, 211)]
FIXED_POINTS = [(2.0**44 / 3, 2.0**61), (1, 100), (0.5, np.inf), (2.0**31, 2.0**63)]


def layouts(values):
    """The same values: as they are, not dense, read-only, misaligned, and with swapped bytes."""
    strided = np.stack([values.T, values.T], axis=-1)[..., 0].T
    frozen = np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)
    shifted = np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    others = [values.astype(values.dtype.newbyteorder())] if values.dtype.kind == "f" else []
    return [values, values[()], strided, frozen, shifted, *others]


def hard_to_round():
    """Ties and their neighbours, in both halves of an int64 and at its end."""
    ties = np.add.outer([0, 2.0**31, 2.0**32, 3 * 2.0**31, 2.0**51], [0, 0.5, 1, 1.5, 100.5, -0.5])
    edges = np.concatenate([ties.ravel(), 2.0 ** np.arange(50, 90)])
    near = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    return np.concatenate([near, -near, 2 * near])


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
@np.errstate(all="ignore")
def test_scaled_values_are_written_or_added_as_by_numpy(dtype):
    rng = np.random.default_rng(0)
    for real, shape, is_first in itertools.product("fd", SHAPES, (True, False)):
        before, values = awkward(rng, shape, np.dtype(real)), awkward(rng, shape, dtype)
        values = np.asarray(values != 0 if dtype.kind == "b" else values)
        products = np.multiply(values, 1 / 3, dtype=real)
        for layout in layouts(values):
            sums.add_scaled(total := before.copy(), layout, np.float64(1 / 3), is_first)
            assert_same_bits(total, np.asarray(products if is_first else before + products))


@pytest.mark.parametrize("dtype", VALUE_TYPES[:-1], ids=str)
@np.errstate(all="ignore")
def test_fixed_sums_round_to_even_and_report_what_spills(dtype):
    rng, spills = np.random.default_rng(1), set()
    cases = [np.asarray(awkward(rng, shape, dtype)) for shape in SHAPES]
    cases += [hard_to_round().astype(dtype), rng.normal(size=600).astype(dtype)]
    for values, (factor, limit), is_first in itertools.product(cases, FIXED_POINTS, (True, False)):
        before = rng.integers(-(2**63), 2**63, values.shape)
        products = np.rint(np.multiply(values, factor, dtype=np.float64))
        fits = (np.abs(products) <= limit) & (np.abs(products) < 2.0**63)
        expected = before * (not is_first) + np.where(fits, products, 0).astype(np.int64)
        for layout in layouts(values):
            total, spilled = before.copy(), np.zeros(1, np.int64)
            sums.add_fixed(total, layout, factor, is_first, limit, spilled)
            np.testing.assert_array_equal(total, expected)
            assert spilled[0] == (not fits.all())
            spills.add(spilled[0])
    assert spills == {0, 1}


def test_a_spill_is_not_forgotten():
    total, spilled = np.zeros(2, np.int64), np.zeros((), np.int64)
    sums.add_fixed(total, np.array([np.nan, 1]), 4, True, 100, spilled)
    sums.add_fixed(total, np.array([1.0, 1]), 4, False, 100, spilled)
    assert (total.tolist(), spilled) == ([4, 8], 1)


@pytest.mark.parametrize("real", "fd")
def test_fixed_sums_come_back_as_by_numpy(real):
    rng = np.random.default_rng(2)
    total = rng.integers(-(2**63), 2**63, 3000) >> rng.integers(64, size=3000)
    total[:6] = 0, -1, -(2**63), 2**63 - 1, 2**53 + 1, 2**53 + 3
    for factor in (1, 2.0**-44 / 3, -1e-50):
        sums.from_fixed(out := np.empty(total.shape, real), total, factor)
        assert_same_bits(out, (total.astype(np.float64) * factor).astype(real))


def squares_in_lanes(arrays):
    rows = min(max(array.size for array in arrays) // 256 + 1, 256)
    lanes = np.zeros(rows * 256)
    for array, start in ((a.ravel(), at) for a in arrays for at in range(0, a.size, lanes.size)):
        block = array[start : start + lanes.size].astype(np.float64)
        lanes[: block.size] += block * block
    return np.cumsum(np.cumsum(lanes.reshape(rows, 256), axis=0)[-1])[-1]


@pytest.mark.parametrize("shapes", [[(0,)], [(), (0,), (5, 60)], [(3,), (9, 65_537), (70_000,)]])
def test_squares_are_added_in_an_order_that_the_sizes_fix(shapes):
    rng = np.random.default_rng(3)
    arrays = [np.array(rng.normal(size=shape) * 3.0 ** rng.normal(size=shape)) for shape in shapes]
    for types in (["float32"], ["float64"], ["float64", "float32", "bfloat16"], ["float16"]):
        typed = [a.astype(by_name(name)) for a, name in zip(arrays, itertools.cycle(types))]
        expected = squares_in_lanes(typed)
        assert kernels.sum_of_squares(dict(enumerate(typed)).values()) == expected
        assert kernels.sum_of_squares([layouts(array)[2] for array in typed]) == expected


def test_squares_of_nothing_and_of_what_is_not_finite():
    assert kernels.sum_of_squares([]) == 0
    assert kernels.sum_of_squares([np.ones(3), np.float32([1, -np.inf])]) == np.inf
    assert np.isnan(kernels.sum_of_squares([np.float32([np.inf, np.nan])]))
    assert kernels.sum_of_squares([np.float32([2.0**100])]) == 2.0**200


def test_arrays_that_do_not_fit_are_refused():
    floats, fixed, flag = np.zeros(4, np.float32), np.zeros(4, np.int64), np.zeros(1, np.int64)
    for call, *arguments in [
        (sums.add_scaled, floats, floats[:3], 1, True),
        (sums.add_scaled, floats[::2], floats[:2], 1, True),
        (sums.add_scaled, fixed, floats, 1, True),
        (sums.add_fixed, np.zeros(4), floats, 1, True, 1, flag),
        (sums.add_fixed, fixed, floats, 1, True, 1, flag[:0]),
        (sums.from_fixed, floats.astype(np.float16), fixed, 1),
        (sums.from_fixed, floats[:3], fixed, 1),
        (_native.add_scaled, floats, floats[:3], FORMATS["float32"], 1, True),
        (_native.add_scaled, floats, floats, FORMATS["float64"], 1, True),
        (_native.add_scaled, floats, floats, len(FORMATS), 1, True),
        (_native.add_fixed, floats, floats, FORMATS["float32"], 1, True, 1, flag),
        (_native.from_fixed, fixed, floats.astype(np.float16), FORMATS["float16"], 1),
        (_native.sum_of_squares, (floats, floats.astype(np.float16)), 1, 256),
        (_native.sum_of_squares, (floats,), 0, 256),
    ]:
        with pytest.raises(ValueError, match=r"must|do not fit|go from"):
            call(*arguments)
