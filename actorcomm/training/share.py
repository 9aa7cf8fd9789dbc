"""A rank's part in one step: its micro-batches, and adding their gradients to its sum."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.training.batches import Dealer
from actorcomm.training.flight import Flight
from actorcomm.training.gradients import GradientSum
from actorcomm.training.pacing import Pacer
from actorcomm.training.replica import Replica
from actorcomm.training.sources import Cursor, MicroBatch, Source, Span
from actorcomm.training.tally import COLUMNS, LOSS, SECONDS, WEIGHT


class Share:
    """Gradients are added in the proportion `weight / samples of the step`. With the default
    weights their total is then the mean already, which saves a pass over it.
    """

    flight: Flight  # the attempt that its next micro-batches belong to

    def __init__(
        self,
        replica: Replica,
        sums: GradientSum,
        source: Source,
        pacer: Pacer,
        dealer: Dealer,
        cursor: Cursor,
        span: Span,
        loss_scale: float,
    ) -> None:
        self.replica, self.sums, self.source, self.pacer = replica, sums, source, pacer
        self.dealer, self.cursor, self.span, self.loss_scale = dealer, cursor, span, loss_scale
        self.rows: dict[range, list[float]] = {}  # for the tally, of each piece that is begun
        self.seed = 0  # of the open micro-batch
        self._queue: deque[tuple[range, range]] = deque()  # a piece, and a part of it
        self._open: tuple[range, range] | None = None
        self._surroundings = contextlib.ExitStack()
        self._began, self._factor = 0.0, 0.0
        self._is_torn = False
        sums.reset()

    def compute(self, pieces: Sequence[range]) -> Iterator[Any]:
        """Yields the micro-batches of those that it has not computed yet."""
        while fresh := [piece for piece in pieces if piece not in self.rows]:
            self.rows.update((piece, [0.0] * COLUMNS) for piece in fresh)
            parts = {piece: self.dealer.cut(piece, self.pacer.limit) for piece in fresh}
            self._queue = deque((piece, part) for piece in fresh for part in parts[piece])
            while self._queue:
                self._began = this_thread.platform.now()
                micro = MicroBatch(self.cursor.epoch, self._queue[0][1])
                item = self.source.load(micro)
                self._open = self._queue.popleft()
                self.seed = self.source.sampling.seed_for("compute", micro)
                self._surroundings.enter_context(self.replica.computing(self.seed))
                yield item
        self._send_rest()

    @property
    def is_open(self) -> bool:
        """Whether a micro-batch still needs its gradients."""
        return self._open is not None

    @property
    def part(self) -> float:
        """Of the step's samples, that the open micro-batch has."""
        assert self._open is not None
        return len(self._open[1]) / len(self.span.positions)

    def check_weight(self, weight: object, call: str) -> float:
        if self._open is None:
            raise InvalidArgument(
                f"call {call} once for each micro-batch, inside `for ... in step`"
            )
        if self._is_torn:
            raise InvalidArgument(
                f"an earlier {call} of this step failed half way, so this rank's sum of gradients "
                "is torn. Let it exit: the others compute its share."
            )
        return len(self._open[1]) if weight is None else require_weight(weight)

    def begin(self, weight: float) -> None:
        """The open micro-batch's gradients follow, through `add`, and then `end`."""
        self._factor = weight / len(self.span.positions) / self.loss_scale
        self._is_torn = True  # until `end`
        self.pacer.gauge(self.sums.on_gpu)
        if not self._queue:
            self.flight.open(self._weight(weight))

    def add(self, name: str, values: Array, is_final: bool = True) -> None:
        """Unless it `is_final`, more may come for that name from this micro-batch."""
        self.sums.add(name, values, self._factor, self.part)
        if is_final and not self._queue:
            self.flight.ready(name)

    def end(self, loss: float, weight: float) -> None:
        assert self._open is not None
        row = self.rows[self._open[0]]
        row[LOSS] += weight * loss if weight else 0.0  # A mean over nothing may well be NaN.
        row[WEIGHT] += weight
        if self.pacer.last_step_s is not None:
            row[SECONDS] += this_thread.platform.now() - self._began
        self._open, self._is_torn = None, False
        self.leave()
        if not self._queue:  # Now, so that all ranks' next collectives come after the same ones.
            self._send_rest()

    def leave(self) -> None:
        """Undo what surrounds a micro-batch, such as autocast."""
        self._surroundings.close()

    def back_off(self) -> bool:
        """Start again with smaller micro-batches than the open one, if there can be any."""
        if self._open is None or not self.pacer.back_off(self.cursor.step, self._open[1]):
            return False
        self.leave()
        self.flight.recall()
        self.sums.reset()
        self.replica.buffers.reset()
        self.rows, self._queue, self._open, self._is_torn = {}, deque(), None, False
        return True

    def _weight(self, more: float = 0.0) -> float:
        return (more + sum(row[WEIGHT] for row in self.rows.values())) / len(self.span.positions)

    def _send_rest(self) -> None:
        self.flight.open(self._weight())
        self.flight.launch_rest()


def require_weight(weight: object) -> float:
    if not math.isfinite(checked := require_number("weight", weight, 0)):
        raise InvalidArgument(f"weight must be finite; got {weight!r}")
    return checked
