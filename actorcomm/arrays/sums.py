"""Running sums of scaled arrays: in floats, or in integers, whose sum has no order to depend on.

A `total` is dense. The `values` have its shape and side, and any real type and layout; dense floats
take one pass and no copy. The host and the GPU give the same bits. On the GPU, work is queued on
the current stream, and nothing here waits for it.
"""

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.kernels import dense_reals, require_dense
from actorcomm.arrays.launch import REAL_VARIANTS, TwinKernel, format_of

_FIXED, _DOUBLE = np.dtype(np.int64), np.dtype(np.float64)

_ADD_SCALED = TwinKernel("add_scaled", REAL_VARIANTS)
_ADD_FIXED = TwinKernel("add_fixed", {"int64": {}})
_FROM_FIXED = TwinKernel("from_fixed", {"int64": {}})


def add_scaled(total: Array, values: Array, factor: float, is_first: bool) -> None:
    """Add `factor * values` to float32 or float64, or if `is_first`, write it."""
    _require_reals(total)
    _ADD_SCALED.run(total, *_stored(values, total, total.dtype), float(factor), int(is_first))


def add_fixed(
    total: Array, values: Array, factor: float, is_first: bool, limit: float, spilled: Array
) -> None:
    """The same for int64, with each product made in float64 and rounded to the nearest integer.

    One that is NaN or beyond `limit` counts as 0, and sets the one int64 in `spilled` to 1.
    """
    require_dense(_FIXED, total, spilled)
    if spilled.size != 1:
        raise ValueError(f"spilled must hold one int64; got shape {spilled.shape}")
    stored = _stored(values, total, _DOUBLE)
    _ADD_FIXED.run(total, *stored, float(factor), int(is_first), float(limit), spilled)


def from_fixed(out: Array, total: Array, factor: float) -> None:
    """Write `factor * total`, made in float64, to dense float32 or float64."""
    require_dense(_FIXED, total)
    _require_reals(out)
    _FROM_FIXED.run(total, *_stored(out, total, _DOUBLE), float(factor))


def _require_reals(array: Array) -> None:
    if dense_reals(array) is not array:
        raise ValueError("the array to be written must be dense, and of float32 or float64")


def _stored(values: Array, total: Array, real: DType) -> tuple[Array, int | None]:
    """Dense floats and their format, as a kernel takes them. Other numbers become `real`."""
    if values.shape != total.shape or sides.on_gpu(values) != sides.on_gpu(total):
        raise ValueError(
            f"the arrays must have one shape, and be on one side of the bus; got {values.shape} "
            f"for a total of {total.shape}"
        )
    if format_of(values.dtype) is None:
        with np.errstate(all="ignore"):
            values = sides.convert(values, real)
    return sides.convert(values), format_of(values.dtype)
