"""An all-reduce of rows that are named by their indices, as an embedding's gradient is."""

import math
from typing import Any

import numpy as np

from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import (
    Array,
    DType,
    is_float,
    is_narrow_float,
    name_of,
    native,
    working_float,
)
from actorcomm.arrays.layout import as_array, kind_of
from actorcomm.comm import offers
from actorcomm.comm.exchanges import fit_text
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Steps
from actorcomm.errors import InvalidArgument, require_choice


def all_reduce_sparse(indices: Any, rows: Any, op: str) -> Pending:
    require_choice("op", op, ("sum", "mean"))
    places, given = as_array(indices, "indices"), as_array(rows, "values")
    dtype = native(given.dtype)
    if places.ndim != 1 or places.dtype.kind not in "iu":
        raise InvalidArgument(
            f"indices must be integers along one axis; got {places.dtype} {places.shape}"
        )
    if given.shape[:1] != places.shape or not is_float(dtype) or dtype.itemsize > 8:
        raise InvalidArgument(
            f"values must be floats of up to 64 bits, with a row for each of the {places.size} "
            f"indices; got {given.dtype} {given.shape}"
        )
    form = f"{name_of(places.dtype)} indices, {name_of(dtype)} rows of {given.shape[1:]}"
    signature, gpu = fit_text(f"all_reduce_sparse({form}, {op})"), sides.on_gpu(given)

    def procedure(party: Party) -> Steps:
        own = sides.convert(places, gpu=gpu), given
        if not is_narrow_float(dtype):  # Those would be rounded twice.
            own = _merged(*own, dtype, 1)
        gathered = yield from offers.tell(signature, own, party)
        every_index, every_row = (
            np.concatenate([sides.convert(part, gpu=gpu) for part in column])
            for column in zip(*gathered, strict=True)
        )
        union, sums = _merged(every_index, every_row, dtype, len(gathered) if op == "mean" else 1)
        union = sides.convert(union, gpu=sides.on_gpu(places))
        return _as_kind_of(indices, union), _as_kind_of(rows, sums)

    return Pending(Operation(signature), procedure)


@np.errstate(all="ignore")
def _merged(indices: Array, rows: Array, dtype: DType, divisor: int) -> tuple[Array, Array]:
    """Each index once and in rising order, with the sum of its rows in the order given."""
    wide = sides.convert(rows, working_float(dtype))
    order = np.argsort(indices, kind="stable")
    ranked = indices[order]
    is_edge = sides.empty((ranked.size + 1,), np.dtype(bool), sides.on_gpu(rows))
    is_edge.fill(True)
    is_edge[1:-1] = ranked[1:] != ranked[:-1]
    starts = np.flatnonzero(is_edge)
    sums = kernels.sum_runs(wide.reshape(len(wide), math.prod(wide.shape[1:])), order, starts)
    if divisor != 1:
        kernels.divide(sums, divisor)
    return ranked[starts[:-1]], sides.convert(sums.reshape(len(sums), *wide.shape[1:]), dtype)


def _as_kind_of(given: object, result: Array) -> Any:
    return result if (kind := kind_of(given)) is None else kind(result)
