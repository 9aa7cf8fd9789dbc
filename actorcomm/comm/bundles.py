"""All-reduces that take more than one exchange: of lists and dicts, and with weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import (
    Array,
    DType,
    by_name,
    is_narrow_float,
    kernel_for,
    result_dtype,
)
from actorcomm.arrays.layout import as_array, check_out, kind_of
from actorcomm.arrays.values import MAX_DEPTH
from actorcomm.comm import exchanges
from actorcomm.comm.exchanges import describe, fit_text, naming
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Raised, Steps, Summand
from actorcomm.comm.reductions import reduction_of, require_names
from actorcomm.errors import InvalidArgument, require_number
from actorcomm.schedules.pattern import Kind

CONTAINERS = (list, tuple, dict)


class Leaf(NamedTuple):
    path: str
    array: Array
    dtype: DType  # of its result
    deliver: Callable[[Array], Any]


class Bundle:
    """The arrays in a value, in an order that does not depend on how its dicts were filled."""

    def __init__(self, x: object, op: str, out: object = None) -> None:
        self.leaves: list[Leaf] = []
        self._op, self._out = op, out
        self.description, self._rebuild = self._walk(x, out, "", 0)

    def deliver(self, results: Sequence[Array]) -> Any:
        """Takes an array of each leaf's size."""
        pairs = zip(self.leaves, results, strict=True)
        value = self._rebuild(leaf.deliver(each.reshape(leaf.array.shape)) for leaf, each in pairs)
        return value if self._out is None else self._out

    def _walk(
        self, x: Any, out: Any, path: str, depth: int
    ) -> tuple[str, Callable[[Iterator[Any]], Any]]:
        if not isinstance(x, CONTAINERS):
            self.leaves.append(leaf := self._leaf(x, out, path))
            return describe(leaf.array.dtype, leaf.array.shape), next
        if depth >= MAX_DEPTH:
            raise InvalidArgument(f"x is nested more than {MAX_DEPTH} deep, or in a cycle")
        keys = sorted(x, key=repr) if isinstance(x, dict) else range(len(x))
        if self._out is not None and not _has_keys(out, x):
            raise InvalidArgument(f"out{path} must have the same length or keys as x{path}")
        texts, makers = [], {}
        for key in keys:
            within = None if out is None else out[key]
            text, makers[key] = self._walk(x[key], within, f"{path}[{key!r}]", depth + 1)
            texts.append(f"{key!r}: {text}" if isinstance(x, dict) else text)
        order = list(x) if isinstance(x, dict) else None

        def rebuild(results: Iterator[Any]) -> Any:
            made = {key: make(results) for key, make in makers.items()}
            if order is not None:
                return {key: made[key] for key in order}
            return (list if isinstance(x, list) else tuple)(made.values())

        return ("{%s}" if isinstance(x, dict) else "[%s]") % ", ".join(texts), rebuild

    def _leaf(self, x: object, out: object, path: str) -> Leaf:
        array = as_array(x, f"x{path}")
        kernel_for(self._op, array.dtype)
        dtype = result_dtype(self._op, array.dtype)
        if self._out is None:
            kind, on_gpu = kind_of(x) or (lambda result: result), sides.on_gpu(array)
            return Leaf(path, array, dtype, lambda total: kind(sides.convert(total, dtype, on_gpu)))
        view = check_out(out, array, dtype, f"out{path}")
        return Leaf(path, array, dtype, partial(sides.copy, view))


def _has_keys(out: Any, x: Any) -> bool:
    if isinstance(x, dict):
        return isinstance(out, dict) and out.keys() == x.keys()
    return isinstance(out, list | tuple) and len(out) == len(x)


def check_weight(weight: object, op: str) -> float | None:
    if weight is None:
        return None
    if op != "mean":
        raise InvalidArgument(f'weight goes with op="mean"; got op={op!r}')
    if not math.isfinite(number := require_number("weight", weight, 0)):
        raise InvalidArgument(f"weight must be finite; got {weight!r}")
    return number


def share_of(weight: float, signature: str, party: Party) -> Steps:
    """Returns this member's part of all the weight."""

    def finish(total: Array) -> float | Raised:
        if 0 < total < math.inf:
            return float(weight / total)
        why = f"the weights add up to {total:g}, so there is no mean. Nothing was changed."
        return Raised(InvalidArgument(why))

    reduction = reduction_of("sum", by_name("float64"), (), "auto")
    move = exchanges.move_of(party, Summand(reduction, np.array(weight), None, finish))
    return (yield exchanges.fixed(party, signature, move))


def all_reduce(x: object, op: str, out: object, algorithm: str, weight: object) -> Pending:
    require_names(op, algorithm, Kind.ALL_REDUCE)
    bundle, checked = Bundle(x, op, out), check_weight(weight, op)
    how = op if checked is None else "weighted mean"
    signature = fit_text(f"all_reduce({bundle.description}, {how}{naming(algorithm)})")

    def procedure(party: Party) -> Steps:
        share = None if checked is None else (yield from share_of(checked, signature, party))
        return (yield from reduce_bundle(bundle, op, algorithm, share, signature, party))

    return Pending(Operation(signature), procedure)


def reduce_bundle(
    bundle: Bundle, op: str, algorithm: str, share: float | None, signature: str, party: Party
) -> Steps:
    """One exchange for each dtype. No result is delivered until the last has committed."""
    by_dtype: dict[DType, list[int]] = defaultdict(list)
    for number, leaf in enumerate(bundle.leaves):
        is_scaled_narrow = share is not None and is_narrow_float(leaf.dtype)
        by_dtype[by_name("float32") if is_scaled_narrow else leaf.dtype].append(number)
    if not by_dtype:
        yield exchanges.fixed(party, signature, exchanges.nothing_but(None))
    results: dict[int, Array] = {}
    for dtype, numbers in by_dtype.items():
        arrays = [bundle.leaves[number].array for number in numbers]
        edges = list(accumulate((array.size for array in arrays), initial=0))
        beside = next(filter(sides.on_gpu, arrays), arrays[0])
        flat = party.pool.empty_beside(beside, (edges[-1],), dtype)
        for array, (start, stop) in zip(arrays, pairwise(edges), strict=True):
            sides.copy(flat[start:stop].reshape(array.shape), array)
        if share is not None:
            _scale(flat, share)
        reduction = reduction_of(op if share is None else "sum", dtype, flat.shape, algorithm)
        move = exchanges.move_of(party, Summand(reduction, flat, None, None))
        total = yield exchanges.fixed(party, signature, move)
        for number, (start, stop) in zip(numbers, pairwise(edges), strict=True):
            results[number] = total[start:stop]
    return bundle.deliver([results[number] for number in range(len(results))])


@np.errstate(all="ignore")
def _scale(flat: Array, share: float) -> None:
    if share:
        flat *= share
    else:
        flat.fill(0)  # A mean over nothing may well be NaN, and must not count.
