"""Making arrays, and copying between them."""

import numpy as np

from cupy import _blocks, _queues
from cupy._array import ndarray
from cupy._compute import compute_now, operand, store, supported
from cupy.cuda.memory import MemoryPointer, UnownedMemory
from cupy.cuda.stream import _current_queue


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    if order in ("K", "A"):
        order = "F" if prototype.flags.f_contiguous and not prototype.flags.c_contiguous else "C"
    dtype = prototype.dtype if dtype is None else dtype
    return empty(prototype.shape if shape is None else shape, dtype, order)


def _filled(array, value):
    array.fill(value)
    return array


def full(shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = getattr(fill_value, "dtype", type(fill_value))
    return _filled(empty(shape, dtype, order), fill_value)


def zeros(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 0)


def ones(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 1)


def full_like(a, fill_value, *args, **kwargs):
    return _filled(empty_like(a, *args, **kwargs), fill_value)


def zeros_like(a, *args, **kwargs):
    return full_like(a, 0, *args, **kwargs)


def ones_like(a, *args, **kwargs):
    return full_like(a, 1, *args, **kwargs)


def _generated(values):
    result = empty(values.shape, values.dtype)
    store(result, values)
    return result


def arange(*args, **kwargs):
    return _generated(np.arange(*args, **kwargs))


def linspace(*args, **kwargs):
    return _generated(np.linspace(*args, **kwargs))


def eye(*args, **kwargs):
    return _generated(np.eye(*args, **kwargs))


def array(obj, dtype=None, copy=True, order="K", *, blocking=False):
    order = order or "K"
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        obj = _from_interface(obj)
    if isinstance(obj, ndarray):
        if obj.data.device_id != _current_queue().device:
            obj, copy = obj.copy(order), False
        return obj.astype(obj.dtype if dtype is None else dtype, order, copy=bool(copy))
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return compute_now(np.array, obj, dtype)
    values = np.array(obj, dtype, order=order)
    result = empty_like(values, supported(values.dtype))
    result.set(values)
    if blocking:
        _current_queue().mark().wait()
    return result


def _from_interface(owner):
    interface = owner.__cuda_array_interface__
    address, stream = interface["data"][0], interface.get("stream")
    if stream is not None:
        _queues.find(stream).mark().wait()
    memory = UnownedMemory(address, _blocks.find(address).size if address else 0, owner)
    shape, dtype = interface["shape"], interface["typestr"]
    return ndarray(shape, dtype, MemoryPointer(memory, 0), interface.get("strides"))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order, blocking=blocking)


def ascontiguousarray(a, dtype=None):
    return _dense(a, dtype, "C")


def asfortranarray(a, dtype=None):
    return _dense(a, dtype, "F")


def _dense(a, dtype, order):
    _require_device_array(a)
    dense = asarray(a, dtype, order)
    return dense if dense.ndim else dense.reshape(1)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if isinstance(a, ndarray) or hasattr(a, "__cuda_array_interface__"):
        return (a if isinstance(a, ndarray) else asarray(a)).get(stream, order, out, blocking)
    return np.asarray(a, order=order)


def copyto(dst, src, casting="same_kind"):
    _require_device_array(dst)
    if isinstance(src, ndarray):
        np.copyto(np.empty(0, dst.dtype), np.empty(0, src.dtype), casting)
        extra = max(src.ndim - dst.ndim, 0)
        store(dst, np.broadcast_to(operand(src).squeeze(tuple(range(extra))), dst.shape))
    elif np.size(src) != 1:
        raise ValueError("non-scalar numpy.ndarray cannot be used for copyto")
    else:
        scalar = np.empty((), dst.dtype)
        np.copyto(scalar, src, casting)
        store(dst, scalar)


def _require_device_array(value):
    if not isinstance(value, ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
