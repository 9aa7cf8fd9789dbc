"""Which element types travel, under which names, and which kernel reduces them."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from actorcomm.arrays.loops import KERNELS
from actorcomm.errors import InvalidArgument, require_choice

Array = npt.NDArray[Any]
DType = np.dtype[Any]

OPS = ("sum", "mean", "prod", "min", "max")

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("longdouble", "float16", "float32", "float64", "clongdouble", "complex64", "complex128"),
)
NAMES = (*_NAMES, "bfloat16")
_NAME_OF = {np.dtype(name): name for name in _NAMES}
BYTE = np.dtype(np.uint8)
_KERNEL_NUMBER = {name: number for number, name in enumerate(KERNELS)}


@functools.cache
def by_name(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # It takes longer to load than all else together.

        dtype: DType = np.dtype(ml_dtypes.bfloat16)
        return dtype
    require_choice("a dtype", name, _NAMES)
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def name_of(dtype: DType) -> str:
    name = "bfloat16" if is_bfloat16(dtype) else _NAME_OF.get(native(dtype))
    if name is None:
        raise InvalidArgument(
            f"arrays of dtype {dtype} are not supported. Convert with astype() to a bool, "
            "integer, float, bfloat16 or complex type."
        )
    return name


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_narrow_float(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def working_float(*dtypes: DType) -> DType:
    """The type to do arithmetic in: float32, or float64 if any of these needs it."""
    return by_name("float64" if any(dtype.itemsize > 4 for dtype in dtypes) else "float32")


def result_dtype(op: str, dtype: DType) -> DType:
    """As in numpy, the mean of integers is a float64. Everything else keeps its type."""
    return by_name("float64") if op == "mean" and dtype.kind in "biu" else native(dtype)


def kernel_for(op: str, dtype: DType) -> int:
    require_choice("op", op, OPS)
    name = name_of(result_dtype(op, dtype))
    kernel = _KERNEL_NUMBER.get(f"{op}:{name}")
    if kernel is None:
        raise InvalidArgument(
            f"{name} values have no order, so op={op!r} has no meaning; "
            "reduce their abs() or .real instead"
        )
    return kernel
