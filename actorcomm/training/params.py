"""What a trainer asks of the arrays that it updates in place."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array, native
from actorcomm.arrays.layout import check_out
from actorcomm.errors import InvalidArgument


def check_params(params: object) -> dict[str, Array]:
    """The parameters in an order that does not depend on the rank."""
    if not isinstance(params, Mapping) or not params or not all(isinstance(n, str) for n in params):
        raise InvalidArgument(
            "params must be a dict from names to numpy or CuPy arrays, and not empty"
        )
    for name, weights in params.items():
        _check_weights(weights, f"params[{name!r}]")
    by_side = {sides.on_gpu(weights): name for name, weights in params.items()}
    if len(by_side) > 1:
        raise InvalidArgument(
            f"params {by_side[True]!r} is on the GPU and {by_side[False]!r} on the host. "
            "Put all of a rank's parameters on one of them."
        )
    if (overlap := _find_overlap(params)) is not None:
        raise InvalidArgument(
            f"params {overlap[0]!r} and {overlap[1]!r} share memory, and would be updated twice. "
            "List a tied array once, and add up its gradients."
        )
    return {name: params[name] for name in sorted(params)}


def _check_weights(weights: Any, what: str) -> None:
    is_cupys = foreign.is_cupys(weights)
    is_array = is_cupys or (isinstance(weights, np.ndarray) and weights.flags.writeable)
    if not is_array or native(weights.dtype) not in (np.float32, np.float64):
        raise InvalidArgument(
            f"{what} must be a writable numpy or CuPy array of float32 or float64, since it is "
            f"updated in place; got {getattr(weights, 'dtype', type(weights).__name__)}"
        )
    if is_cupys:  # It may be on another GPU, or a broadcast view, which CuPy does not protect.
        check_out(weights, weights, weights.dtype, what)


def _find_overlap(params: Mapping[str, Array]) -> tuple[str, str] | None:
    places = {name: _addresses(weights) for name, weights in params.items()}
    near: list[str] = []
    for name in sorted(places, key=lambda name: byte_bounds(places[name])):
        near = [other for other in near if np.may_share_memory(places[other], places[name])]
        for other in near:
            if np.shares_memory(places[other], places[name]):
                return other, name
        near.append(name)
    return None


def _addresses(array: Any) -> Array:
    """A numpy array that lies where this one does. It must not be read, not even by repr()."""
    if not sides.on_gpu(array):
        return np.asarray(array)
    if not array.size:
        return np.empty(0)
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    interface = {**layout, "data": (array.data.ptr, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
