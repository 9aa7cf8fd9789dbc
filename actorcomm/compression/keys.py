"""What the `key`s of one communicator's compressed all-reduces stand for."""

from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import Array
from actorcomm.comm.bundles import Leaf
from actorcomm.comm.exchanges import describe
from actorcomm.comm.operation import Operation
from actorcomm.compression.actor import Feedback
from actorcomm.errors import InvalidArgument


class Residual(NamedTuple):
    """One rank's for one tensor, as a checkpoint holds it."""

    key: str | int
    path: str  # of the tensor in its list or dict
    tensor: str  # its type and shape
    is_averaged: bool  # whether the sum over the members is divided by their number
    values: Array


class Keys:
    """`residuals` is the supervisor's store, whose arrays are replaced and never changed."""

    def __init__(self, residuals: MutableMapping[Hashable, Array]) -> None:
        self._residuals = residuals
        self._feedback: dict[tuple[Any, str, str], Feedback] = {}
        self._committed: dict[tuple[Any, str], tuple[str, bool]] = {}
        self._users: set[Operation[Any]] = set()

    @property
    def is_in_use(self) -> bool:
        return not all(operation.done() for operation in list(self._users))

    def feedback_for(self, key: object, leaf: Leaf) -> Feedback:
        if not isinstance(key, str | int):
            raise InvalidArgument(f"key must be a string or an int; got {key!r}")
        tensor = describe(leaf.dtype, leaf.array.shape)
        if (held := self._committed.get((key, leaf.path), (tensor,))[0]) != tensor:
            raise InvalidArgument(
                f"key {key!r} holds the error feedback of a {held} tensor, and "
                f"this one is {tensor}; give each tensor a key of its own"
            )
        return self._feedback.setdefault((key, leaf.path, tensor), Feedback(tensor))

    def lend_to(self, operation: Operation[Any]) -> None:
        self._users.add(operation)
        operation._on_done(lambda: self._users.discard(operation))

    def commit(self, key: object, leaf: Leaf, is_averaged: bool) -> None:
        self._committed[key, leaf.path] = describe(leaf.dtype, leaf.array.shape), is_averaged

    def export(self) -> list[Residual]:
        return [
            Residual(key, path, tensor, is_averaged, values)
            for (key, path), (tensor, is_averaged) in list(self._committed.items())
            if (values := self._residuals.get(self._feedback[key, path, tensor])) is not None
        ]

    def restore(self, residuals: Iterable[Residual]) -> None:
        for key, path, tensor, is_averaged, values in residuals:
            self._feedback[key, path, tensor] = feedback = Feedback(tensor)
            self._committed[key, path], self._residuals[feedback] = (tensor, is_averaged), values


def merge(residuals: Iterable[Residual], growth: float) -> list[Residual]:
    """Add up several ranks', for a job with `growth` times the members, so that as much is owed."""
    merged: dict[object, Residual] = {}
    for each in residuals:
        values = each.values * growth if each.is_averaged and growth != 1 else each.values
        if (other := merged.get(name := (each.key, each.path, each.tensor))) is not None:
            values = other.values + values
        merged[name] = each._replace(values=values)
    return list(merged.values())
