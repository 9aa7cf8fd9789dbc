"""One round, as the user's loop sees it."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar

from actorcomm.errors import InvalidArgument
from actorcomm.training.script import Script
from actorcomm.training.sites.replies import Outcome
from actorcomm.training.sites.work import Work
from actorcomm.training.step import Awaited

Item = TypeVar("Item")


class BaseRound(Script[Item]):
    """Yields this site's batches if it is among the `sampled`, and updates its model after each.

    It commits when the loop over it ends, and the model is then the common one. From then on
    `weights` holds those of the `contributors`, and `loss` is the mean over their batches. `late`
    and `lost` are the sampled sites that did not reply, and `skipped` says whether the common model
    was left as it was. All these are the same on all sites.
    """

    _call: ClassVar[str]  # that takes a batch's result
    loss = Awaited()

    def __init__(
        self,
        index: int,
        sampled: tuple[int, ...],
        work: Work,
        script: Callable[[Self], Iterator[Any]],
    ) -> None:
        super().__init__(script(self), self._check_given)
        self.index, self.sampled = index, sampled
        self.weights: dict[int, float] = {}
        self.late: tuple[int, ...] = ()
        self.lost: tuple[int, ...] = ()
        self.skipped = False
        self._work = work

    def __repr__(self) -> str:
        return f"<Round {self.index}>"

    @property
    def contributors(self) -> tuple[int, ...]:
        """The sites whose models are in the average, once the round has committed."""
        return tuple(self.weights)

    @property
    def seed(self) -> int:
        """The current batch's random seed, which differs from site to site."""
        return self._work.seed

    def _show(self, outcome: Outcome) -> None:
        self.weights, self.late, self.lost = dict(outcome.weights), outcome.late, outcome.lost
        self.loss, self.skipped = outcome.loss, outcome.skipped

    def _check_given(self) -> None:
        if self._work.is_open:
            raise InvalidArgument(
                f"a batch of round {self.index} got no {self._call}. To leave it out on purpose, "
                "give it weight=0."
            )
