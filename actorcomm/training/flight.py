"""One attempt to reduce a step's gradients. Buckets leave in order, as soon as each is complete."""

from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.comm import reductions
from actorcomm.comm.operation import Operation
from actorcomm.compression.attempt import Tensor
from actorcomm.compression.codec import Codec
from actorcomm.compression.keys import Slot
from actorcomm.compression.norms import is_finite
from actorcomm.rank.communicator import Communicator
from actorcomm.training.feedback import Feedback
from actorcomm.training.gradients import Bucket, GradientSum
from actorcomm.training.recovery import sum_named
from actorcomm.training.script import Waits
from actorcomm.training.sink import Sink


class Flight(Sink):
    """All members start the same operations in the same order, however early each of them can.

    A member that has had to change a bucket after it left is *stale*, and all then try again.
    """

    def __init__(
        self,
        comm: Communicator,
        sums: GradientSum,
        buckets: list[Bucket],
        codec: Codec | None,
        feedback: Feedback,
    ) -> None:
        self._comm, self._sums, self._buckets = comm, sums, buckets
        self._codec, self._feedback = codec, feedback
        self._operations: list[Operation[Any]] = []
        self._slots: list[list[Slot]] = []  # of each bucket that has left through a codec
        self._weight: Array | None = None  # over all ranks, for each sample of the step
        self._ready: set[str] = set()
        self._gone: set[str] = set()
        self._left = 0  # buckets
        self._checked = 0  # names in the next one
        self._is_last = self.is_stale = False

    def begin(self, weight: float, whole_weight: float | None) -> None:
        self._is_last = whole_weight is not None
        if self._is_last and self._weight is None:
            self._weight = np.array([whole_weight])
            if self._codec is not None:
                self.sum(self._weight, "the weights of a step")

    def is_gone(self, name: str) -> bool:
        return name in self._gone

    def recycle(self, name: str, spare: Array) -> None:
        if self._is_last and not self.is_stale:
            self._sums.recycle(name, spare)

    def add(self, name: str, values: Array, factor: float, part: float, is_final: bool) -> None:
        self._sums.add(name, values, factor, part)
        if not (is_final and self._is_last):
            return
        self._ready.add(name)
        while self._left < len(self._buckets) and not self.is_stale:
            names = self._buckets[self._left].names
            while self._checked < len(names) and names[self._checked] in self._ready:
                self._checked += 1
            if self._checked < len(names):
                return
            self._launch()

    def end(self) -> None:
        """The rest leaves now, so that all ranks' next collectives come after the same ones."""
        while self._is_last and self._left < len(self._buckets):
            self._launch()

    def start_over(self) -> None:
        self.recall()
        self._sums.reset()

    def recall(self) -> None:
        """Take the sums back. It waits for the peers to send the same buckets."""
        for operation in self._operations:
            operation._block()
        self.is_stale |= bool(self._operations)
        self._ready, self._gone, self._checked = set(), set(), 0

    def sum(self, array: Array, what: str) -> None:
        """Add a small array's reduction, in place."""
        self._track(sum_named(self._comm._channel, array, what))

    def wait(self) -> Waits[None]:
        """They end in order, so to wait for the last one wakes this thread only once."""
        while self._operations and not self._operations[-1].done():
            yield self._operations[-1]

    def land(self) -> Waits[None]:
        """Wait for all that has been started, and then raise the first error."""
        yield from self.wait()
        for operation in self._operations:
            operation.wait()

    def commit_residuals(self, used: set[str], overflowed: bool) -> None:
        """After an overflow, only those change that a codec has tamed because of it."""
        for bucket, slots in zip(self._buckets, self._slots, strict=False):
            if not (overflowed and is_finite(self._sums.total_of(bucket))):
                self._feedback.commit(slot for slot in slots if slot.name in used)

    def _launch(self) -> None:
        comm, sums, bucket = self._comm, self._sums, self._buckets[self._left]
        self._left, self._checked = self._left + 1, 0
        self._gone.update(bucket.names)
        sums.seal(bucket.names)
        if self._codec is None:
            own, total = sums.own[bucket.stretch], sums.total_of(bucket)
            self._track(reductions.all_reduce(comm._channel, own, "sum", total, strict=True))
            return
        self._slots.append(slots := [*map(self._feedback.lend, bucket.names)])
        tensors = [Tensor(sums.own_by_name[slot.name], slot) for slot in slots]
        totals, weight = [sums.total_by_name[name] for name in bucket.names], self._weight
        assert weight is not None

        def scale() -> float:
            """Means are encoded, so that residuals mean the same whatever a step's weight."""
            return float(1 / weight[0]) if weight[0] else 0.0

        pending = comm._compressed.sum_into(self._codec, tensors, totals, scale)
        self._track(comm._channel.submit(pending))

    def _track(self, operation: Operation[Any]) -> None:
        operation._seen = True
        self._operations.append(operation)
