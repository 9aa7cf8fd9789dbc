"""A stretch of a flat parameter with its optimizer state: what ranks hold, hand over and save."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.layout import as_array
from actorcomm.training.sharded.transfers import Holding

# Of the optimizers that can be sharded, this state is for a whole parameter.
SCALARS = frozenset(("step", "mu_product", "eta", "mu"))

Allocate = Callable[[int, DType], Array]


class Piece(NamedTuple):
    """One that is a whole parameter may have that shape, and state of any kind."""

    start: int
    stop: int
    weights: Any
    moments: dict[str, Any]

    def cut(self, start: int, stop: int) -> "Piece":
        if (start, stop) == (self.start, self.stop):
            return self
        part = slice(start - self.start, stop - self.start)
        moments = {
            kind: each.reshape(-1)[part] if is_elementwise(kind, each) else each
            for kind, each in self.moments.items()
        }
        return Piece(start, stop, self.weights.reshape(-1)[part], moments)


Store = dict[str, list[Piece]]


def is_elementwise(kind: str, value: object) -> bool:
    return kind not in SCALARS and hasattr(value, "shape")


def holding_of(store: Mapping[str, Sequence[Piece]]) -> Holding:
    return {key: [piece[:2] for piece in pieces] for key, pieces in store.items()}


def pieces_of(state: Mapping[str, Any]) -> Store:
    """Of a learner's, whole."""
    params, moments = state["params"], state["moments"]
    return {n: [Piece(0, each.size, each, moments.get(n, {}))] for n, each in params.items()}


def join(fragments: Sequence[Piece], weights: Array, allocate: Allocate) -> Piece:
    """Neighbours, in order, copied into the flat `weights` and into new memory."""
    start, stop = fragments[0].start, fragments[-1].stop

    def fill(target: Array, parts: Sequence[Any]) -> Array:
        for piece, part in zip(fragments, parts, strict=True):
            values = sides.convert(as_array(part, "state")).reshape(-1)
            sides.copy(target[piece.start - start : piece.stop - start], values)
        return target

    moments = {}
    for kind, first in fragments[0].moments.items():
        if is_elementwise(kind, first):
            target = allocate(stop - start, as_array(first, kind).dtype)
            moments[kind] = like(first, fill(target, [each.moments[kind] for each in fragments]))
        else:
            moments[kind] = first.clone() if foreign.is_tensor(first) else first
    return Piece(start, stop, fill(weights, [each.weights for each in fragments]), moments)


def like(value: object, array: Array) -> Any:
    return foreign.as_tensor(array) if foreign.is_tensor(value) else array


def copy_to_host(value: Any) -> Any:
    """Of anything in a piece."""
    if isinstance(value, dict):
        return {key: copy_to_host(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(copy_to_host, value))
    if not hasattr(value, "shape"):
        return value
    array = as_array(value, "state")
    sides.copy(copy := sides.empty(array.shape, array.dtype, False), array)
    return like(value, copy)
