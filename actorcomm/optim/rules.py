"""The update rules. They match torch's of the same names, and hold settings but no state."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import C_FLOATS, Kernel
from actorcomm.errors import InvalidArgument, require_number

Moments = dict[str, Array]

_VARIANTS = {
    f"{weight}:{real}": {"WEIGHT": C_FLOATS[weight], "REAL": C_FLOATS[real]}
    for weight, real in [("float32", "float32"), ("float32", "float64"), ("float64", "float64")]
}
_SGD, _ADAMW = Kernel("sgd", _VARIANTS), Kernel("adamw", _VARIANTS)


@dataclass
class Rule(ABC):
    """Works element by element. Settings such as `lr` may be changed between steps.

    `update` is written with numpy's functions, which hand CuPy arrays on to CuPy, so a rule runs on
    the GPU as it is. A `kernel` does the same in one pass, and to the bit: CuPy's own functions
    flush float32 subnormals to zero.
    """

    kernel: ClassVar[Kernel | None] = None

    @abstractmethod
    def check(self) -> None:
        """Refuse settings that make no sense."""

    @abstractmethod
    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        """Apply update number `count`, from 1, in place. It may use `gradient` as scratch space."""

    def kernel_arguments(
        self, weights: Array, gradient: Array, moments: Moments, count: int
    ) -> tuple[Any, ...]:
        """Those that follow the weights, the gradient, their length and the scale."""
        raise NotImplementedError

    def apply(
        self, weights: Array, gradient: Array, scale: float, moments: Moments, count: int
    ) -> None:
        """`update` with `scale * gradient`."""
        if self.kernel is None or not sides.on_gpu(weights):
            gradient *= scale
            self.update(weights, gradient, moments, count)
            return
        dense, gradient = sides.convert(weights), sides.convert(gradient)
        common = (dense, gradient, dense.size, gradient.dtype.type(scale))
        own = self.kernel_arguments(dense, gradient, moments, count)
        self.kernel.launch(f"{dense.dtype.name}:{gradient.dtype.name}", dense.size, *common, *own)
        if dense is not weights:
            sides.copy(weights, dense)

    def __post_init__(self) -> None:
        self.check()

    def __init_subclass__(cls) -> None:
        if "update" in vars(cls) and "kernel" not in vars(cls):
            cls.kernel = None  # The one that it inherits computes something else.


def _moment(moments: Moments, name: str, like: Array) -> Array:
    if name not in moments:
        moments[name] = sides.zeros(like.shape, like.dtype, sides.on_gpu(like))
    return moments[name]


@dataclass
class SGD(Rule):
    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    kernel = _SGD

    def check(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        if self.nesterov and not self.momentum:
            raise InvalidArgument("nesterov=True needs a momentum above 0")

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        lr, momentum, decay = self._factors()
        if decay:
            gradient += decay * weights
        if momentum:
            velocity = _moment(moments, "velocity", gradient)
            velocity *= momentum
            velocity += gradient
            if self.nesterov:
                gradient += momentum * velocity
            else:
                gradient[...] = velocity
        gradient *= lr
        weights -= gradient

    def kernel_arguments(
        self, weights: Array, gradient: Array, moments: Moments, count: int
    ) -> tuple[Any, ...]:
        lr, momentum, decay = self._factors()
        velocity = _moment(moments, "velocity", gradient) if momentum else gradient  # or unused
        switches = (np.int32(bool(each)) for each in (momentum, self.nesterov, decay))
        real = gradient.dtype.type
        return (velocity, real(lr), real(momentum), weights.dtype.type(decay), *switches)

    def _factors(self) -> tuple[float, ...]:
        # Python's floats take the array's precision, where a numpy float64 would impose its own.
        return float(self.lr), float(self.momentum), float(self.weight_decay)


@dataclass
class AdamW(Rule):
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    kernel = _ADAMW

    def check(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        is_pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not is_pair or max(require_number("each beta", beta, 0) for beta in self.betas) >= 1:
            raise InvalidArgument(
                f"betas must be two numbers from 0 to below 1; got {self.betas!r}"
            )

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        beta1, rest1, beta2, rest2, correction, eps, rate, kept = self._factors(count)
        mean, square = _moment(moments, "mean", gradient), _moment(moments, "square", gradient)
        mean *= beta1
        mean += rest1 * gradient
        gradient *= gradient
        gradient *= rest2
        square *= beta2
        square += gradient
        change = np.sqrt(square, out=gradient)
        change /= correction
        change += eps
        np.divide(mean, change, out=change)
        change *= rate
        weights *= kept
        weights -= change

    def kernel_arguments(
        self, weights: Array, gradient: Array, moments: Moments, count: int
    ) -> tuple[Any, ...]:
        *factors, kept = self._factors(count)
        mean, square = _moment(moments, "mean", gradient), _moment(moments, "square", gradient)
        return (mean, square, *map(gradient.dtype.type, factors), weights.dtype.type(kept))

    def _factors(self, count: int) -> tuple[float, ...]:
        beta1, beta2, lr, eps, decay = map(
            float, (*self.betas, self.lr, self.eps, self.weight_decay)
        )
        correction, rate = math.sqrt(1 - beta2**count), lr / (1 - beta1**count)
        return beta1, 1 - beta1, beta2, 1 - beta2, correction, eps, rate, 1 - lr * decay
