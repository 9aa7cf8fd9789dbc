"""Tensors as the engine's arrays, through which results are written back.

Writing to an array needs none of the caller's state, such as its inference mode, so any thread can.
Only the order of the elements counts, as on Gloo, so ranks may differ in shapes and strides.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.dtypes import NAMES, Array
from actorcomm.errors import InvalidArgument
from actorcomm.torch.distributed.errors import Refused

_KNOWN = frozenset(getattr(torch, name) for name in NAMES if hasattr(torch, name))
_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numbers_of(tensor: Any, is_output: bool = False) -> Array:
    """A view of the tensor's memory, for arithmetic."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrapped(tensor)
    if tensor.layout is not torch.strided:
        raise Refused("only all_reduce takes a sparse tensor; call to_dense() first")
    if tensor.dtype not in _KNOWN:
        raise Refused(f"tensors of {tensor.dtype} cannot be reduced; convert them to a wider type")
    if tensor.is_conj() or tensor.is_neg():
        if is_output:
            raise Refused("a lazy conjugate or negation cannot take a result; clone() it first")
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_cpu:
        # numpy() forbids resizing a storage for good, which FSDP does. This one is an alias.
        tensor = from_dlpack(to_dlpack(tensor))
        if tensor.dtype is not torch.bfloat16:
            return tensor.numpy()  # type: ignore[no-any-return]
    try:
        array = foreign.view(tensor, "the tensor")
    except InvalidArgument as error:
        raise Refused(str(error)) from None
    assert array is not None
    return array


def bits_of(tensor: Any, is_output: bool = False) -> Array:
    """A view for moving only, which types such as float8 have too."""
    if tensor.dtype not in _KNOWN:
        tensor = tensor.detach().view(_OF_WIDTH[tensor.dtype.itemsize])
    return numbers_of(tensor, is_output)


def flat(array: Array) -> Array:
    """A view if the array is dense, and otherwise a copy."""
    dense = array if array.flags.c_contiguous else sides.convert(array)
    return dense if dense.ndim == 1 else dense.reshape(-1)


def fill(target: Array, result: Array) -> None:
    sides.copy(target, result.reshape(target.shape))


def fill_each(targets: Sequence[Array], results: Sequence[Array] | Array) -> None:
    for place, target in enumerate(targets):
        fill(target, results[place])


def joined(arrays: Sequence[Array]) -> Array:
    """A flat copy of them all, end to end."""
    first, start = arrays[0], 0
    whole = sides.empty((sum(each.size for each in arrays),), first.dtype, sides.on_gpu(first))
    for each in arrays:
        sides.copy(whole[start : start + each.size].reshape(each.shape), each)
        start += each.size
    return whole


def require_room(what: str, array: Array, size: int, like: Array) -> None:
    if array.size != size or array.dtype != like.dtype:
        raise Refused(
            f"{what} must have {size} elements of {like.dtype}; got {array.size} of {array.dtype}"
        )


def require_one_each(what: str, tensors: Sequence[Any], ranks: int) -> None:
    if len(tensors) != ranks:
        raise Refused(f"{what} must have {ranks} tensors, one for each rank; got {len(tensors)}")


def _unwrapped(tensor: Any) -> Any:
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Refused(
            f"a {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps, "
            "such as to_local() gives"
        )
    return tensor
