"""Gradient descent with momentum, as torch.optim.SGD."""

from dataclasses import KW_ONLY, dataclass

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import REAL_VARIANTS, TwinKernel
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.optim.rules import KernelArguments, Moments, Rule, moment, widened

_SGD = TwinKernel("sgd", REAL_VARIANTS)


@dataclass
class SGD(Rule):
    """Gradient descent with momentum, as torch.optim.SGD."""

    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    _kernel = _SGD

    def check(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        if self.nesterov and not self.momentum:
            raise InvalidArgument("nesterov=True needs a momentum above 0")

    def update(self, weights: Array, gradient: Array, moments: Moments, count: int) -> None:
        lr, momentum, decay = self._factors()
        with widened(weights, gradient) as wide:
            if gradient.dtype.type(decay):
                gradient += decay * wide
            if momentum:
                velocity = moment(moments, "velocity", gradient)
                velocity *= momentum
                velocity += gradient
                if self.nesterov:
                    gradient += momentum * velocity
                else:
                    gradient[...] = velocity
            gradient *= lr
            wide -= gradient

    def _kernel_arguments(self, gradient: Array, moments: Moments, count: int) -> KernelArguments:
        velocity = moment(moments, "velocity", gradient) if self.momentum else None
        return (velocity, *self._factors(), 1 if self.nesterov else 0)

    def _factors(self) -> tuple[float, ...]:
        # Python's floats take the array's precision, where a numpy float64 would impose its own.
        return float(self.lr), float(self.momentum), float(self.weight_decay)
