"""Checks the caller's arrays, and gives the kernels the dense form that they need."""

from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array, DType, name_of, native
from actorcomm.errors import InvalidArgument


def as_array(value: object, what: str) -> Array:
    """View an array or a number as a plain numpy array of a supported dtype."""
    is_array = isinstance(value, np.ndarray) and not _is_masked(value)
    if not (is_array or isinstance(value, np.generic | int | float | complex)):
        raise InvalidArgument(
            f"{what} must be a numpy array or a number; got {type(value).__name__}. "
            "Convert it with numpy.asarray()."
        )
    array = np.asarray(value)
    name_of(array.dtype)
    return array


def _is_masked(array: Array) -> bool:
    # By its attribute, because naming the class would import all of numpy.ma.
    return type(array) is not np.ndarray and hasattr(array, "mask")


def dense(array: Array, dtype: DType | None = None) -> Array:
    """The array itself if it is in C order, aligned and of that type; otherwise such a copy."""
    wanted = native(array.dtype) if dtype is None else dtype
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == wanted:
        return array
    return np.array(array, wanted, order="C")


def check_out(out: Any, shape: tuple[int, ...], dtype: DType) -> Array:
    """Refuse an `out=` that cannot take a result of this shape and dtype."""
    if not isinstance(out, np.ndarray) or _is_masked(out):
        problem = f"got {type(out).__name__}"
    elif out.shape != shape or native(out.dtype) != dtype:
        problem = f"got shape {out.shape} and dtype {out.dtype}"
    elif not out.flags.writeable:
        problem = "this one is read-only"
    elif out.size and any(n > 1 and not step for n, step in zip(shape, out.strides, strict=True)):
        problem = "this one repeats elements, as a broadcast view does"
    else:
        return out
    raise InvalidArgument(
        f"out must be a writable numpy array of shape {shape} and dtype {dtype}; {problem}"
    )
