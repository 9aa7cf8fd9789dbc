"""Where each rank stands among the stages, experts and tensor shards, and who its peers are."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument, MembershipChanged, require_count
from actorcomm.rank.communicator import Communicator
from actorcomm.training.engine import check_comm

T = TypeVar("T")


class Axis:
    """The `ranks` that differ from this one in one coordinate only, and their `group`."""

    def __init__(self, mesh: "Mesh", name: str, ranks: Sequence[int]) -> None:
        self.name, self.ranks, self._mesh = name, tuple(ranks), mesh
        self.size, self.index = len(self.ranks), self.ranks.index(mesh._comm.rank)
        # Not comm.group(), which refuses the ranks of a replica that has yet to join in full.
        comm = mesh._comm
        self.group = Communicator(comm._tree, (comm._engine.open_group(self.ranks), comm._custody))

    def __repr__(self) -> str:
        return f"<Axis {self.name}: {self.index} of {self.size}>"

    def __deepcopy__(self, memo: object) -> "Axis":
        return self  # A copy of a model, as for an average, has the same peers.

    def _finish(self, operation: Operation[T], instead: Callable[[], T]) -> T:
        """Wait for an operation of the `group`.

        A loss must not raise inside a trainer's loop. There the pass goes on with what is given
        `instead`, is marked as void, and is taken again.
        """
        try:
            return operation.wait()
        except MembershipChanged:
            if not self._mesh._is_guarded:
                raise
            self._mesh._is_void = True
            return instead()


class Mesh:
    """Each `pipeline * expert * tensor` ranks in a row hold one whole model, a *replica*.

    The tensor coordinate changes fastest. Ranks keep their numbers, so a replacement stands where
    its predecessor did. `data` may name the number of replicas that the job must start with.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        data: int | None = None,
        pipeline: int = 1,
        expert: int = 1,
        tensor: int = 1,
    ) -> None:
        check_comm(comm)
        sizes = {"pipeline": pipeline, "expert": expert, "tensor": tensor}
        pipeline, expert, tensor = (require_count(*each, 1) for each in sizes.items())
        self._comm, self._width = comm, pipeline * expert * tensor
        wanted = None if data is None else require_count("data", data, 1) * self._width
        is_whole = comm.size % self._width == 0 and wanted in (None, comm.size)
        is_founding = not comm.joined_late and comm._engine.standing.synced_view <= 1
        if is_founding and not is_whole:
            needed = f"a multiple of {self._width}" if wanted is None else wanted
            raise InvalidArgument(
                f"this mesh needs {needed} ranks, and the job has {comm.size}; "
                f"start it with `actorcomm run -n {wanted or self._width}`"
            )
        self.replica = comm.rank // self._width
        self.pipeline = self._axis("pipeline", pipeline, expert * tensor)
        self.expert = self._axis("expert", expert, tensor)
        self.tensor = self._axis("tensor", tensor, 1)
        self._is_guarded = self._is_void = False
        self._loss_scale = 1.0  # of the trainer's step, for a backward that runs ahead of its own
        self._is_weightless = False  # This rank's loss does not count, and may well be NaN.

    def __repr__(self) -> str:
        axes = (self.pipeline, self.expert, self.tensor)
        return f"Mesh({', '.join(f'{axis.name}={axis.size}' for axis in axes)})"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    @property
    def data_ranks(self) -> tuple[int, ...]:
        """The members that hold the same part of the model as this rank, as of the last `sync`."""
        place = self._comm.rank % self._width
        return tuple(rank for rank in self._comm.members if rank % self._width == place)

    @contextlib.contextmanager
    def _guarding(self, loss_scale: float = 1.0) -> Iterator[None]:
        self._is_guarded, self._is_void, self._loss_scale = True, False, loss_scale
        try:
            yield
        finally:
            self._is_guarded, self._is_weightless, self._loss_scale = False, False, 1.0

    def _axis(self, name: str, size: int, stride: int) -> Axis:
        rank = self._comm.rank
        first = rank - rank // stride % size * stride
        return Axis(self, name, range(first, first + size * stride, stride))


def check_mesh(mesh: Any) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise InvalidArgument(f"mesh must be a Mesh(comm, ...); got {mesh!r}")
    return mesh
