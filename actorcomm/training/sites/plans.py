"""Which sites work in a round, and on which of their samples. Nothing here communicates."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from actorcomm.arrays.noise import seed_of
from actorcomm.compression.codec import require_share
from actorcomm.errors import require_count, require_number
from actorcomm.training.sources import Cursor, Source, Span

Batches = Iterator[tuple[Cursor, Span]]


class Plan(ABC):
    """Sites on which its `repr` differs get a Mismatch."""

    keeps_optimizer_state: ClassVar[bool]  # from one round to the next
    deadline: float | None = None
    local_epochs = 1  # how often a round counts each sample

    def sample(self, seed: int, index: int, members: Sequence[int]) -> tuple[int, ...]:
        """Those that are to work in the round."""
        return tuple(members)

    @abstractmethod
    def batches(self, source: Source, index: int) -> Batches:
        """They follow from the round's index alone, so a replacement needs nobody's cursor."""


@dataclass
class LocalSteps(Plan):
    """Each site takes as many steps, and goes round its data as often as that needs."""

    local_steps: int
    _next: Cursor = field(default_factory=Cursor, repr=False)  # saves a walk from the start

    keeps_optimizer_state = True

    def __post_init__(self) -> None:
        self.local_steps = require_count("local_steps", self.local_steps, 1)

    def batches(self, source: Source, index: int) -> Batches:
        first = index * self.local_steps
        for cursor, span in _walk(source, self._next if self._next.step <= first else Cursor()):
            self._next = cursor.after(span)
            if cursor.step >= first:
                yield cursor, span
            if self._next.step == first + self.local_steps:
                return


@dataclass
class LocalEpochs(Plan):
    """Each sampled site makes as many passes over its data."""

    local_epochs: int = 1
    fraction: float = 1.0
    deadline: float | None = None

    keeps_optimizer_state = False

    def __post_init__(self) -> None:
        self.local_epochs = require_count("local_epochs", self.local_epochs, 1)
        self.fraction = require_share("fraction", self.fraction)
        if self.deadline is not None:
            self.deadline = require_number("deadline", self.deadline, 0, above=True)

    def sample(self, seed: int, index: int, members: Sequence[int]) -> tuple[int, ...]:
        count = max(1, round(self.fraction * len(members)))
        # Not Generator.choice, whose stream may differ between the sites' versions of numpy.
        lots = {rank: seed_of("sample", seed, index, rank) for rank in members}
        return tuple(sorted(sorted(members, key=lots.__getitem__)[:count]))

    def batches(self, source: Source, index: int) -> Batches:
        for epoch in range(index * self.local_epochs, (index + 1) * self.local_epochs):
            cursor = Cursor(epoch=epoch)
            while cursor.epoch == epoch and (span := source.span(cursor)) is not None:
                yield cursor, span
                cursor = cursor.after(span)


def _walk(source: Source, cursor: Cursor) -> Batches:
    """It ends only at an epoch without any batch."""
    while (span := source.span(cursor)) is not None or cursor.position:
        if span is None:  # The data has shrunk.
            cursor = Cursor(cursor.step, cursor.epoch + 1, 0)
        else:
            yield cursor, span
            cursor = cursor.after(span)
