"""Arithmetic on dense arrays that gives the same bits on the host and on the GPU.

Only which NaN comes out may differ. On the GPU, work is queued on the current stream.
"""

from collections.abc import Collection

import numpy as np

from actorcomm.arrays import loops, sides
from actorcomm.arrays.dtypes import (
    NAMES,
    OPS,
    Array,
    DType,
    kernel_for,
    name_of,
    result_dtype,
    working_float,
)
from actorcomm.arrays.launch import C_FLOATS, REAL_VARIANTS, Kernel

# A sum of squares has up to this many rows of running totals: enough to keep a GPU busy.
_LANE_ROWS = _LANES_IN_ROW = 256
_DOUBLE = np.dtype(np.float64)
_REALS = (np.dtype(np.float32), _DOUBLE)

_COMBINE = Kernel(
    "combine", {name: {"KIND": name.capitalize()} for name in NAMES if "longdouble" not in name}
)
_DIVIDE = Kernel("divide", REAL_VARIANTS)
_ADD_SQUARES = Kernel("add_squares", REAL_VARIANTS)
_SUM_RUNS = Kernel("sum_runs", REAL_VARIANTS)
_ADD_AT = Kernel(
    "add_at",
    {
        f"{real}:{index}": {"REAL": c_real, "INDEX": c_index}
        for real, c_real in C_FLOATS.items()
        for index, c_index in (("uint32", "unsigned"), ("uint64", "Index"))
    },
)


def combine(target: Array, rows: Array, op: str) -> None:
    """Reduce the rows of a 2-d array, in their order. The flat `target` may be one of them."""
    dtype, kernel = result_dtype(op, rows.dtype), kernel_for(op, rows.dtype)
    require_dense(dtype, target, rows)
    count, length = rows.shape
    if not count or target.shape != (length,):
        raise ValueError(f"rows of shape {rows.shape} do not combine into {target.shape}")
    if sides.on_gpu(target):
        arguments = (target, rows, np.int32(count), length, np.int32(OPS.index(op)))
        _COMBINE.launch(name_of(dtype), length, *arguments)
    else:
        loops.combine(kernel, sides.flat_bytes(target), sides.flat_bytes(rows), count)


def divide(array: Array, count: int) -> None:
    """In place, for float32, float64 and their complex types, whose parts are divided apart."""
    require_dense(array.dtype, array)
    real = np.finfo(array.dtype).dtype
    length = array.nbytes // real.itemsize
    if sides.on_gpu(array):
        _DIVIDE.launch(real.name, length, array, length, real.type(count))
    else:
        with np.errstate(all="ignore"):
            parts = array.reshape(-1).view(real)
            parts /= real.type(count)


def add_at(total: Array, indices: Array, values: Array) -> None:
    """`total[indices] += values` for flat floats, and distinct uint32 or uint64 indices."""
    if not sides.on_gpu(total):
        if indices.itemsize == 4:
            loops.add_at(total, indices, values)
        else:
            total[indices] += values
        return
    require_dense(total.dtype, total, values)
    if not sides.on_gpu(indices) or indices.shape != values.shape:
        raise ValueError("each value needs an index, on its side of the bus")
    arguments = (total, total.size, sides.convert(indices), values, values.size)
    _ADD_AT.launch(f"{total.dtype.name}:{indices.dtype.name}", values.size, *arguments)


def sum_runs(rows: Array, order: Array, starts: Array) -> Array:
    """Row i of the result is the sum of `rows[order[starts[i] : starts[i + 1]]]`, in that order."""
    require_dense(rows.dtype, rows)
    require_dense(np.dtype(np.int64), order, starts)
    runs, width = starts.size - 1, rows.shape[1]
    sums = sides.empty((runs, width), rows.dtype, sides.on_gpu(rows))
    if sides.on_gpu(rows):
        _SUM_RUNS.launch(rows.dtype.name, sums.size, sums, rows, order, starts, runs, width)
    else:
        loops.sum_runs(sums, rows, order, starts, width)
    return sums


def sum_of_squares(arrays: Collection[Array]) -> float:
    """Of arrays of floats on one side, in float64. From the GPU, it downloads 8 bytes.

    The order of adding is fixed by the arrays' sizes, where a library's depends on the machine.
    """
    dense = tuple(map(dense_reals, arrays))
    longest = max((array.size for array in dense), default=0)
    rows = min(longest // _LANES_IN_ROW + 1, _LANE_ROWS)
    if not dense or not sides.on_gpu(dense[0]):
        return loops.sum_of_squares(dense, rows, _LANES_IN_ROW)
    lanes = sides.zeros((rows * _LANES_IN_ROW,), _DOUBLE, True)
    for array in dense:
        threads = min(lanes.size, array.size)
        _ADD_SQUARES.launch(array.dtype.name, threads, lanes, threads, array, array.size)
    row, total = lanes[:_LANES_IN_ROW], lanes[:1]
    combine(row, lanes.reshape(rows, _LANES_IN_ROW), "sum")
    combine(total, row.reshape(_LANES_IN_ROW, 1), "sum")
    return float(sides.convert(total, gpu=False)[0])


def dense_reals(array: Array) -> Array:
    """The array itself if it is dense float32 or float64; otherwise such a copy."""
    if type(array) is np.ndarray and array.dtype in _REALS and array.flags.carray:
        return array  # `convert` takes four times as long to find that out.
    return sides.convert(array, working_float(array.dtype))


def require_dense(dtype: DType, *arrays: Array) -> None:
    """A kernel sees only addresses, so this is all that keeps it within the arrays."""
    for array in arrays:
        if not sides.is_dense(array, dtype) or sides.on_gpu(array) != sides.on_gpu(arrays[0]):
            raise ValueError(f"the arrays must be dense, of {dtype}, and on one side of the bus")
