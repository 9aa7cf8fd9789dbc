"""A site's own work in one round: its batches, each followed by an update of its model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from actorcomm.arrays.dtypes import Array
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument
from actorcomm.telemetry.stopwatch import Stopwatch
from actorcomm.training.gradients import GradientSum
from actorcomm.training.replica import Replica
from actorcomm.training.script import outcome
from actorcomm.training.share import require_weight
from actorcomm.training.sites.plans import Batches
from actorcomm.training.sources import MicroBatch, Source
from actorcomm.training.streams import hold


class Work:
    """`update` sends gradients to the optimizer actor."""

    def __init__(
        self,
        replica: Replica,
        gradients: GradientSum,
        update: Callable[[Mapping[str, Array]], Operation[Any]],
        stopwatch: Stopwatch,
    ) -> None:
        self._stopwatch, self.samples = stopwatch, 0
        self.replica, self.gradients, self._update = replica, gradients, update
        self.weight = 0.0  # of its batches so far
        self.seed = 0  # of the open batch
        self._summed_loss = 0.0
        self._open: MicroBatch | None = None
        self._surroundings = contextlib.ExitStack()

    @property
    def loss(self) -> float:
        return self._summed_loss / self.weight if self.weight else 0.0

    @property
    def is_open(self) -> bool:
        """Whether a batch still needs its gradients."""
        return self._open is not None

    def run(self, source: Source, batches: Batches, is_late: Callable[[], bool]) -> Iterator[Any]:
        gradients = self.gradients
        for cursor, span in batches:
            if is_late():
                return
            source.expect(cursor, lambda positions: [positions])
            self._stopwatch.enter("data")
            item = source.load(batch := MicroBatch(cursor.epoch, span.positions))
            self._stopwatch.enter(self.replica.passes[0])
            self.samples += len(span.positions)
            self._open, self.seed = batch, source.sampling.seed_for("compute", batch)
            gradients.reset()
            self._surroundings.enter_context(self.replica.computing(self.seed))
            yield item
            if gradients.used and not is_late():
                self.replica.check()
                used = {n: own for n, own in gradients.own_by_name.items() if n in gradients.used}
                self._stopwatch.enter("update")
                yield from outcome(self._update(used))
            self._stopwatch.enter("other")

    def check_weight(self, weight: object, call: str) -> float:
        if self._open is None:
            raise InvalidArgument(f"call {call} once for each batch, inside `for ... in round`")
        self._stopwatch.counts_tokens |= weight is not None
        self._stopwatch.enter(self.replica.passes[1])
        return len(self._open.positions) if weight is None else require_weight(weight)

    def end_batch(self, gradients: Mapping[str, Array], loss: float, weight: float) -> None:
        """They are copied, since an update may overwrite what it is given."""
        if weight:  # A mean over nothing may well be NaN.
            for name, gradient in gradients.items():
                self.gradients.add(name, gradient, 1.0, 1.0)
            hold(gradients)
            self._summed_loss += weight * loss
            self.weight += weight
        self._open = None
        self._surroundings.close()
