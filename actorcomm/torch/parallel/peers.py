"""Operations that need every rank of an axis, or of a plain communicator."""

from collections.abc import Callable
from typing import Any, TypeVar

from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument, MembershipChanged
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.parallel.mesh import Axis

T = TypeVar("T")


class Peers:
    def __init__(self, over: Axis | Communicator) -> None:
        if not isinstance(over, Axis | Communicator):
            raise InvalidArgument(
                f"over must be a communicator, or a mesh's axis such as mesh.tensor; got {over!r}"
            )
        self.axis = over if isinstance(over, Axis) else None
        self.group = over.group if isinstance(over, Axis) else over
        self.size, self.index = over.size, over.index
        self._ranks = self.group.members if self.axis is None else self.axis.ranks

    def run(self, start: Callable[[Communicator], Operation[T]], instead: Callable[[], T]) -> T:
        """A collective, which never ends well over fewer ranks."""
        if self._missing():
            refusal: Operation[T] = Operation("an exchange")
            refusal._finish(error=self.loss())
            return self._finish(refusal, instead)
        operation = start(self.group)
        result = self._finish(operation, instead)
        if 0 < len(operation.contributors) < self.size:
            # It has shrunk. This one cannot, so it fails the waits of all other groups too.
            alarm: Operation[Any] = self.group.all_to_all([None] * self.size)
            result = self._finish(alarm, instead)
        return result

    def loss(self) -> MembershipChanged:
        standing = self.group._engine.standing
        causes = {
            rank: f"{standing.causes.get(rank, 'has not joined')}, and its part needs a replacement"
            for rank in self._missing()
        }
        where = "" if self.axis is None else f" along the {self.axis.name} axis"
        return MembershipChanged(f"an exchange{where}", causes or standing.lost)

    def _missing(self) -> list[int]:
        """Of the whole replica, so that its other axes do not wait for ranks that gave up."""
        needed, members = self._ranks, self.group.members
        if self.axis is not None:
            mesh = self.axis._mesh
            first = mesh.replica * mesh._width
            needed, members = tuple(range(first, first + mesh._width)), mesh._comm.members
        return sorted(set(needed).difference(members))

    def _finish(self, operation: Operation[T], instead: Callable[[], T]) -> T:
        return operation.wait() if self.axis is None else self.axis._finish(operation, instead)
