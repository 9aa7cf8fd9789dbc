"""The collectives: each checks its arguments, and gives the engine its exchanges."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actorcomm.arrays import values
from actorcomm.arrays.dtypes import OPS, Array, DType, kernel_for, name_of, native, result_dtype
from actorcomm.arrays.layout import as_array, check_out, dense
from actorcomm.comm.engine import Engine
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Pending, Raised, Steps, mismatch
from actorcomm.errors import InvalidArgument, require_choice, require_count
from actorcomm.protocol.messages import View
from actorcomm.transports.base import Pattern, Publish, fit_text

CACHED_PATTERNS = 4096
NOTHING: Array = np.empty(0, np.uint8)


def describe(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{name_of(dtype)} {shape}"


@lru_cache(CACHED_PATTERNS)
def _reduction(op: str, dtype: DType, shape: tuple[int, ...]) -> Pattern:
    kernel, result = kernel_for(op, dtype), result_dtype(op, dtype)
    signature = fit_text(f"all_reduce({describe(dtype, shape)}, {op})")
    return Pattern(signature, shape, result, math.prod(shape) * result.itemsize, kernel)


@lru_cache(CACHED_PATTERNS)
def _stacking(dtype: DType, shape: tuple[int, ...]) -> Pattern:
    signature = fit_text(f"all_gather({describe(dtype, shape)})")
    return Pattern(signature, shape, native(dtype), math.prod(shape) * dtype.itemsize, None)


@lru_cache(CACHED_PATTERNS)
def meeting(signature: str, note: str = "") -> Pattern:
    """An exchange of nothing but headers."""
    return Pattern(
        fit_text(signature), (0,), NOTHING.dtype, 0, kernel_for("max", NOTHING.dtype), note
    )


def all_reduce(engine: Engine, x: Any, op: str, out: Any, strict: bool = False) -> Operation[Any]:
    # The common cases come first and cost least: at 8 bytes, this function is most of the time.
    source = x if type(x) is np.ndarray else as_array(x, "x")
    if type(op) is not str:
        require_choice("op", op, OPS)
    pattern = _reduction(op, source.dtype, source.shape)
    dtype = pattern.dtype
    if source.dtype is not dtype or not source.flags.carray:
        source = dense(source, dtype)
    elif out is source:
        return engine.combine(pattern, source, source, None, strict)
    if out is None:
        finish = None if isinstance(x, np.ndarray) else partial(as_scalar_like, x)
        return engine.combine(pattern, source, None, finish, strict)
    is_plain = type(out) is np.ndarray and out.dtype is dtype and out.flags.carray
    if not is_plain or out.shape != pattern.shape:
        check_out(out, pattern.shape, dtype)
    if not is_plain and not (out.flags.carray and out.dtype == dtype):
        # A dense copy of the input is ours, so it can take the result on its way to `out`.
        scratch = None if np.may_share_memory(source, x) else source
        return engine.combine(pattern, source, scratch, partial(copy_into, out), strict)
    has_view = source.base is not None or out.base is not None
    if has_view and np.may_share_memory(source, out) and source.ctypes.data != out.ctypes.data:
        source = source.copy()
    return engine.combine(pattern, source, out, None, strict)


def as_scalar_like(x: object, result: Array) -> Any:
    return result[()] if isinstance(x, np.generic) else result.item()


def copy_into(out: Array, result: Array) -> Array:
    np.copyto(out, result, casting="unsafe")
    return out


def all_gather(engine: Engine, x: object) -> Operation[Array]:
    source = dense(as_array(x, "x"))
    return engine.combine(_stacking(source.dtype, source.shape), source, None)


def barrier(engine: Engine) -> Operation[None]:
    return engine.combine(meeting("barrier()"), NOTHING, NOTHING, lambda _: None)


def broadcast(engine: Engine, x: object, root: object) -> Operation[Any]:
    ranks = tuple(member.rank for member in engine.members)
    source = require_count("root", root, 0)
    if source not in ranks:
        raise _no_member(source, ranks)
    is_root = source == engine.member.rank
    parts = values.pack(x, "x") if is_root else ()
    if isinstance(x, np.ndarray):
        offered = fit_text(describe(x.dtype, x.shape))
    else:
        offered = "" if x is None and not is_root else "a plain value"
    signature = f"broadcast(root={source})"

    def procedure(view: View) -> Steps:
        outcome = yield Publish(signature, parts, offered)
        if source not in view.ranks:  # A sync that was ahead in the queue has dropped it.
            return Raised(_no_member(source, view.ranks))
        place = view.ranks.index(source)
        # A rank that passed None takes what comes. One that passed something must agree.
        given = [note or outcome.notes[place] for note in outcome.notes]
        if len(set(given)) > 1:
            calls = [f"broadcast({what}, root={source})" for what in given]
            return Raised(mismatch(view.ranks, calls))
        return values.unpack(outcome.payloads[place], engine.pool.empty)

    return engine.submit(Pending(Operation(signature), procedure, needs=(source,)))


def _no_member(root: int, ranks: tuple[int, ...]) -> InvalidArgument:
    return InvalidArgument(f"root {root} is not a member; choose one of {ranks}")


def refuse(engine: Engine, name: str, error: InvalidArgument) -> None:
    """Take the turn of a call that this rank has refused, so that the others raise as well.

    Otherwise they would pair their call with this rank's next one.
    """
    pattern = meeting(f"{name} with a bad argument ({error})")
    engine.combine(pattern, NOTHING, NOTHING)._seen = True
