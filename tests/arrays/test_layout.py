import numpy as np
import pytest

import actorcomm as ac
from actorcomm.arrays._native import KERNELS
from actorcomm.arrays.dtypes import NAMES, OPS, by_name, kernel_for
from actorcomm.arrays.layout import as_array, check_out
from actorcomm.arrays.sides import convert

GRID = np.arange(6.0).reshape(2, 3)
MISALIGNED = np.frombuffer(b"\0" + GRID.tobytes(), np.float64, offset=1).reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "name"),
    [(True, "bool"), (3, "int64"), (0.5, "float64"), (1j, "complex128"), (np.int8(3), "int8")],
)
def test_a_number_becomes_an_array_without_dimensions(value, name):
    array = as_array(value, "x")
    assert (array.shape, array.dtype.name, array.item()) == ((), name, value)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ([1, 2], "x must be an array, a tensor or a number; got list"),
        (None, "got NoneType"),
        (np.ma.array([1]), "got MaskedArray"),
        (2**70, "dtype object are not supported"),
        (np.zeros(2, "i4,f4"), "are not supported"),
        (np.zeros(2, "m8[s]"), "are not supported"),
    ],
)
def test_other_inputs_are_refused(value, complaint):
    with pytest.raises(ac.InvalidArgument, match=complaint):
        as_array(value, "x")


def test_a_dense_array_is_copied_only_for_another_dtype():
    assert convert(GRID) is GRID
    np.testing.assert_array_equal(convert(GRID, by_name("int8")), GRID.astype("i1"), strict=True)


@pytest.mark.parametrize("array", [GRID.T, GRID[::-1], GRID[:, 1], GRID.astype(">f8"), MISALIGNED])
def test_any_other_layout_is_copied_by_index(array):
    copy = convert(array)
    assert (copy.flags.c_contiguous, copy.flags.aligned, copy.dtype.isnative) == (True,) * 3
    assert copy.tolist() == array.tolist()


@pytest.mark.parametrize(
    "out", [GRID.T, GRID[::-1], GRID[None], GRID.astype(">f8"), np.zeros((3, 0, 5)), np.zeros(())]
)
def test_out_may_have_any_layout(out):
    assert check_out(out, out, GRID.dtype) is out


@pytest.mark.parametrize(
    ("out", "problem"),
    [
        (GRID.tolist(), "got list"),
        (np.ma.array(GRID), "got MaskedArray"),
        (GRID.T, r"got shape \(3, 2\)"),
        (GRID.astype("i8"), "and dtype int64"),
        (MISALIGNED, "read-only"),
        (np.lib.stride_tricks.as_strided(GRID, strides=(0, 8)), "repeats elements"),
    ],
)
def test_an_unfit_out_is_refused(out, problem):
    with pytest.raises(ac.InvalidArgument, match=rf"shape \(2, 3\) and dtype float64; .*{problem}"):
        check_out(out, GRID, GRID.dtype)


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_has_a_kernel_unless_the_op_has_no_meaning(op):
    for name, dtype in zip(NAMES, map(by_name, NAMES), strict=True):
        if dtype.kind == "c" and op in ("min", "max"):
            with pytest.raises(ac.InvalidArgument, match="have no order"):
                kernel_for(op, dtype)
        else:
            expected = "float64" if op == "mean" and dtype.kind in "biu" else name
            assert KERNELS[kernel_for(op, dtype)] == f"{op}:{expected}"
