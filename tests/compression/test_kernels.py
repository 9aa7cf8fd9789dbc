"""The codecs' loops in C, against numpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from actorcomm.arrays import _native
from actorcomm.arrays.noise import noise
from actorcomm.compression import BF16, FP16, OneBit, Quantize
from actorcomm.compression.norms import is_finite, owe
from actorcomm.compression.powersgd import orthonormal, outer, project
from actorcomm.compression.randomk import draw_places
from tests.arrays.awkward import assert_same_bits, awkward
from tests.compression import references

REALS = [np.dtype(np.float32), np.dtype(np.float64)]
SIZES = (1, 7, 8, 255, 256, 257, 2051)
each_real = pytest.mark.parametrize("real", REALS, ids=str)


def varied(size, real, seed=0):
    rng = np.random.default_rng([size, seed])
    return (
        rng.normal(size=size) * 10 ** rng.uniform(-3, 3, size // 64 + 1).repeat(64)[:size]
    ).astype(real)


def round_trip(codec, values, seed=0):
    codec.decode(codec.encode(values, seed), out := np.full_like(values, np.nan))
    return out


@each_real
@pytest.mark.parametrize("bits", range(1, 9))
def test_quantizing_follows_the_formula_and_packs_tightly(bits, real):
    for size in SIZES:
        for block in (8, 24, 256, 1024, "layer"):
            codec, values = Quantize(bits=bits, block=block), varied(size, real)
            length = size if block == "layer" else block
            codes, scales = codec.encode(values)
            assert (codes.nbytes, scales.size) == (-(-size * bits // 8), -(-size // length))
            got, step = round_trip(codec, values), references.steps(values, bits, length)
            is_off = ~np.isclose(got, references.quantized(values, bits, length), 1e-5, 0)
            assert is_off.sum() <= (bits > 1)  # A near tie may go either way.
            assert bits == 1 or (np.abs(got - values) <= step * 0.5001).all()
            unpacked = np.unpackbits(codes, bitorder="little")[: size * bits].reshape(size, bits)
            levels = unpacked @ (1 << np.arange(bits))
            levels = 2 * levels - 1 if bits == 1 else levels - (2 ** (bits - 1) - 1)
            assert np.array_equal(got, levels.astype(real) * scales.repeat(length)[:size])


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_stochastic_rounding_has_no_bias_and_little_variance(bits):
    codec, values, draws = Quantize(bits=bits, stochastic=True), varied(512, REALS[0]), 2000
    step = references.steps(values, bits, 256) * (2 if bits == 1 else 1)
    errors = np.array([round_trip(codec, values, 7919 * n) - values for n in range(draws)]) / step
    assert np.abs(errors).max() <= 1.0001
    assert np.abs(errors.mean(axis=0)).max() < 4.5 * 0.5 / draws**0.5
    assert errors.var(axis=0).max() <= 0.2501


def test_the_kernels_noise_is_pythons():
    values = np.random.default_rng(0).integers(-508, 509, 600).astype(np.float32) / 4
    values[0] = 127
    got = round_trip(Quantize(block="layer", stochastic=True), values, 5)
    assert np.array_equal(got, np.floor(values + (noise(5, 600) >> 16) / 65536))


def test_one_bit_never_enlarges_the_error_and_leaves_unused_rows_at_zero():
    values = np.zeros(1024, np.float32)
    values[:10] = 1
    error = round_trip(OneBit(block="layer"), values) - values
    assert error @ error / 10 == pytest.approx(0.99, abs=0.005)
    assert not round_trip(OneBit(), values)[256:].any()


@each_real
@pytest.mark.parametrize("bits", [1, 2, 8])
def test_blocks_at_the_ends_of_the_range(bits, real):
    info, codec = np.finfo(real), Quantize(bits=bits, block=8)
    for level in (0, -3, info.tiny * 200, info.max / 16):
        values = np.full(8, level, real)
        assert_allclose(round_trip(codec, values), values, rtol=1e-6)
    tiny = np.full(8, info.smallest_subnormal, real)
    assert np.abs(round_trip(codec, tiny) - tiny).max() <= info.tiny
    for bad in (np.inf, -np.inf, np.nan):
        got = round_trip(codec, np.array([1] * 8 + [0, bad], real))
        assert np.isfinite(got).tolist() == [True] * 8 + [False] * 2


@each_real
@pytest.mark.parametrize("codec", [FP16(), BF16()], ids=str)
def test_halves_round_as_numpys_do(codec, real):
    values = awkward(np.random.default_rng(0), (20_001,), real)
    with np.errstate(all="ignore"):
        assert_same_bits(round_trip(codec, values), references.halved(str(codec))(values))


@each_real
def test_what_is_owed_and_its_energy(real):
    for size in SIZES:
        values, residual, out = varied(size, real), varied(size, real, 1), np.empty(size, real)
        energy = owe(out, values, 0.3, residual)
        assert np.array_equal(out, values * real.type(0.3) + residual)
        assert energy == pytest.approx(np.square(out, dtype=float).sum(), rel=1e-12)
        assert owe(out, values * np.nan, 0.0, None) == 0
        out[-1] = np.finfo(real).max
        assert is_finite(out)
        out[-1] = np.inf
        assert not is_finite(out)


@each_real
def test_the_outer_product_adds_in_a_fixed_order(real):
    left, right = varied(3 * 5, real).reshape(3, 5), varied(3 * 301, real).reshape(3, 301)
    product = sum(np.outer(p, q) for p, q in zip(left, right, strict=True)).ravel()
    for sign in (0, 1, -1):
        energy = outer(out := varied(5 * 301, real), left, right, sign)
        assert np.array_equal(out, varied(5 * 301, real) + sign * product if sign else product)
        assert energy == pytest.approx(np.square(out, dtype=float).sum(), rel=1e-12)


@each_real
@pytest.mark.parametrize(("rank", "rows", "columns"), [(1, 1, 1), (2, 301, 9), (5, 7, 1000)])
def test_projections_are_matrix_products(real, rank, rows, columns):
    rng = np.random.default_rng(0)  # Small whole numbers add up exactly, in any order.
    matrix = rng.integers(-9, 10, (rows, columns)).astype(real)
    left, right = (rng.integers(-9, 10, (rank, size)).astype(real) for size in matrix.shape)
    assert np.array_equal(project(right, matrix, on_rows=True), right @ matrix.T)
    assert np.array_equal(project(left, matrix, on_rows=False), left @ matrix)


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_orthonormal_rows_are_qrs_and_dependent_ones_vanish(scale):
    rows = np.random.default_rng(0).normal(size=(5, 77))
    rows[1], rows[3] = 0, rows[0] - 2 * rows[2]
    got = orthonormal((rows * scale).ravel(), 5, REALS[1])
    q, r = np.linalg.qr(rows[[0, 2, 4]].T)
    assert_allclose(got[[0, 2, 4]], (q * np.sign(np.diag(r))).T, atol=1e-12)
    assert not got[[1, 3]].any()


@pytest.mark.parametrize(("size", "count"), [(1, 1), (10, 3), (10, 7), (10, 10), (101, 2)])
def test_random_places_are_distinct_and_all_as_likely(size, count):
    seeds, draws = np.random.default_rng(0).integers(1 << 63, size=4000).tolist(), 4000
    drawn = np.array([draw_places(seed, size, count) for seed in seeds])
    assert all(len(set(places)) == count for places in drawn.tolist())
    chance = count / size
    limit = 4.5 * (chance * (1 - chance) / draws) ** 0.5
    assert np.abs(np.bincount(drawn.ravel(), minlength=size) / draws - chance).max() <= limit


def test_arrays_that_do_not_fit_are_refused():
    floats, bytes_, longs = np.zeros(16, "f"), np.zeros(16, "B"), np.zeros(16, "q")
    for call, *arguments in [
        (_native.owe, floats, floats[1:], 1.0),
        (_native.owe, floats, floats, 1.0, floats.astype("d")),
        (_native.energy, bytes_),
        (_native.between, floats, floats, 0, 1),
        (_native.add_at, floats, np.uint32([16]), floats[:1]),
        (_native.quantize, bytes_[1:], floats[:2], floats, 8, 8, -1),
        (_native.quantize, bytes_, floats[:2], floats, 9, 8, -1),
        (_native.dequantize, floats, bytes_, floats[:1], 8, 8, 0),
        (_native.narrow, bytes_, floats, False),
        (_native.widen, floats, bytes_.view("H"), False, 0),
        (_native.project, floats[:4], floats[:5], floats, 1, True),
        (_native.outer, floats, floats[:4], floats[:5], 1, 0),
        (_native.sum_runs, floats[:1], floats, longs + 16, np.int64([0, 1]), 1),
        (_native.sum_runs, floats[:1], floats, longs, np.int64([0, 17]), 1),
        (_native.orthonormalise, floats, 2),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            call(*arguments)
