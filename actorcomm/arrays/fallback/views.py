"""Dense buffers as flat arrays, a stretch at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

STRETCH = 1 << 16  # elements, so that numpy's temporaries stay small and in the cache
FORMATS = ("float16", "bfloat16", "float32", "float64")  # as in launch.py


@functools.cache
def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # It teaches numpy the name, and is slow to load.
    return np.dtype(name)


def flat(dense: Any, name: str = "uint8") -> Array:
    return np.frombuffer(dense, dtype_of(name))


def reals(dense: Array) -> Array:
    return flat(dense, "float64" if dense.itemsize == 8 else "float32")


def stretches(size: int, length: int = STRETCH) -> Iterator[slice]:
    return (slice(at, at + length) for at in range(0, size, length))


def store(target: Array, values: Array) -> None:
    """A float64 becomes a half by way of a float32."""
    target[...] = values.astype(np.float32, copy=False) if target.itemsize == 2 else values


def add_up(lanes: Array, terms: Array) -> None:
    """Add term i to lane `i % width` along the last axis, in order, which `sum` does not keep."""
    *batch, width = lanes.shape
    if terms.size:
        padding = np.zeros((*batch, -terms.shape[-1] % width), lanes.dtype)
        rows = np.concatenate((lanes, terms, padding), axis=-1).reshape(*batch, -1, width)
        lanes[...] = np.add.accumulate(rows, axis=-2, out=rows)[..., -1, :]


def total_of(lanes: Array) -> Any:
    """In order, along the last axis."""
    return np.add.accumulate(lanes, axis=-1)[..., -1]


def address(dense: object, /) -> int:
    return flat(dense).ctypes.data


def copy_dense(target: object, source: object, /) -> None:
    to, values = flat(target), flat(source)
    if to.size != values.size:
        raise ValueError("the lengths differ")
    to[...] = values
