"""The update rules. They match torch's of the same names, and hold settings but no state."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument, require_number

Moments = dict[str, Array]


@dataclass
class Rule(ABC):
    """Works element by element. Settings such as `lr` may be changed between steps."""

    @abstractmethod
    def check(self) -> None:
        """Refuse settings that make no sense."""

    @abstractmethod
    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        """Apply update number `count`, from 1, in place. It may use `gradient` as scratch space."""

    def __post_init__(self) -> None:
        self.check()


def _moment(moments: Moments, name: str, like: Array) -> Array:
    if name not in moments:
        moments[name] = np.zeros(like.shape, like.dtype)
    return moments[name]


@dataclass
class SGD(Rule):
    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def check(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        if self.nesterov and not self.momentum:
            raise InvalidArgument("nesterov=True needs a momentum above 0")

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        if self.weight_decay:
            gradient += self.weight_decay * weights
        if self.momentum:
            velocity = _moment(moments, "velocity", gradient)
            velocity *= self.momentum
            velocity += gradient
            if self.nesterov:
                gradient += self.momentum * velocity
            else:
                gradient[...] = velocity
        gradient *= self.lr
        weights -= gradient


@dataclass
class AdamW(Rule):
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def check(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        is_pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not is_pair or max(require_number("each beta", beta, 0) for beta in self.betas) >= 1:
            raise InvalidArgument(
                f"betas must be two numbers from 0 to below 1; got {self.betas!r}"
            )

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        beta1, beta2 = self.betas
        mean, square = _moment(moments, "mean", gradient), _moment(moments, "square", gradient)
        mean *= beta1
        mean += (1 - beta1) * gradient
        gradient *= gradient
        gradient *= 1 - beta2
        square *= beta2
        square += gradient
        change = np.sqrt(square, out=gradient)
        change /= math.sqrt(1 - beta2**count)
        change += self.eps
        np.divide(mean, change, out=change)
        change *= self.lr / (1 - beta1**count)
        weights *= 1 - self.lr * self.weight_decay
        weights -= change
