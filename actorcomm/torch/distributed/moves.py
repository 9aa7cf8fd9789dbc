"""torch's calls that move tensors unchanged. Ranks here are places in the group."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from actorcomm.arrays.dtypes import Array
from actorcomm.comm.operation import Operation
from actorcomm.errors import Mismatch
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.distributed.delivery import delivering
from actorcomm.torch.distributed.errors import Refused
from actorcomm.torch.distributed.tensors import (
    bits_of,
    fill,
    fill_each,
    flat,
    require_one_each,
    require_room,
)


def member_at(comm: Communicator, place: int) -> int:
    if not 0 <= place < comm.size:
        raise Refused(f"this group has the ranks 0 to {comm.size - 1}; got {place}")
    return comm.members[place]


def barrier(comm: Communicator) -> Operation[Any]:
    return comm.barrier()


def broadcast(comm: Communicator, tensor: Any, root: int) -> Operation[Any]:
    giver = member_at(comm, root)
    array = bits_of(tensor, is_output=giver != comm.rank)
    deliver = _discard if giver == comm.rank else partial(fill, array)
    return delivering(comm.broadcast(flat(array), giver), deliver)


def all_gather(comm: Communicator, outputs: Sequence[Any], tensor: Any) -> Operation[Any]:
    require_one_each("the list of outputs", outputs, comm.size)
    own, targets = flat(bits_of(tensor)), [bits_of(each, is_output=True) for each in outputs]
    require_room("this rank's output", targets[comm.index], own.size, own)
    if all((each.size, each.dtype) == (own.size, own.dtype) for each in targets):
        return delivering(comm.all_gather(own), partial(fill_each, targets))
    return delivering(comm.all_gather_list(own), partial(_fill_from_each, comm.members, targets))


def all_gather_single(comm: Communicator, output: Any, tensor: Any) -> Operation[Any]:
    own, target = flat(bits_of(tensor)), bits_of(output, is_output=True)
    require_room("the output", target, comm.size * own.size, own)
    return delivering(comm.all_gather(own), partial(fill, target))


def gather(comm: Communicator, outputs: Sequence[Any], tensor: Any, root: int) -> Operation[Any]:
    taker, own, targets = member_at(comm, root), flat(bits_of(tensor)), []
    if taker == comm.rank:
        require_one_each("the list of outputs", outputs, comm.size)
        targets = [bits_of(each, is_output=True) for each in outputs]
    for target in targets:
        require_room("each output", target, own.size, own)
    return delivering(comm.gather(own, taker), partial(fill_each, targets))


def scatter(comm: Communicator, output: Any, tensors: Sequence[Any], root: int) -> Operation[Any]:
    giver, target, parts = member_at(comm, root), bits_of(output, is_output=True), None
    if giver == comm.rank:
        require_one_each("the list of inputs", tensors, comm.size)
        parts = [flat(bits_of(each)) for each in tensors]
    return delivering(
        comm.scatter(parts, giver), lambda part: _fill_from_each([giver], [target], [part])
    )


def all_to_all(
    comm: Communicator, outputs: Sequence[Any], tensors: Sequence[Any]
) -> Operation[Any]:
    require_one_each("the list of outputs", outputs, comm.size)
    require_one_each("the list of inputs", tensors, comm.size)
    targets = [bits_of(each, is_output=True) for each in outputs]
    dealing = comm.all_to_all([flat(bits_of(each)) for each in tensors])
    return delivering(dealing, partial(_fill_from_each, comm.members, targets))


def all_to_all_single(
    comm: Communicator, output: Any, tensor: Any, taken: Sequence[int], given: Sequence[int]
) -> Operation[Any]:
    targets = _split("output", bits_of(output, is_output=True), taken, comm.size)
    parts = _split("input", bits_of(tensor), given, comm.size)
    dealing = comm.all_to_all([*map(flat, parts)])
    return delivering(dealing, partial(_fill_from_each, comm.members, targets))


def send(comm: Communicator, tensor: Any, to: int, tag: int) -> Operation[Any]:
    return comm.send(flat(bits_of(tensor)), member_at(comm, to), tag)


def recv(comm: Communicator, tensor: Any, source: int | None, tag: int) -> Operation[int]:
    """Its result is the sender's place."""
    target = bits_of(tensor, is_output=True)
    receipt = comm.recv(None if source is None else member_at(comm, source), tag)

    def deliver(data: Array) -> int:
        assert receipt.source is not None
        _fill_from_each([receipt.source], [target], [data])
        return comm.members.index(receipt.source)

    return delivering(receipt, deliver)


def _discard(result: object) -> None:
    pass


def _split(what: str, array: Array, rows: Sequence[int], ranks: int) -> list[Array]:
    """Along the first axis: into so many rows each, or without any, evenly."""
    if not array.ndim:
        raise Refused(f"the {what} needs an axis to be split along")
    length = array.shape[0]
    counts = list(rows) or [length // ranks] * ranks
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != length:
        how = f"into {counts}" if len(rows) else "evenly"
        raise Refused(f"the {what}'s {length} rows cannot be split {how} among {ranks} ranks")
    return [array[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _fill_from_each(
    givers: Sequence[int], targets: Sequence[Array], parts: Sequence[Array]
) -> None:
    """The engine lets a sender choose the size, so only the receiver can see that it is wrong."""
    for giver, target, part in zip(givers, targets, parts, strict=True):
        if part.size != target.size or part.dtype != target.dtype:
            raise Mismatch(
                f"rank {giver} sent {part.size} elements of {part.dtype}, and the tensor that "
                f"was to receive them has {target.size} of {target.dtype}"
            )
    fill_each(targets, parts)
