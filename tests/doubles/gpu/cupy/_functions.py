"""The functions of `cupy` that numpy's own can carry out."""

import numpy as np

import cupy
from cupy._array import ndarray
from cupy._compute import compute, compute_now, lifted, stand_in, substitute

_QUEUED = """
    abs absolute add subtract multiply divide true_divide floor_divide remainder mod power negative
    positive reciprocal sign signbit copysign square sqrt exp expm1 log log1p log2 sin cos tanh
    floor ceil rint trunc maximum minimum fmax fmin isfinite isinf isnan equal not_equal less
    less_equal greater greater_equal logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor invert left_shift right_shift conj conjugate matmul dot outer clip
    round nan_to_num all any sum prod max min amax amin mean std var argmax argmin cumsum cumprod
    count_nonzero sort argsort partition argpartition searchsorted take take_along_axis concatenate
    stack hstack vstack tile repeat roll diff allclose isclose array_equal packbits unpackbits
"""
_WAITING = "nonzero flatnonzero unique bincount"
_VIEWS = "broadcast_to expand_dims flip moveaxis split array_split"
_METHODS = "copy ravel reshape squeeze swapaxes transpose"
_DESCRIBING = "shape ndim size result_type can_cast iscomplexobj"


def _viewing(function):
    def on_device(array, *args, **kwargs):
        _only_device_arrays(array)
        views = function(array._layout, *args, **kwargs)
        return list(map(array._viewed, views)) if isinstance(views, list) else array._viewed(views)

    return on_device


def _method(name):
    def on_device(array, *args, **kwargs):
        _only_device_arrays(array)
        return getattr(array, name)(*args, **kwargs)

    return on_device


def _describing(function):
    def on_device(*args, **kwargs):
        mocks = [stand_in(each) if isinstance(each, ndarray) else each for each in args]
        return function(*mocks, **kwargs)

    return on_device


def _only_device_arrays(*values):
    substitute(values, id)


def _where(condition, *choices):
    return (compute if choices else compute_now)(np.where, condition, *choices)


BY_NAME = {
    **{name: lifted(getattr(np, name)) for name in _QUEUED.split()},
    **{name: lifted(getattr(np, name), compute_now) for name in _WAITING.split()},
    **{name: _viewing(getattr(np, name)) for name in _VIEWS.split()},
    **{name: _method(name) for name in _METHODS.split()},
    **{name: _describing(getattr(np, name)) for name in _DESCRIBING.split()},
    "where": _where,
}


def get_array_module(*args):
    return cupy if any(isinstance(each, ndarray) for each in args) else np


def may_share_memory(a, b):
    _only_device_arrays(a, b)
    return np.may_share_memory(a._layout, b._layout)


def shares_memory(a, b):
    _only_device_arrays(a, b)
    return np.shares_memory(a._layout, b._layout)
