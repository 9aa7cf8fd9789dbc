"""One training step, as the user's loop sees it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.training.gradients import GradientSum
from actorcomm.training.script import Script


class Step(Script[Array]):
    """Yields the sample indices of this rank's micro-batches, and more if a peer dies.

    It commits when the loop over it ends. From then on `loss` is the mean over the global batch,
    `grad_norm` the gradient's norm before clipping, and `contributors` the ranks that computed it.
    """

    def __init__(
        self,
        index: int,
        epoch: int,
        ends_epoch: bool,
        sums: GradientSum,
        script: Callable[["Step"], Iterator[Array | Operation[Any]]],
    ) -> None:
        super().__init__(script(self), self._check_added)
        self.index, self.epoch, self.ends_epoch = index, epoch, ends_epoch
        self.loss = self.grad_norm = math.nan
        self.contributors: tuple[int, ...] = ()
        self._sums = sums
        self._open_samples = 0  # in the micro-batch that still needs its `add`

    def __repr__(self) -> str:
        return f"<Step {self.index} of epoch {self.epoch}>"

    def add(self, gradients: Mapping[str, Array], loss: Any, weight: float | None = None) -> None:
        """Give the current micro-batch's mean gradients and mean loss, exactly once.

        `weight` is how many things the means are over: by default, its samples.
        """
        if not self._open_samples:
            raise InvalidArgument("call step.add() once for each `for indices in step`, inside it")
        weight = self._open_samples if weight is None else require_number("weight", weight, 0)
        self._sums.add(gradients, _as_number(loss), weight)
        self._open_samples = 0

    def _offer(self, indices: Array) -> Array:
        self._open_samples = len(indices)
        return indices

    def _check_added(self) -> None:
        if self._open_samples:
            raise InvalidArgument(
                f"a micro-batch of step {self.index} got no step.add(), so its samples would be "
                "lost. To leave it out on purpose, add it with weight=0."
            )


def _as_number(loss: Any) -> float:
    if foreign.is_cupys(loss):
        loss = sides.convert(as_array(loss, "loss"), gpu=False)
    try:
        return float(loss)
    except (TypeError, ValueError):
        raise InvalidArgument(f"loss must be one number; got {loss!r}") from None
