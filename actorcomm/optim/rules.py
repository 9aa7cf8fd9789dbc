"""What all update rules share. A rule holds settings, and its state is passed to it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, working_float
from actorcomm.arrays.kernels import dense_reals
from actorcomm.arrays.launch import TwinKernel, format_of
from actorcomm.errors import InvalidArgument

Moments = dict[str, Array]
KernelArguments = tuple[Array | float | None, ...]


@dataclass
class Rule(ABC):
    """The base of your own optimizer, which must be a dataclass and work element by element.
    Settings such as `lr` may be changed between steps.

    `update` is written with numpy's functions, which hand CuPy arrays on to CuPy, so a rule runs on
    the GPU as it is. A `_kernel` does the same in one pass, and gives numpy's bits on both sides:
    CuPy's own functions flush float32 subnormals to zero.
    """

    _kernel: ClassVar[TwinKernel | None] = None

    lr: float = 1e-3

    @abstractmethod
    def check(self) -> None:
        """Raise if the settings make no sense."""

    @abstractmethod
    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        """Apply update number `count`, from 1, in place. It may use `gradient` as scratch space.

        That is dense float32 or float64, and at least as wide as the weights.
        """

    def _kernel_arguments(self, gradient: Array, moments: Moments, count: int) -> KernelArguments:
        """Those that follow the gradient, the weights, their format and the scale."""
        raise NotImplementedError

    def _apply(
        self, weights: Array, gradient: Array, scale: float, moments: Moments, count: int
    ) -> None:
        """`update` with `scale * gradient`, for weights of any layout and any type of float."""
        _require_pair(weights, gradient)
        gradient = dense_reals(gradient)
        if gradient.itemsize < weights.itemsize:
            gradient = sides.convert(gradient, working_float(weights.dtype))
        if self._kernel is None:
            gradient *= float(scale)
            self.update(weights, gradient, moments, count)
            return
        dense = dense_reals(weights) if weights.itemsize > 2 else sides.convert(weights)
        own = self._kernel_arguments(gradient, moments, count)
        self._kernel.run(gradient, dense, format_of(dense.dtype), float(scale), *own)
        if dense is not weights:
            sides.copy(weights, dense)

    def __post_init__(self) -> None:
        self.check()

    def __init_subclass__(cls) -> None:
        if "update" in vars(cls) and "_kernel" not in vars(cls):
            cls._kernel = None  # The one that it inherits computes something else.


def _require_pair(weights: Array, gradient: Array) -> None:
    if format_of(weights.dtype) is None or format_of(gradient.dtype) is None:
        raise InvalidArgument(
            "weights and their gradient must be float16, bfloat16, float32 or float64; "
            f"got {weights.dtype} and {gradient.dtype}. Convert them with astype()."
        )
    if weights.shape != gradient.shape:
        raise InvalidArgument(
            f"a gradient must have its weights' shape, {weights.shape}; got {gradient.shape}"
        )
    if sides.on_gpu(weights) != sides.on_gpu(gradient):
        raise InvalidArgument("weights and their gradient must both be on the host, or on the GPU")


def moment(moments: Moments, name: str, like: Array) -> Array:
    """The state of that name, dense and of the type and side of `like`. It starts as zeros."""
    if name not in moments:
        moments[name] = sides.zeros(like.shape, like.dtype, sides.on_gpu(like))
    elif moments[name].shape != like.shape:
        raise InvalidArgument(
            f"the optimizer's {name!r} has shape {moments[name].shape}, and its weights have "
            f"{like.shape}. Load state that was saved from this model, or start without any."
        )
    found = dense_reals(moments[name])
    if found.dtype != like.dtype or type(found) is not type(like):
        found = sides.convert(found, like.dtype, sides.on_gpu(like))
    moments[name] = found
    return found


@contextlib.contextmanager
def widened(weights: Array, like: Array) -> Iterator[Array]:
    """The weights in the type of `like`, to be changed in place. They are rounded at the end."""
    wide = sides.convert(weights, like.dtype)
    yield wide
    if wide is not weights:  # As in the kernels, a float64 becomes a half by way of a float32.
        sides.copy(weights, sides.convert(wide, working_float(weights.dtype)))
