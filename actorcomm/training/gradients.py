"""A rank's own sum of gradients during one step."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from actorcomm.arrays.dtypes import Array, DType, is_float, native, working_float
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument


def check_params(params: object) -> dict[str, Array]:
    """The parameters in an order that does not depend on the rank."""
    if not isinstance(params, Mapping) or not params or not all(isinstance(n, str) for n in params):
        raise InvalidArgument("params must be a dict from names to numpy arrays, and not empty")
    for name, weights in params.items():
        is_array = isinstance(weights, np.ndarray) and weights.flags.writeable
        if not is_array or native(weights.dtype) not in (np.float32, np.float64):
            raise InvalidArgument(
                f"params[{name!r}] must be a writable numpy array of float32 or float64, since it "
                f"is updated in place; got {getattr(weights, 'dtype', type(weights).__name__)}"
            )
    _refuse_overlaps(params)
    return {name: params[name] for name in sorted(params)}


def _refuse_overlaps(params: Mapping[str, Array]) -> None:
    near: list[str] = []
    for name in sorted(params, key=lambda name: byte_bounds(params[name])):
        near = [other for other in near if np.may_share_memory(params[other], params[name])]
        for other in near:
            if np.shares_memory(params[other], params[name]):
                raise InvalidArgument(
                    f"params {other!r} and {name!r} share memory, and would be updated twice. "
                    "List a tied array once, and add up its gradients."
                )
        near.append(name)


class GradientSum:
    """Weighted sums in one flat buffer, so that a step's gradients commit as one operation."""

    def __init__(self, params: Mapping[str, Array], empty: Callable[[int, DType], Array]) -> None:
        edges = [0, *itertools.accumulate(weights.size for weights in params.values())]
        self.flat = empty(edges[-1], working_float(*(w.dtype for w in params.values())))
        self.by_name = {
            name: self.flat[start:end].reshape(weights.shape)
            for (name, weights), start, end in zip(params.items(), edges, edges[1:], strict=False)
        }
        self.loss = self.weight = 0.0

    def reset(self) -> None:
        self.loss = self.weight = 0.0

    def add(self, gradients: object, loss: float, weight: float) -> None:
        checked = self._check(gradients)
        if not weight:
            return  # A mean over nothing may well be NaN.
        for name, total in self.by_name.items():
            if self.weight:
                total += np.multiply(checked[name], weight, dtype=total.dtype)
            else:
                np.multiply(checked[name], weight, out=total, dtype=total.dtype)
        self.loss += weight * loss
        self.weight += weight

    def seal(self) -> None:
        """Make the buffer fit to be reduced, even if nothing was added."""
        if not self.weight:
            self.flat.fill(0)

    def _check(self, gradients: object) -> dict[str, Array]:
        if not isinstance(gradients, Mapping):
            raise InvalidArgument(f"gradients must be a dict; got {type(gradients).__name__}")
        if gradients.keys() != self.by_name.keys():
            missing = [name for name in self.by_name if name not in gradients]
            unknown = [name for name in gradients if name not in self.by_name]
            raise InvalidArgument(
                f"gradients must have the keys of params; missing {missing}, unknown {unknown}. "
                "Pass zeros for a parameter that was not used."
            )
        checked = {name: as_array(gradients[name], f"gradients[{name!r}]") for name in gradients}
        for name, gradient in checked.items():
            shape = self.by_name[name].shape
            is_real = is_float(native(gradient.dtype)) or gradient.dtype.kind in "iu"
            if gradient.shape != shape or not is_real:
                raise InvalidArgument(
                    f"gradients[{name!r}] must be real, with its parameter's shape {shape}; "
                    f"got {gradient.dtype} {gradient.shape}"
                )
        return checked
