"""Any pattern, as calls to a library. Where it cannot reduce, it moves bytes for our kernels."""

from collections.abc import Sequence
from itertools import accumulate

from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.schedules.pattern import Kind, Pattern, even_shares
from actorcomm.transports.library import Clique, Library


class Carrier:
    """Arrays are flat bytes on the library's side of the bus, and no target is a source."""

    def __init__(self, library: Library, clique: Clique, place: int, size: int) -> None:
        self._library, self._clique, self._place, self._size = library, clique, place, size

    def carry(self, pattern: Pattern, target: Array, sources: Sequence[Array]) -> None:
        match pattern.kind:
            case Kind.ALL_REDUCE:
                self._all_reduce(pattern, target, sources[0])
            case Kind.REDUCE_SCATTER:
                self._reduce_scatter(pattern, target, sources[0])
            case Kind.ALL_GATHER:
                self._all_gather(pattern, target, sources[0])
            case Kind.ALL_TO_ALL:
                self._all_to_all(_blocks(target, pattern.counts, pattern.starts), sources)

    def _all_reduce(self, pattern: Pattern, target: Array, source: Array) -> None:
        if (op := self._own_op(pattern)) is not None:
            self._clique.all_reduce(_typed(target, pattern), _typed(source, pattern), op)
            self._finish_mean(pattern, target)
            return
        counts = even_shares(pattern.nbytes, pattern.dtype.itemsize, self._size)
        shares = _blocks(target, counts)
        self._combine(pattern, shares[self._place], _blocks(source, counts))
        self._swap(shares, [shares[self._place]] * self._size)

    def _reduce_scatter(self, pattern: Pattern, target: Array, source: Array) -> None:
        op, is_even = self._own_op(pattern), len(set(pattern.counts)) == 1
        if op is not None and pattern.root is not None:
            own = _typed(target, pattern) if pattern.root == self._place else None
            self._clique.reduce(own, _typed(source, pattern), op, pattern.root)
        elif op is not None and is_even:
            self._clique.reduce_scatter(_typed(target, pattern), _typed(source, pattern), op)
        else:
            self._combine(pattern, target, _blocks(source, pattern.counts, pattern.starts))
            return
        self._finish_mean(pattern, target)

    def _all_gather(self, pattern: Pattern, target: Array, source: Array) -> None:
        blocks = _blocks(target, pattern.counts, pattern.starts)
        if (root := pattern.root) is not None:
            self._clique.broadcast(blocks[root], source if root == self._place else None, root)
        elif pattern.nbytes == self._size * min(pattern.counts):
            self._clique.all_gather(target, source)
        else:
            self._all_to_all(blocks, [source] * self._size)

    def _all_to_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        sides.copy(targets[self._place], sources[self._place])
        self._swap(targets, sources)

    def _swap(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """With all but this member."""
        others = [list(targets), list(sources)]
        for arrays in others:
            arrays[self._place] = sides.view(arrays[self._place], 0, (0,), BYTE)
        self._clique.all_to_all(*others)

    def _combine(self, pattern: Pattern, target: Array, blocks: Sequence[Array]) -> None:
        """Each member gets its block from all, and reduces them in the order of their places."""
        total = _typed(target, pattern)
        rows = sides.empty((self._size, total.size), pattern.dtype, self._library.on_gpu)
        self._all_to_all(_blocks(rows, [target.nbytes] * self._size), blocks)
        kernels.combine(total, rows, pattern.op)

    def _own_op(self, pattern: Pattern) -> str | None:
        """What to ask of the library, if it can reduce these."""
        op = "sum" if pattern.op == "mean" else pattern.op
        return op if self._library.reduces(pattern.dtype, op) else None

    def _finish_mean(self, pattern: Pattern, target: Array) -> None:
        if pattern.op == "mean":
            kernels.divide(_typed(target, pattern), self._size)


def _typed(block: Array, pattern: Pattern) -> Array:
    return sides.view(block, 0, (block.nbytes // pattern.dtype.itemsize,), pattern.dtype)


def _blocks(array: Array, counts: Sequence[int], starts: Sequence[int] = ()) -> list[Array]:
    places = zip(starts or accumulate(counts, initial=0), counts, strict=False)
    return [sides.view(array, start, (count,), BYTE) for start, count in places]
