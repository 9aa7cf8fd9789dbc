"""One set of verbs for arrays on either side of the bus: numpy's on the host, CuPy's on the GPU.

Everything that crosses is counted. Arrays here have been through `layout.as_array`.
"""

from typing import Any

import numpy as np

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array, DType, native

_OF_THE_HOST = (np.ndarray, np.generic)


def on_gpu(array: Any) -> bool:
    return not isinstance(array, _OF_THE_HOST)


def empty(shape: tuple[int, ...], dtype: DType, gpu: bool) -> Array:
    return this_rank.require().empty(shape, dtype) if gpu else np.empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: DType, gpu: bool) -> Array:
    if not gpu:
        return np.zeros(shape, dtype)
    with this_rank.require().current():
        (array := empty(shape, dtype, True)).fill(0)
    return array


def view(dense: Array, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """Another array in the same memory, from that byte on."""
    if on_gpu(dense):
        return this_rank.require().view(dense, start, shape, dtype)
    return np.ndarray(shape, dtype, flat_bytes(dense), start)


def flat_bytes(dense: Array) -> Array:
    return view(dense, 0, (dense.nbytes,), BYTE) if on_gpu(dense) else dense.reshape(-1).view(BYTE)


def is_dense(array: Any, dtype: DType) -> bool:
    """Whether it is in C order, aligned, and of that type."""
    is_aligned = not array.data.ptr % array.itemsize if on_gpu(array) else array.flags.aligned
    return bool(array.flags.c_contiguous and is_aligned and array.dtype == dtype)


def convert(array: Array, dtype: DType | None = None, gpu: bool | None = None) -> Array:
    """The array itself if it is dense, of that type and on that side; otherwise such a copy."""
    wanted = native(array.dtype) if dtype is None else dtype
    side = on_gpu(array) if gpu is None else gpu
    if side == on_gpu(array) and is_dense(array, wanted):
        return array
    converted = empty(array.shape, wanted, side)
    copy(converted, array)
    return converted


def copy(target: Array, source: Array) -> None:
    """Between arrays of one shape, whatever their sides, layouts and types."""
    if not (on_gpu(target) or on_gpu(source)):
        np.copyto(target, source, casting="unsafe")
        return
    gpu = this_rank.require()
    if on_gpu(target) and on_gpu(source):
        gpu.copy(target, source)
    elif is_dense(target, native(source.dtype)):
        (gpu.upload if on_gpu(target) else gpu.download)(target, convert(source))
    else:
        copy(target, convert(source, gpu=on_gpu(target)))
