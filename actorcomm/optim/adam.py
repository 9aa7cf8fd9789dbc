"""Adam and AdamW as in torch.optim, and AdamW with an average of its weights."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import REAL_VARIANTS, TwinKernel
from actorcomm.errors import InvalidArgument, require_count, require_number
from actorcomm.optim.rules import KernelArguments, Moments, Rule, moment, widened

_ADAM = TwinKernel("adam", REAL_VARIANTS)


@dataclass
class Adam(Rule):
    """As torch.optim.Adam. Its decay is added to the gradient, and so goes through the moments."""

    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    _kernel = _ADAM

    def check(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        is_pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not is_pair or max(require_number("each beta", beta, 0) for beta in self.betas) >= 1:
            raise InvalidArgument(
                f"betas must be two numbers from 0 to below 1; got {self.betas!r}"
            )

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        beta1, rest1, beta2, rest2, correction, eps, rate, decay, kept = self._factors(count)
        mean, square = moment(moments, "mean", gradient), moment(moments, "square", gradient)
        with widened(weights, gradient) as wide:
            if gradient.dtype.type(decay):
                gradient += decay * wide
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
            wide *= kept
            wide -= change

    def _kernel_arguments(self, gradient: Array, moments: Moments, count: int) -> KernelArguments:
        mean, square = moment(moments, "mean", gradient), moment(moments, "square", gradient)
        return (mean, square, *self._factors(count), *self._averaging(gradient, moments, count))

    def _factors(self, count: int) -> tuple[float, ...]:
        beta1, beta2 = map(float, self.betas)
        correction, rate = math.sqrt(1 - beta2**count), float(self.lr) / (1 - beta1**count)
        return beta1, 1 - beta1, beta2, 1 - beta2, correction, float(self.eps), rate, *self._decay()

    def _decay(self) -> tuple[float, float]:
        """The weights' part in the gradient, and in the new weights."""
        return float(self.weight_decay), 1.0

    def _averaging(self, like: Array, moments: Moments, count: int) -> tuple[Array | None, float]:
        """The running average, if there is one, and the new weights' part in it."""
        return None, 1.0


@dataclass(kw_only=True)
class AdamW(Adam):
    """As torch.optim.AdamW. Its decay shrinks the weights by `lr * weight_decay`."""

    weight_decay: float = 0.01

    def _decay(self) -> tuple[float, float]:
        return 0.0, 1 - float(self.lr) * float(self.weight_decay)


@dataclass(kw_only=True)
class AveragedAdam(AdamW):
    """AdamW, with an average of the weights to evaluate with: see `trainer.averaged()`.

    The average keeps `gamma` of itself at each update, a factor that rises from 0 over `warmup`
    updates. With `block`, it is instead the mean over the last whole block of so many updates.
    """

    gamma: float = 0.999
    warmup: int = 0
    block: int | None = None

    _kernel = _ADAM

    @classmethod
    def distributed(cls, **overrides: Any) -> Self:
        """For long runs: an average over about the last 10,000 updates."""
        preset: dict[str, Any] = {"gamma": 0.9999, "warmup": 1000}
        return cls(**preset | overrides)

    @classmethod
    def large_scale(cls, n: int, **overrides: Any) -> Self:
        """For a global batch of `n` workers' batches. It stays so, whoever dies or joins."""
        n = require_count("n", n, 1)
        preset: dict[str, Any] = {
            "lr": 1e-3 * math.sqrt(n),
            "weight_decay": 0.01 / math.sqrt(n),
            "gamma": 1 - 0.001 / n,
            "warmup": 1000 + 10 * n,
        }
        return cls(**preset | overrides)

    def check(self) -> None:
        super().check()
        if require_number("gamma", self.gamma, 0) >= 1:
            raise InvalidArgument(
                f"gamma must be below 1, or the average would never move; got {self.gamma!r}"
            )
        require_count("warmup", self.warmup, 0)
        if self.block is not None:
            require_count("block", self.block, 1)

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        super().update(weights, gradient, moments, count)
        average, share = self._averaging(gradient, moments, count)
        if gradient.dtype.type(share) < 1:
            average += (sides.convert(weights, average.dtype) - average) * share
        else:
            sides.copy(average, weights)

    def _apply(
        self, weights: Array, gradient: Array, scale: float, moments: Moments, count: int
    ) -> None:
        super()._apply(weights, gradient, scale, moments, count)
        if self.block is None:
            return
        # Until a block is whole, the mean so far is the best there is.
        if count % self.block == 0 or count < self.block or "average" not in moments:
            running = moments["block_mean"]
            sides.copy(moment(moments, "average", running), running)

    def _averaging(self, like: Array, moments: Moments, count: int) -> tuple[Array, float]:
        name = "average" if self.block is None else "block_mean"
        if name not in moments:
            share = 1.0
        elif self.block is not None:
            share = 1 / ((count - 1) % self.block + 1)
        else:
            ramp = (count - 1) / self.warmup if count <= self.warmup else 1
            share = 1 - float(self.gamma) * ramp
        return moment(moments, name, like), float(share)
