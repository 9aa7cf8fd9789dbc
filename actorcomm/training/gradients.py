"""A rank's own sum of gradients during one step."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array, DType, is_float, native, working_float
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument


class GradientSum:
    """Weighted sums in one flat buffer, so that a step's gradients commit as one operation.

    It lies beside the parameters. On the GPU it is written from the caller's streams.
    """

    def __init__(
        self, params: Mapping[str, Array], empty_on_host: Callable[[int, DType], Array]
    ) -> None:
        edges = [0, *itertools.accumulate(weights.size for weights in params.values())]
        size, dtype = edges[-1], working_float(*(w.dtype for w in params.values()))
        self._gpu = this_rank.require() if any(map(sides.on_gpu, params.values())) else None
        self.flat = sides.empty((size,), dtype, True) if self._gpu else empty_on_host(size, dtype)
        self.by_name = {
            name: self.flat[start:end].reshape(weights.shape)
            for (name, weights), start, end in zip(params.items(), edges, edges[1:], strict=False)
        }
        self.loss = self.weight = 0.0
        self._written: Any = None  # an event
        self.seal()  # The buffer may be in memory that this stream has not finished with.

    def reset(self) -> None:
        self.loss = self.weight = 0.0

    def add(self, gradients: Any, loss: float, weight: float) -> None:
        checked = self._check(gradients)
        if not weight:
            return  # A mean over nothing may well be NaN.
        with self._writing():
            for name, total in self.by_name.items():
                if self.weight:
                    total += np.multiply(checked[name], weight, dtype=total.dtype)
                else:
                    np.multiply(checked[name], weight, out=total, dtype=total.dtype)
        if self._gpu is not None and any(checked[name] is not gradients[name] for name in checked):
            self._gpu.release_cooled()
            self._gpu.hold(checked)  # Another library would reuse their memory on its own stream.
        self.loss += weight * loss
        self.weight += weight

    def seal(self) -> None:
        """Make the buffer fit to be reduced, even if nothing was added."""
        with self._writing():
            if not self.weight:
                self.flat.fill(0)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Each write comes after the last, and before the workers', whichever stream it is on."""
        if self._gpu is None:
            yield
            return
        with self._gpu.current():
            stream = self._gpu.cupy.cuda.get_current_stream()
            if self._written is not None:
                stream.wait_event(self._written)
            yield
            self._written = self._gpu.mark(stream)
            self._gpu.stream.wait_event(self._written)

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
            if sides.on_gpu(gradient) != sides.on_gpu(self.flat):
                where, library = ("GPU", "cupy.asarray") if self._gpu else ("host", "cupy.asnumpy")
                raise InvalidArgument(
                    f"gradients[{name!r}] must be on the {where}, as its parameter is; "
                    f"compute it there, or move it with {library}()"
                )
        return checked
