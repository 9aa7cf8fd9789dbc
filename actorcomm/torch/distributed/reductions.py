"""torch's calls that combine tensors, and its reduce ops in terms of the engine's."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.comm.operation import Operation
from actorcomm.errors import Mismatch
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.distributed.delivery import delivering
from actorcomm.torch.distributed.errors import Refused
from actorcomm.torch.distributed.moves import member_at
from actorcomm.torch.distributed.tensors import (
    fill,
    flat,
    joined,
    numbers_of,
    require_one_each,
    require_room,
)

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}
_NOT_FOR = {"mean": "biu", "min": "c", "max": "c"}  # kinds of dtype
_BITWISE = {ReduceOp.BAND: operator.and_, ReduceOp.BOR: operator.or_, ReduceOp.BXOR: operator.xor}


class _Rule(NamedTuple):
    """How a reduce op is carried out."""

    given: Array  # flat
    op: str | None  # None where the engine has none, and only collects all ranks' values
    conclude: Callable[[Any], Array] | None = None

    def fill(self, target: Array, result: Any) -> None:
        if result is not None:
            fill(target, result if self.conclude is None else self.conclude(result))


def all_reduce(comm: Communicator, tensor: Any, reduce_op: Any) -> Operation[Any]:
    if tensor.is_sparse:
        return _all_reduce_sparse(comm, tensor, reduce_op)
    target = numbers_of(tensor, is_output=True)
    given, op, conclude = rule = _rule_for(reduce_op, flat(target), comm.size)
    if op is None:
        return delivering(comm.all_gather(given), partial(rule.fill, target))
    if conclude is None and target.flags.c_contiguous:
        return comm.all_reduce(given, op, out=given)
    return delivering(comm.all_reduce(given, op), partial(rule.fill, target))


def reduce(comm: Communicator, tensor: Any, root: int, reduce_op: Any) -> Operation[Any]:
    taker = member_at(comm, root)
    target = numbers_of(tensor, is_output=taker == comm.rank)
    given, op, _ = rule = _rule_for(reduce_op, flat(target), comm.size)
    operation = comm.gather(given, taker) if op is None else comm.reduce(given, taker, op)
    return delivering(operation, partial(rule.fill, target))


def reduce_scatter_single(
    comm: Communicator, output: Any, tensor: Any, reduce_op: Any
) -> Operation[Any]:
    target, whole = numbers_of(output, is_output=True), flat(numbers_of(tensor))
    require_room("the input", whole, comm.size * target.size, target)
    return _reduce_scatter(comm, target, whole, [target.size] * comm.size, reduce_op)


def reduce_scatter(
    comm: Communicator, output: Any, tensors: Sequence[Any], reduce_op: Any
) -> Operation[Any]:
    require_one_each("the list of inputs", tensors, comm.size)
    target, parts = numbers_of(output, is_output=True), [*map(numbers_of, tensors)]
    for place, part in enumerate(parts):
        size = target.size if place == comm.index else part.size
        require_room(f"input {place}", part, size, target)
    return _reduce_scatter(comm, target, joined(parts), [each.size for each in parts], reduce_op)


def _reduce_scatter(
    comm: Communicator, target: Array, whole: Array, sizes: Sequence[int], reduce_op: Any
) -> Operation[Any]:
    given, op, _ = rule = _rule_for(reduce_op, whole, comm.size)
    shares = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    if op is None:
        parts = [given[share] for share in shares]
        return delivering(comm.all_to_all(parts), partial(rule.fill, target))
    if len(set(sizes)) == 1:
        return delivering(comm.reduce_scatter(given, op), partial(rule.fill, target))
    own = shares[comm.index]
    return delivering(comm.all_reduce(given, op), lambda total: rule.fill(target, total[own]))


def _rule_for(reduce_op: Any, values: Array, ranks: int) -> _Rule:
    code, kind = reduce_op.op, values.dtype.kind
    op = _OPS.get(code)
    if op is not None and kind not in _NOT_FOR.get(op, ""):
        return _Rule(values, op)
    if op == "mean" and kind in "iu":
        return _Rule(values, "sum", partial(_divide_towards_zero, ranks))
    if code in _BITWISE and kind in "biu":
        return _Rule(values, None, partial(fold, _BITWISE[code]))
    if code == ReduceOp.PREMUL_SUM and kind not in "biu":
        scaled = sides.convert(values * float(reduce_op.factor), values.dtype)
        return _Rule(scaled, "sum", lambda total: total)
    raise Refused(f"ReduceOp.{code.name} has no meaning for {values.dtype}; choose another op")


def _divide_towards_zero(divisor: int, total: Array) -> Array:
    """As NCCL averages integers. The divisor may not fit their type."""
    wide = total if total.itemsize == 8 else total.astype("int64")
    quotient: Array = wide // divisor + ((wide < 0) & (wide % divisor != 0))
    return quotient


def _all_reduce_sparse(comm: Communicator, tensor: Any, reduce_op: Any) -> Operation[Any]:
    """By torch's own sum, which takes any number of sparse axes and any type."""
    if reduce_op.op != ReduceOp.SUM:
        raise Refused(f"a sparse tensor takes only ReduceOp.SUM; got {reduce_op.op.name}")
    own, shape = tensor.detach().coalesce().cpu(), tuple(tensor.shape)
    form = f"{own.dtype} {shape} with {own.sparse_dim()} sparse axes"

    def deliver(gathered: list[tuple[str, Any, Any]]) -> None:
        forms, indices, values = zip(*gathered, strict=True)
        if len(set(forms)) > 1:
            raise Mismatch(f"the ranks' sparse tensors differ: {'; '.join(forms)}")
        every = torch.cat(indices, 1), torch.cat(values)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(*every, shape, check_invariants=False).coalesce())

    return delivering(comm.all_gather_list((form, own.indices(), own.values())), deliver)
