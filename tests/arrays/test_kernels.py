"""The C kernels against numpy."""

import functools
import itertools

import numpy as np
import pytest

from actorcomm.arrays import kernels
from actorcomm.arrays._native import DONE, FLAG_BYTES, KERNELS, Lane
from actorcomm.arrays.dtypes import by_name, name_of
from actorcomm.schedules.program import Place, copy, encode, reduce

TARGET = 3  # the first region that is not in the segment
BLOCK_BYTES = 64
GUARD = 0xA5
HALVES = ["float16", "bfloat16"]
UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def run(program, *regions):
    assert Lane(bytearray(FLAG_BYTES), 0, 1, 0, 0).run(encode(program), 0, *regions) == DONE


def guarded(nbytes, offset):
    """Marked memory, and a place `offset` past a cache line that has marks on both sides."""
    memory = np.full(nbytes + 512, GUARD, np.uint8)
    return memory, 128 + -memory.ctypes.data % 64 + offset


def take_guarded(memory, at, nbytes):
    assert np.all(memory[:at] == GUARD)
    assert np.all(memory[at + nbytes :] == GUARD)
    return memory[at : at + nbytes]


def native(op, inputs, stream=False, offset=0, over=None):
    """Reduce into fresh memory, or over the input with that number."""
    dtype, nbytes = inputs[0].dtype, inputs[0].nbytes
    name = name_of(dtype)
    memory, at = guarded(nbytes, offset)
    target, places = Place(TARGET, at), [Place(TARGET + 1 + i) for i in range(len(inputs))]
    if over is not None:
        memory[at : at + nbytes], places[over] = inputs[over].view(np.uint8), target
    run(reduce(target, places, KERNELS.index(f"{op}:{name}"), nbytes, stream), memory, *inputs)
    return take_guarded(memory, at, nbytes).view(dtype)


@np.errstate(all="ignore")
def reference(op, inputs):
    dtype = inputs[0].dtype
    wide = np.dtype(np.float32) if dtype.name in HALVES else dtype
    total = functools.reduce(UFUNCS[op], [array.astype(wide) for array in inputs])
    if op == "mean":  # Part by part: a complex division rounds differently.
        total = (total.view(total.real.dtype) / len(inputs)).view(wide)
    return total.astype(dtype)


def random_inputs(rng, op, dtype, count, length):
    if dtype.kind in "iu":
        return list(
            np.frombuffer(rng.bytes(count * length * dtype.itemsize), dtype).reshape(count, length)
        )
    if dtype.kind == "b":
        return list(rng.random((count, length)) < (0.8 if op in ("prod", "min") else 0.2))
    real, imaginary = rng.normal(0, 2, (2, count, length))
    if dtype.kind == "c" and op == "prod":  # Exact, since numpy may fuse a multiply and an add.
        real, imaginary = real.round(), imaginary.round()
    return list((real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_equals_numpy_in_member_order(kernel):
    op, name = kernel.split(":")
    dtype, rng = by_name(name), np.random.default_rng(0)
    block = BLOCK_BYTES // dtype.itemsize
    lengths = (0, 1, block - 1, block, block + 1, 3 * block + 2)
    for count, length in itertools.product(range(2, 10), lengths):
        inputs = random_inputs(rng, op, dtype, count, length)
        expected = reference(op, inputs)
        for options in (
            {},
            {"stream": True},
            {"stream": True, "offset": dtype.alignment},
            {"over": 0},
            {"stream": True, "over": count - 1},
        ):
            assert np.array_equal(native(op, inputs, **options), expected), (count, length, options)


@np.errstate(invalid="ignore")
def assert_same_bits(got, expected):
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(got), is_nan)
    assert np.array_equal(got.view(np.uint16)[~is_nan], expected.view(np.uint16)[~is_nan])


@pytest.mark.parametrize("op", ["sum", "mean", "prod"])
@pytest.mark.parametrize("name", HALVES)
def test_every_16_bit_pattern_is_widened_and_rounded_as_numpy_does(name, op):
    dtype, rng = by_name(name), np.random.default_rng(1)
    bits = np.arange(1 << 16, dtype=np.uint16)
    every = bits.view(dtype)
    # A neighbour gives a tie in a mean. The constants give ties, underflow and overflow.
    partners = [(bits + 1).view(dtype), (bits ^ 0x8000).view(dtype), every]
    constants = (-0.0, 1, 0.5, 1.5, 2**-24, 2**-11, 15.99, 16, np.inf, np.nan)
    partners += [np.full(every.size, constant, dtype) for constant in constants]
    for others in [*([partner] for partner in partners), [rng.permutation(every) for _ in "abcd"]]:
        assert_same_bits(native(op, [every, *others]), reference(op, [every, *others]))


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("name", HALVES)
def test_every_16_bit_pattern_is_ordered_as_numpy_does(name, op):
    every = np.arange(1 << 16, dtype=np.uint16).view(by_name(name))
    assert_same_bits(native(op, [every, every]), every)
    inputs = [every, np.roll(every, 12345), np.roll(every, 1)]
    assert_same_bits(native(op, inputs), reference(op, inputs))


def test_a_float16_mean_neither_overflows_nor_underflows():
    assert native("mean", [np.array([40000, 2**-24], np.float16)] * 4).tolist() == [40000, 2**-24]


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("name", [*HALVES, "float32", "float64", "longdouble"])
def test_a_nan_wins_from_every_position(name, op):
    for count, holder in [(n, place) for n in (2, 3, 9) for place in range(n)]:
        inputs = [np.full(201, member, by_name(name)) for member in range(count)]
        inputs[holder][::2] = np.nan
        result = native(op, inputs).astype(np.float64)
        assert np.isnan(result[::2]).all()
        assert np.all(result[1::2] == (0 if op == "min" else count - 1))


@pytest.mark.parametrize(("op", "expected"), [("sum", [1, 1, 0]), ("prod", [1, 0, 0])])
def test_any_true_byte_counts_and_is_stored_as_one(op, expected):
    inputs = [np.array(row, np.uint8).view(bool) for row in ([2, 255, 0], [4, 0, 0])]
    assert native(op, inputs).view(np.uint8).tolist() == expected


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "longdouble" in kernel])
def test_long_doubles_come_out_as_the_same_bytes_whatever_was_there(kernel):
    op, name = kernel.split(":")
    inputs = random_inputs(np.random.default_rng(2), op, by_name(name), 3, 21)
    assert native(op, inputs).tobytes() == native(op, inputs, stream=True, over=1).tobytes()


@pytest.mark.parametrize("stream", [False, True])
def test_a_copy_moves_exactly_its_bytes_at_any_alignment(stream):
    source = np.random.default_rng(3).bytes(1001)
    for offset, nbytes in itertools.product(range(65), (1, 63, 255, 256, 257, 320, 1000)):
        memory, at = guarded(nbytes, offset)
        run(copy(Place(TARGET, at), Place(TARGET + 1, 1), nbytes, stream), memory, source)
        assert take_guarded(memory, at, nbytes).tobytes() == source[1 : 1 + nbytes]


@pytest.mark.parametrize("kernel", KERNELS)
def test_rows_combine_as_numpy_does_even_into_one_of_them(kernel):
    op, name = kernel.split(":")
    rng = np.random.default_rng(4)
    for count, length in itertools.product((1, 2, 70), (0, 131)):
        if count > 2 and op == "prod" and by_name(name).kind == "c":
            count = 5  # Longer products of whole numbers are not exact.
        rows = np.stack(random_inputs(rng, op, by_name(name), count, length))
        expected = reference(op, list(rows))
        kernels.combine(rows[-1], rows, op)
        assert np.array_equal(rows[-1], expected), (count, length)


@pytest.mark.parametrize(
    ("target", "rows", "op"),
    [
        (np.zeros(3), np.zeros((2, 4)), "sum"),
        (np.zeros(4), np.zeros((0, 4)), "sum"),
        (np.zeros(4), np.zeros((2, 8))[:, ::2], "sum"),
        (np.zeros(4, np.int64), np.zeros((2, 4)), "sum"),
        (np.zeros(4, np.int64), np.zeros((2, 4), np.int64), "mean"),
    ],
)
def test_rows_that_do_not_fit_the_target_are_refused(target, rows, op):
    with pytest.raises(ValueError, match=r"do not combine|must be dense"):
        kernels.combine(target, rows, op)


def test_a_complex_number_is_divided_part_by_part():
    array = np.array([[complex(np.inf, 1), 5 - 7j]], np.complex64)
    kernels.divide(array, 3)
    third = np.array([np.inf, 1, 5, -7], np.float32) / np.float32(3)
    assert array.tobytes() == third.tobytes()
