"""Checks the caller's arrays, and says what kind of thing a result is to be."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array, DType, name_of, native
from actorcomm.errors import InvalidArgument


def as_array(value: object, what: str) -> Array:
    """View an array of any library, or a number, as numpy's or CuPy's, of a supported dtype."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = None if isinstance(value, np.ndarray) and _is_masked(value) else np.asarray(value)
    else:
        array = foreign.view(value, what)
    if array is None:
        raise InvalidArgument(
            f"{what} must be an array, a tensor or a number; got {type(value).__name__}. "
            "Convert it with numpy.asarray()."
        )
    name_of(array.dtype)
    return array


def kind_of(x: object, scalars: bool = True) -> Callable[[Array], Any] | None:
    """What turns a result into the kind of thing that `x` is, unless an array will do."""
    if scalars and isinstance(x, np.generic):
        return _numpy_scalar
    if scalars and isinstance(x, int | float | complex):
        return np.ndarray.item
    return foreign.as_tensor if foreign.is_tensor(x) else None


def _numpy_scalar(result: Array) -> Any:
    return result[()]


def _is_masked(array: Array) -> bool:
    # By its attribute, because naming the class would import all of numpy.ma.
    return type(array) is not np.ndarray and hasattr(array, "mask")


def check_out(given: Any, x: Array, dtype: DType, what: str = "out") -> Array:
    """View an `out=` as an array, or refuse one that cannot take the result for `x`."""
    shape = x.shape
    is_numpys = isinstance(given, np.ndarray | np.generic)
    out = given if is_numpys else foreign.view(given, what)
    if out is None or isinstance(out, np.generic) or _is_masked(out):
        problem = f"got {type(given).__name__}"
    elif foreign.is_lazy(given):
        problem = "this one is a lazy conjugate or negation"
    elif out.shape != shape or native(out.dtype) != dtype:
        problem = f"got shape {out.shape} and dtype {out.dtype}"
    elif sides.on_gpu(out) != sides.on_gpu(x):
        problem = "this one is not on the same device as x"
    elif not sides.on_gpu(out) and not out.flags.writeable:
        problem = "this one is read-only"
    elif out.size and any(n > 1 and not step for n, step in zip(shape, out.strides, strict=True)):
        problem = "this one repeats elements, as a broadcast view does"
    else:
        return out
    raise InvalidArgument(
        f"{what} must be a writable array of shape {shape} and dtype {dtype}; {problem}"
    )
