"""Where a rank's gradients go, during one attempt at a step."""

import contextlib
from abc import ABC, abstractmethod

from actorcomm.arrays.dtypes import Array


class Sink(ABC):
    is_void = False  # The attempt has failed, so there is no use in computing more.
    weighs_loss = False  # Gradients mix with other ranks' in backward, so it is too late after it.

    def narrow(self, micro_batch: range) -> range:
        """The samples that are this rank's, if others compute the micro-batch with it."""
        return micro_batch

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the user's code for one micro-batch."""
        return contextlib.nullcontext()

    @abstractmethod
    def begin(self, weight: float, whole_weight: float | None) -> None:
        """A micro-batch's gradients follow. With the rank's last, its whole weight is known."""

    def recycle(self, name: str, spare: Array) -> None:  # noqa: B027
        """The gradient that is added next is of no more use to anyone."""

    @abstractmethod
    def add(self, name: str, values: Array, factor: float, part: float, is_final: bool) -> None:
        """`part` is that of the step's samples. If it `is_final`, the micro-batch has no more."""

    @abstractmethod
    def end(self) -> None:
        pass

    def is_gone(self, name: str) -> bool:
        """Whether nothing may be added to it without a `recall`."""
        return False

    def recall(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def start_over(self) -> None:
        """Forget this rank's gradients, or else be void."""
