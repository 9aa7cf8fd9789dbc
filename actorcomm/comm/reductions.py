"""The collectives that combine one array from each member."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import OPS, Array, DType, kernel_for, result_dtype
from actorcomm.arrays.layout import as_array, check_out, kind_of
from actorcomm.arrays.loops import address
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges
from actorcomm.comm.channel import Channel
from actorcomm.comm.collectives import check_member, outdated
from actorcomm.comm.exchanges import CACHED_PATTERNS, describe, fit_text, naming, pattern_of
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Reduction, Task
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.topology import check_algorithm
from actorcomm.transports.base import Exchange, Move


@lru_cache(CACHED_PATTERNS)
def reduction_of(op: str, dtype: DType, shape: tuple[int, ...], algorithm: str) -> Reduction:
    signature, result = _signed("all_reduce", op, dtype, shape, algorithm)
    pattern = Pattern(Kind.ALL_REDUCE, (math.prod(shape) * result.itemsize,), result, op, algorithm)
    return Reduction(signature, exchanges.header_of(signature), pattern, shape, result)


@lru_cache(CACHED_PATTERNS)
def _signed(
    name: str, op: str, dtype: DType, shape: tuple[int, ...], algorithm: str, more: str = ""
) -> tuple[str, DType]:
    kernel_for(op, dtype)
    check_algorithm(Kind.ALL_REDUCE if name == "all_reduce" else Kind.REDUCE_SCATTER, algorithm)
    signature = fit_text(f"{name}({describe(dtype, shape)}, {op}{more}{naming(algorithm)})")
    return signature, result_dtype(op, dtype)


def require_names(op: object, algorithm: object, kind: Kind) -> None:
    """Before they are used as keys."""
    require_choice("op", op, OPS)
    check_algorithm(kind, algorithm)


def all_reduce(
    channel: Channel, x: Any, op: str, out: Any, algorithm: str = "auto", strict: bool = False
) -> Operation[Any]:
    # The common cases come first and cost least: at 8 bytes, this function is most of the time.
    source = x if type(x) is np.ndarray else as_array(x, "x")
    if type(op) is not str or type(algorithm) is not str:
        require_names(op, algorithm, Kind.ALL_REDUCE)
    reduction = reduction_of(op, source.dtype, source.shape, algorithm)
    dtype, given = reduction.dtype, source
    if type(source) is not np.ndarray:
        return channel.start(_all_reduce_on_gpu(reduction, x, source, out, strict))
    if source.dtype is not dtype or not source.flags.carray:
        source = sides.convert(source, dtype)
    elif out is source:
        return channel.all_reduce(reduction, source, source, None, strict)
    if out is None:
        return channel.all_reduce(
            reduction, source, None, None if given is x else kind_of(x), strict
        )
    target, finish = out, None
    is_plain = type(out) is np.ndarray and out.dtype is dtype and out.flags.carray
    if not is_plain or out.shape != reduction.shape:
        target, finish = check_out(out, given, dtype), lambda _: out
        if not (target.flags.carray and target.dtype == dtype):
            # A dense copy of the input is ours, so it can take the result on its way to `out`.
            scratch = None if np.may_share_memory(source, given) else source
            return channel.all_reduce(
                reduction, source, scratch, partial(_fill, out, target), strict
            )
    has_view = source.base is not None or target.base is not None
    if has_view and 0 < abs(address(source) - address(target)) < source.nbytes:
        source = source.copy()
    return channel.all_reduce(reduction, source, target, finish, strict)


def _all_reduce_on_gpu(
    reduction: Reduction, x: object, given: Array, out: object, strict: bool
) -> Task:
    """Always out of place, since an abort leaves garbage in the target."""
    signature, dtype = reduction.signature, reduction.dtype
    finish = kind_of(x) if out is None else partial(_fill, out, check_out(out, given, dtype))
    source = sides.convert(given, dtype)

    def begin(party: Party) -> Exchange:
        target = sides.empty(source.shape, dtype, True)
        return exchanges.fixed(party, signature, Move(reduction.pattern, target, (source,), finish))

    return Task(signature, begin, None if strict else ())


def _fill(out: object, view: Array, result: Array) -> object:
    sides.copy(view, result)
    return out


def _prepared(name: str, x: Any, op: str, algorithm: str, more: str = "") -> tuple[str, Array]:
    source = x if type(x) is np.ndarray else as_array(x, "x")
    if type(op) is not str or type(algorithm) is not str:
        require_names(op, algorithm, Kind.REDUCE_SCATTER)
    signature, dtype = _signed(name, op, source.dtype, source.shape, algorithm, more)
    is_ready = type(source) is np.ndarray and source.dtype is dtype and source.flags.carray
    return signature, source if is_ready else sides.convert(source, dtype)


def reduce(x: Any, root: object, op: str, algorithm: str, members: tuple[int, ...]) -> Task:
    taker = check_member("root", root, members)
    signature, source = _prepared("reduce", x, op, algorithm, f", root={taker}")

    def begin(party: Party) -> Exchange:
        if taker not in party.ranks:
            return outdated("reduce", party)
        counts = tuple([source.nbytes * (rank == taker) for rank in party.ranks])
        pattern = pattern_of(Kind.REDUCE_SCATTER, counts, source.dtype, op, algorithm)
        if party.ranks[party.place] == taker:
            target = party.pool.empty_beside(source, source.shape, source.dtype)
            move = Move(pattern, target, (source,), kind_of(x))
        else:
            move = Move(pattern, NO_DATA, (source,), lambda _: None)
        return exchanges.fixed(party, signature, move)

    return Task(signature, begin, (taker,))


def reduce_scatter(x: Any, op: str, algorithm: str) -> Task:
    signature, source = _prepared("reduce_scatter", x, op, algorithm)
    _require_axis(source.shape)
    finish = None if source is x else kind_of(x)

    def begin(party: Party) -> Exchange:
        size, dtype = len(party.ranks), source.dtype
        pattern, shapes = row_shares(source.shape, dtype, op, algorithm, size)
        target = party.pool.empty_beside(source, shapes[party.place], dtype)
        return exchanges.fixed(party, signature, Move(pattern, target, (source,), finish))

    return Task(signature, begin, None)


@lru_cache(CACHED_PATTERNS)
def row_shares(
    shape: tuple[int, ...], dtype: DType, op: str, algorithm: str, size: int
) -> tuple[Pattern, list[tuple[int, ...]]]:
    """As `numpy.array_split` makes them."""
    _require_axis(shape)
    rows, extra = divmod(shape[0], size)
    shapes = [(rows + (place < extra), *shape[1:]) for place in range(size)]
    counts = tuple(math.prod(share) * dtype.itemsize for share in shapes)
    return Pattern(Kind.REDUCE_SCATTER, counts, dtype, op, algorithm), shapes


def _require_axis(shape: tuple[int, ...]) -> None:
    if not shape:
        raise InvalidArgument("x needs an axis to be split along; give it one with reshape(1)")
