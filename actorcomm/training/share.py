"""A rank's part in one step: its micro-batches, and adding their gradients to its sum."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.telemetry.stopwatch import Stopwatch
from actorcomm.training.batches import Dealer
from actorcomm.training.pacing import Pacer
from actorcomm.training.replica import Replica
from actorcomm.training.sink import Sink
from actorcomm.training.sources import Cursor, MicroBatch, Source, Span
from actorcomm.training.tally import COLUMNS, LOSS, SECONDS, WEIGHT


class Share:
    """Gradients are added in the proportion `weight / samples of the step`. With the default
    weights their total is then the mean already, which saves a pass over it.
    """

    sink: Sink  # of the attempt that its next micro-batches belong to

    def __init__(
        self,
        replica: Replica,
        source: Source,
        pacer: Pacer,
        dealer: Dealer,
        cursor: Cursor,
        span: Span,
        loss_scale: float,
        stopwatch: Stopwatch,
    ) -> None:
        self.replica, self.source, self.pacer, self.dealer = replica, source, pacer, dealer
        self.cursor, self.span, self.loss_scale = cursor, span, loss_scale
        self._stopwatch = stopwatch
        self.rows: dict[range, list[float]] = {}  # for the tally, of each piece that is begun
        self.seed = 0  # of the open micro-batch
        self.loss_factor = loss_scale  # for its backward
        self._queue: deque[tuple[range, range]] = deque()  # a piece, and a part of it
        self._open: tuple[range, range] | None = None
        self._surroundings: contextlib.ExitStack | None = None
        self._began, self._factor = 0.0, 0.0
        self._is_torn = False

    def compute(self, pieces: Sequence[range]) -> Iterator[Any]:
        """Yields the micro-batches of those that it has not computed yet."""
        sink = self.sink
        while not sink.is_void and (fresh := [each for each in pieces if each not in self.rows]):
            self.rows.update((piece, [0.0] * COLUMNS) for piece in fresh)
            parts = {piece: self.dealer.cut(piece, self.pacer.limit) for piece in fresh}
            self._queue = deque((piece, part) for piece in fresh for part in parts[piece])
            while self._queue and not sink.is_void:
                yield self._open_next()
        sink.begin(0.0, self._weight())
        sink.end()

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
        if self._open is None or self._surroundings is None:
            raise InvalidArgument(
                f"call {call} once for each micro-batch, inside `for ... in step`"
            )
        if self._is_torn:
            raise InvalidArgument(
                f"an earlier {call} of this step failed half way, so this rank's sum of gradients "
                "is torn. Let it exit: the others compute its share."
            )
        checked = len(self._open[1]) if weight is None else require_weight(weight)
        self._stopwatch.counts_tokens |= weight is not None
        return checked if self._open[1] else 0.0

    def begin(self, weight: float) -> None:
        """The open micro-batch's gradients follow, through `add`, and then `end`."""
        self._stopwatch.enter(self.replica.passes[1])
        proportion = weight / len(self.span.positions)
        early, late = (proportion, 1.0) if self.sink.weighs_loss else (1.0, proportion)
        self.loss_factor, self._factor = early * self.loss_scale, late / self.loss_scale
        self._is_torn = True  # until `end`
        self.pacer.gauge(self.replica.on_gpu)
        self.sink.begin(weight, None if self._queue else self._weight(weight))

    def add(self, name: str, values: Array, is_final: bool = True) -> None:
        """Unless it `is_final`, more may come for that name from this micro-batch."""
        self.sink.add(name, values, self._factor, self.part, is_final)

    def end(self, loss: float, weight: float) -> None:
        assert self._open is not None
        row = self.rows[self._open[0]]
        row[LOSS] += weight * loss if weight else 0.0  # A mean over nothing may well be NaN.
        row[WEIGHT] += weight
        if self.pacer.last_step_s is not None:
            row[SECONDS] += this_thread.platform.now() - self._began
        self._open, self._is_torn = None, False
        self.leave()
        self.sink.end()
        self._stopwatch.enter("other")

    def leave(self) -> None:
        """Undo what surrounds a micro-batch, such as autocast."""
        surroundings, self._surroundings = self._surroundings, None
        if surroundings is not None:
            surroundings.close()

    def back_off(self) -> bool:
        """Start again with smaller micro-batches than the open one, if there can be any."""
        if self._open is None or not self.pacer.back_off(self.cursor.step, self._open[1]):
            return False
        self.leave()
        self.sink.start_over()
        self.forget()
        return True

    def forget(self) -> None:
        """All that it has computed."""
        self._stopwatch.discard_work()
        self.replica.buffers.reset()
        self.rows, self._queue, self._open, self._is_torn = {}, deque(), None, False

    def _open_next(self) -> Any:
        """A rank that has no sample of a micro-batch must compute one, which has no weight."""
        self._began, (piece, whole) = this_thread.platform.now(), self._queue[0]
        own = self.sink.narrow(whole)
        self._stopwatch.enter("data")
        item = self.source.load(micro := MicroBatch(self.cursor.epoch, own or whole[:1]))
        self._stopwatch.enter(self.replica.passes[0])
        self._open, self.seed = (piece, own), self.source.sampling.seed_for("compute", micro)
        self._queue.popleft()
        self.replica.buffers.rewind()
        self._surroundings = contextlib.ExitStack()
        self._surroundings.enter_context(self.replica.computing(self.seed))
        self._surroundings.enter_context(self.sink.computing())
        return item

    def _weight(self, more: float = 0.0) -> float:
        return (more + sum(row[WEIGHT] for row in self.rows.values())) / len(self.span.positions)


def require_weight(weight: object) -> float:
    if not math.isfinite(checked := require_number("weight", weight, 0)):
        raise InvalidArgument(f"weight must be finite; got {weight!r}")
    return checked
