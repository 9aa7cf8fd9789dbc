"""A model that is a dict of arrays, and what is asked of those and of their gradients."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array, is_float, native
from actorcomm.arrays.layout import as_array, check_out
from actorcomm.errors import InvalidArgument
from actorcomm.optim.learner import RuleLearner, Schedule
from actorcomm.optim.rules import Rule
from actorcomm.training.replica import Replica


class ArrayReplica(Replica):
    learner: RuleLearner

    def __init__(self, params: object, rule: object, schedule: Schedule | None) -> None:
        if not isinstance(rule, Rule):
            raise InvalidArgument(
                f"optimizer must be one such as actorcomm.optim.AdamW(lr=1e-3); got {rule!r}"
            )
        self.params, self.optimizer = check_params(params), rule
        self.on_gpu = any(map(sides.on_gpu, self.params.values()))
        self.learner = RuleLearner(self.params, rule, schedule)

    def trained(self) -> Mapping[str, Array]:
        return self.params

    def named_state(self) -> Mapping[str, Any]:
        return self.params


def check_gradients(gradients: object, params: Mapping[str, Array]) -> dict[str, Array]:
    """In the order of the parameters."""
    if not isinstance(gradients, Mapping):
        raise InvalidArgument(f"gradients must be a dict; got {type(gradients).__name__}")
    if gradients.keys() != params.keys():
        missing = [name for name in params if name not in gradients]
        unknown = [name for name in gradients if name not in params]
        raise InvalidArgument(
            f"gradients must have the keys of params; missing {missing}, unknown {unknown}. "
            "Pass None for a parameter that was not used."
        )
    given = (name for name in params if gradients[name] is not None)
    checked = {name: as_array(gradients[name], f"gradients[{name!r}]") for name in given}
    for name, gradient in checked.items():
        shape, on_gpu = params[name].shape, sides.on_gpu(params[name])
        is_real = is_float(native(gradient.dtype)) or gradient.dtype.kind in "iu"
        if gradient.shape != shape or not is_real:
            raise InvalidArgument(
                f"gradients[{name!r}] must be real, with its parameter's shape {shape}; "
                f"got {gradient.dtype} {gradient.shape}"
            )
        if sides.on_gpu(gradient) != on_gpu:
            where, library = ("GPU", "cupy.asarray") if on_gpu else ("host", "cupy.asnumpy")
            raise InvalidArgument(
                f"gradients[{name!r}] must be on the {where}, as its parameter is; "
                f"compute it there, or move it with {library}()"
            )
    return checked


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
