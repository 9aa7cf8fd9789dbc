"""What tensors keep from one compressed all-reduce to the next, and the `key`s that name it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from actorcomm.arrays.dtypes import Array
from actorcomm.comm.bundles import Leaf
from actorcomm.comm.exchanges import describe
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument

Key = str | int | None


class Memory(NamedTuple):
    """Its arrays are never changed. All but the residual is *history*, which members share."""

    residual: Array | None = None
    calls: int = 0
    start: Array | None = None
    view: int | None = None  # in which the members last made sure of that


class Slot(msgspec.Struct, eq=False):
    """Where a tensor's memory is kept. Only the compressor replaces that, as a call commits."""

    name: str  # the same on all members
    is_private: bool = True  # Calls without a key share a slot, which only counts them.
    memory: Memory = msgspec.field(default_factory=Memory)


class Residual(NamedTuple):
    """One rank's memory of one tensor, as a checkpoint holds it."""

    key: Key
    path: str  # of the tensor in its list or dict
    tensor: str  # its type and shape
    is_averaged: bool  # whether the sum over the members is divided by their number
    values: Array | None
    calls: int = 0
    start: Array | None = None


class Keys:
    """Of one communicator."""

    def __init__(self) -> None:
        self._slots: dict[tuple[Key, str, str], Slot] = {}
        self._committed: dict[tuple[Key, str], tuple[str, bool]] = {(None, ""): ("", False)}
        self._users: set[Operation[Any]] = set()

    @property
    def is_in_use(self) -> bool:
        return not all(operation.done() for operation in list(self._users))

    def slot_for(self, key: Key, leaf: Leaf) -> Slot:
        if key is None:
            return self._slot(None, "", "")
        tensor = describe(leaf.dtype, leaf.array.shape)
        if (held := self._committed.get((key, leaf.path), (tensor,))[0]) != tensor:
            raise InvalidArgument(
                f"key {key!r} holds the error feedback of a {held} tensor, and "
                f"this one is {tensor}; give each tensor a key of its own"
            )
        return self._slot(key, leaf.path, tensor)

    def lend_to(self, operation: Operation[Any]) -> None:
        self._users.add(operation)
        operation._on_done(lambda: self._users.discard(operation))

    def commit(self, key: Key, leaf: Leaf, is_averaged: bool) -> None:
        self._committed[key, leaf.path] = describe(leaf.dtype, leaf.array.shape), is_averaged

    def export(self) -> list[Residual]:
        return [
            Residual(key, path, tensor, is_averaged, memory.residual, memory.calls, memory.start)
            for (key, path), (tensor, is_averaged) in list(self._committed.items())
            if (memory := self._slot(key, path, tensor).memory).calls or memory.residual is not None
        ]

    def restore(self, residuals: Iterable[Residual]) -> None:
        for key, path, tensor, is_averaged, values, calls, start in residuals:
            self._slot(key, path, tensor).memory = Memory(values, calls, start)
            self._committed[key, path] = tensor, is_averaged

    def _slot(self, key: Key, path: str, tensor: str) -> Slot:
        return self._slots.setdefault((key, path, tensor), Slot(f"{key!r}{path}", key is not None))


def check_key(key: object) -> Key:
    if key is None or isinstance(key, str | int):
        return key
    raise InvalidArgument(f"key must be a string or an int; got {key!r}")


def merge(residuals: Iterable[Residual], growth: float) -> list[Residual]:
    """Add up several ranks', for a job with `growth` times the members, so that as much is owed."""
    merged: dict[object, Residual] = {}
    for each in residuals:
        other = merged.get(name := (each.key, each.path, each.tensor))
        values = each.values
        if values is not None and each.is_averaged and growth != 1:
            values = values * growth
        if other is not None and other.values is not None:
            values = other.values if values is None else other.values + values
        best_informed = each if other is None or each.calls > other.calls else other
        merged[name] = best_informed._replace(values=values)
    return list(merged.values())
