"""One attempt at a step on a mesh: gradients are summed among the ranks that share them."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from actorcomm.arrays import kernels
from actorcomm.arrays.dtypes import Array
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.parallel.mesh import Mesh
from actorcomm.training.feedback import Feedback
from actorcomm.training.flight import Flight
from actorcomm.training.gradients import GradientSum
from actorcomm.training.replica import Buffers
from actorcomm.training.script import Waits
from actorcomm.training.sharded.scheme import Pass, Totals
from actorcomm.training.streams import alone_on_the_gpu
from actorcomm.training.tally import Tally
from actorcomm.training.touched import Touched, agree


class Circle(NamedTuple):
    """Parameters, and the ranks that have them."""

    group: Communicator
    sums: GradientSum

    def agree(self, buffers: Buffers) -> Waits[Touched]:
        tally = Tally({}, list(self.sums.params), buffers.names)
        return agree(self.group, tally, self.sums.used, buffers)


class MeshPass(Pass):
    """The circles are those of the ordinary parameters, and of the experts'.

    A rank of an incomplete replica adds zeros, and so stays up to date for its replacement.
    """

    def __init__(
        self,
        mesh: Mesh,
        buffers: Buffers,
        circles: Sequence[Circle],
        counted: Collection[str],
        bucket_bytes: int,
        loss_scale: float,
    ) -> None:
        self._mesh, self._buffers, self._circles, self._counted = mesh, buffers, circles, counted
        self._loss_scale, self.weighs_loss = loss_scale, mesh.expert.size > 1
        self._flights = [
            Flight(group, sums, sums.buckets(bucket_bytes), None, Feedback())
            for group, sums in circles
        ]
        for _, sums in circles:
            sums.reset()

    def narrow(self, micro_batch: range) -> range:
        axis, size = self._mesh.expert, len(micro_batch)
        start, stop = (-(-size * index // axis.size) for index in (axis.index, axis.index + 1))
        return micro_batch[start:stop]

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with self._mesh._guarding(self._loss_scale):
            try:
                yield
            finally:
                self.is_void |= self._mesh._is_void

    def begin(self, weight: float, whole_weight: float | None) -> None:
        self._mesh._is_weightless = self._mesh._is_guarded and not weight
        for flight in self._flights:
            flight.begin(weight, whole_weight)

    def add(self, name: str, values: Array, factor: float, part: float, is_final: bool) -> None:
        is_experts = name in self._circles[1].sums.params
        if is_experts or not self._mesh._is_weightless:
            self._flights[is_experts].add(name, values, factor, part, is_final)

    def end(self) -> None:
        for flight in self._flights:
            flight.end()

    def is_gone(self, name: str) -> bool:
        return any(flight.is_gone(name) for flight in self._flights)

    def recall(self) -> None:
        for flight in self._flights:
            flight.recall()

    def start_over(self) -> None:
        self.is_void = True

    def finish(self) -> Waits[None]:
        yield from ()

    def reduce(self) -> Waits[Totals]:
        for flight in self._flights:  # Nothing may be pending in a group at the next sync.
            yield from flight.wait()
        for flight in self._flights:
            yield from flight.land()
        self.is_void |= any(flight.is_stale for flight in self._flights)
        ordinary, experts = self._circles
        touched = yield from ordinary.agree(self._buffers)
        gradients = {name: ordinary.sums.total_by_name[name] for name in touched.used}
        if experts.sums.params:
            used = (yield from experts.agree(Buffers())).used
            gradients |= {name: experts.sums.total_by_name[name] for name in used}
        counted = [total for name, total in gradients.items() if name in self._counted]
        with alone_on_the_gpu():
            squares = kernels.sum_of_squares(counted) if counted else 0.0
        return Totals(gradients, squares, touched)
