"""One training step, as the user's loop sees it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar

from actorcomm.errors import InvalidArgument
from actorcomm.training.script import Script
from actorcomm.training.share import Share

Item = TypeVar("Item")


class Awaited:
    """Stands for a figure until the commit sets it. NaN would look like a run that has diverged."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> float:
        if instance is None:
            return math.nan
        raise InvalidArgument(
            f"the {self._name} of {instance} is known once the loop over it has ended. Read it "
            "after that loop; inside, you have only your own batch's loss."
        )


class BaseStep(Script[Item]):
    """Yields this rank's micro-batches, and more if a peer dies.

    It commits when the loop over it ends. From then on `loss` is the mean over the global batch,
    `grad_norm` the gradient's norm before clipping, `skipped` whether the weights were left as they
    were, and `shares` the number of samples that each of the `contributors` computed.
    """

    _call: ClassVar[str]  # that takes a micro-batch's result
    loss, grad_norm = Awaited(), Awaited()

    def __init__(self, share: Share, script: Callable[[Self], Iterator[Any]]) -> None:
        super().__init__(script(self), self._check_given)
        self.index, self.epoch = share.cursor.step, share.cursor.epoch
        self.ends_epoch, self.loss_scale = share.span.ends_epoch, share.loss_scale
        self.skipped = False
        self.shares: dict[int, int] = {}
        self._share = share

    def __repr__(self) -> str:
        return f"<Step {self.index} of epoch {self.epoch}>"

    @property
    def contributors(self) -> tuple[int, ...]:
        """The ranks whose samples are in this step, once it has committed."""
        return tuple(self.shares)

    @property
    def seed(self) -> int:
        """The current micro-batch's random seed, which is the same whoever computes it."""
        return self._share.seed

    @contextlib.contextmanager
    def backing_off(self) -> Iterator[None]:
        """Put a micro-batch's work inside. If memory runs out there, the loop goes on, and offers
        this rank's share of the step again in micro-batches of half the size."""
        try:
            yield
        except Exception as error:
            if not (self._share.replica.is_out_of_memory(error) and self._share.back_off()):
                raise

    def _check_given(self) -> None:
        if self._share.is_open:
            raise InvalidArgument(
                f"a micro-batch of step {self.index} got no {self._call}, so its samples would be "
                "lost. To leave it out on purpose, give it weight=0."
            )
