"""Turns numpy's functions into work on the current stream."""

import functools

import numpy as np

import cupy
from cupy import _machine
from cupy.cuda.stream import _current_queue


def supported(dtype):
    dtype = np.dtype(dtype)
    if not dtype.isnative or not (dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16"):
        raise TypeError(f"Unsupported dtype {dtype}")
    return dtype


def operand(array):
    """Its memory, for a kernel of the current device."""
    if (device := array.data.device_id) != _machine.current_device():
        raise ValueError(
            f"The device where the array resides ({device}) is different from the current device "
            f"({_machine.current_device()})."
        )
    if array.size and array.data.ptr % array.itemsize:
        raise _machine.misuse("a kernel got a misaligned array", _machine.MISALIGNED_ADDRESS)
    return array._memory()


def stand_in(array):
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def substitute(value, replace):
    if isinstance(value, cupy.ndarray):
        return replace(value)
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, np.generic):
        supported(value.dtype)
    if isinstance(value, dict):
        return {key: substitute(each, replace) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(each, replace) for each in value)
    return value


def compute(function, *args, out=None, **kwargs):
    """A rehearsal on zeros gives the result's shape and type, and raises what the call would."""
    if isinstance(function, np.ufunc):
        if len(args) > function.nin:
            args, out = args[: function.nin], args[function.nin]
        if any(isinstance(each, list | tuple) for each in args):
            raise TypeError(f"Unsupported type {list}")
    elif args and np.isscalar(args[0]):
        raise TypeError(f"Unsupported type {type(args[0])}")
    (out,) = out if isinstance(out, tuple) else (out,)
    real_args, real_kwargs = substitute((args, kwargs), operand)
    mock_args, mock_kwargs = substitute((args, kwargs), stand_in)
    if out is not None:
        real_kwargs["out"], mock_kwargs["out"] = substitute(out, operand), stand_in(out).copy()
    with np.errstate(all="ignore"):
        rehearsed = np.asarray(function(*mock_args, **mock_kwargs))
    run = functools.partial(function, *real_args, **real_kwargs)
    if out is not None:
        _current_queue().put(run)
        return out
    result = cupy.ndarray(rehearsed.shape, rehearsed.dtype)
    target = result._memory()
    _current_queue().put(lambda: np.copyto(target, run()))
    return result


def compute_now(function, *args, **kwargs):
    """For results whose shape depends on the data, for which CuPy waits too."""
    args, kwargs = substitute((args, kwargs), operand)
    _current_queue().mark().wait()
    result = function(*args, **kwargs)
    return tuple(map(_placed, result)) if isinstance(result, tuple) else _placed(result)


def _placed(values):
    result = cupy.ndarray(values.shape, values.dtype)
    store(result, np.array(values))
    return result


def store(target, values):
    """Queue a write of numpy values, which may themselves be an array's memory."""
    memory = operand(target)
    if np.iscomplexobj(values) and memory.dtype.kind not in "cb":
        values = values.real
    _current_queue().put(lambda: np.copyto(memory, values, casting="unsafe"))


def lifted(function, how=compute):
    def on_device(*args, **kwargs):
        return how(function, *args, **kwargs)

    on_device.__name__ = function.__name__
    return on_device
