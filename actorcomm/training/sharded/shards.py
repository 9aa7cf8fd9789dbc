"""The pieces that this rank holds under ZeRO, and their update."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array
from actorcomm.optim.learner import Learner, Stretch
from actorcomm.training.memory import Churn
from actorcomm.training.sharded.pieces import Piece, Store, is_elementwise, join, like
from actorcomm.training.sharded.transfers import Bounds
from actorcomm.training.sharded.vaults import Vault

CHUNK_VALUES = 1 << 22  # that are updated at a time, while the next are read from a file


class Elementwise(Learner, Protocol):
    """A learner whose update of each value needs nothing but that value's own state."""

    def apply(self, stretches: Sequence[Stretch], scale: float) -> None: ...

    def advance(self) -> None: ...


def label_of(name: str, start: int) -> str:
    return f"{name}:{start}"


class Shards:
    """A `Learner`, whose gradients go by `label_of` a piece. Its export has only the settings.

    If the rank has the `whole` parameters, a piece's weights lie within those where they can.
    """

    def __init__(
        self, inner: Elementwise, vault: Vault, whole: Mapping[str, Array] | None, churn: Churn
    ) -> None:
        self.store: Store = {}
        self._churn = churn
        self._inner, self.vault, self._whole = inner, vault, whole

    def piece(self, name: str, start: int) -> Piece:
        return next(each for each in self.store[name] if each.start == start)

    def put(self, name: str, stretches: Sequence[Bounds], fragments: Sequence[Piece]) -> None:
        """In place of what it has of that parameter."""
        pieces = []
        for start, stop in stretches:
            own = [each for each in fragments if start <= each.start < stop]
            pieces.append(join(own, self._room_for(name, start, stop, own[0]), self.vault.empty))
        self.store[name] = pieces
        self.vault.release(_arrays(pieces), are_changed=True)

    def update(self, gradients: Mapping[str, Array], scale: float) -> None:
        chunks = [*self._chunks(gradients), []]
        for chunk, following in itertools.pairwise(chunks):
            self.vault.prefetch(_arrays(following))
            known = [set(each.moments) for each in chunk]
            self._inner.apply(chunk, scale)
            for stretch, kinds in zip(chunk, known, strict=True) if self.vault.is_away else ():
                self._move_in(stretch.moments, stretch.moments.keys() - kinds)
            self.vault.release(_arrays(chunk), are_changed=True)
            self._churn.count(sum(each.gradient.nbytes for each in chunk))  # its temporaries
        self._inner.advance()

    def export(self) -> dict[str, Any]:
        return self._inner.export() | {"params": {}, "moments": {}}

    def load(self, state: Mapping[str, Any]) -> None:
        self._inner.load({"params": {}, "moments": {}, "settings": state["settings"]})

    def _room_for(self, name: str, start: int, stop: int, sample: Piece) -> Array:
        whole = None if self._whole is None else self._whole[name]
        is_dense = whole is not None and sides.is_dense(whole, whole.dtype)
        if whole is not None and is_dense and sides.on_gpu(whole) == self.vault.on_gpu:
            return whole.reshape(-1)[start:stop]
        return self.vault.empty(stop - start, sample.weights.dtype)

    def _chunks(self, gradients: Mapping[str, Array]) -> Iterator[list[Stretch]]:
        chunk, size = list[Stretch](), 0
        for label, gradient in gradients.items():
            name, _, start = label.rpartition(":")
            piece = self.piece(name, int(start))
            chunk.append(Stretch(name, piece.weights, gradient, piece.moments))
            if (size := size + gradient.size) >= CHUNK_VALUES:
                yield chunk
                chunk, size = [], 0
        yield from [chunk] if chunk else []

    def _move_in(self, moments: dict[str, Any], kinds: Iterable[str]) -> None:
        for kind in kinds:
            if is_elementwise(kind, made := moments[kind]):
                array = as_array(made, kind)
                sides.copy(kept := self.vault.empty(array.size, array.dtype), array)
                moments[kind] = like(made, kept)


def _arrays(pieces: Iterable[Piece | Stretch]) -> Iterator[Array]:
    for piece in pieces:
        yield piece.weights
        yield from (as_array(v, k) for k, v in piece.moments.items() if is_elementwise(k, v))
