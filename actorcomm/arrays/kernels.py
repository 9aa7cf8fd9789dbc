"""Arithmetic on dense arrays that gives the same bits on the host and on the GPU.

Only which NaN comes out may differ. On the GPU, work is queued on the current stream.
"""

import numpy as np

from actorcomm.arrays import _native, sides
from actorcomm.arrays.dtypes import NAMES, OPS, Array, DType, kernel_for, name_of, result_dtype
from actorcomm.arrays.launch import REAL_VARIANTS, Kernel
from actorcomm.arrays.layout import as_bytes

_COMBINE = Kernel(
    "combine", {name: {"KIND": name.capitalize()} for name in NAMES if "longdouble" not in name}
)
_DIVIDE = Kernel("divide", REAL_VARIANTS)


def combine(target: Array, rows: Array, op: str) -> None:
    """Reduce the rows of a 2-d array, in their order. The flat `target` may be one of them."""
    dtype, kernel = result_dtype(op, rows.dtype), kernel_for(op, rows.dtype)
    _require_dense(dtype, target, rows)
    count, length = rows.shape
    if not count or target.shape != (length,):
        raise ValueError(f"rows of shape {rows.shape} do not combine into {target.shape}")
    if sides.on_gpu(target):
        arguments = (target, rows, np.int32(count), length, np.int32(OPS.index(op)))
        _COMBINE.launch(name_of(dtype), length, *arguments)
    else:
        _native.combine(kernel, as_bytes(target), as_bytes(rows), count)


def divide(array: Array, count: int) -> None:
    """In place, for float32, float64 and their complex types, whose parts are divided apart."""
    _require_dense(array.dtype, array)
    real = np.finfo(array.dtype).dtype
    length = array.nbytes // real.itemsize
    if sides.on_gpu(array):
        _DIVIDE.launch(real.name, length, array, length, real.type(count))
    else:
        with np.errstate(all="ignore"):
            parts = array.reshape(-1).view(real)
            parts /= real.type(count)


def _require_dense(dtype: DType, *arrays: Array) -> None:
    """A kernel sees only addresses, so this is all that keeps it within the arrays."""
    for array in arrays:
        if not sides.is_dense(array, dtype) or sides.on_gpu(array) != sides.on_gpu(arrays[0]):
            raise ValueError(f"the arrays must be dense, of {dtype}, and on one side of the bus")
