"""Other libraries' arrays as views of the same memory, and results as their kind again.

A view is numpy's on the host, and CuPy's on the GPU.
"""

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array, by_name, is_bfloat16
from actorcomm.errors import InvalidArgument

_DLPACK_GPUS = (2, 13)  # CUDA's own memory, and managed memory


def is_tensor(value: object) -> bool:
    # Without torch among the modules there can be no tensor, so it is never imported here.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupys(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def view(value: Any, what: str) -> Array | None:
    """None unless it is a torch tensor, or has the DLPack or the buffer protocol."""
    try:
        if is_tensor(value):
            return _view_tensor(value, what)
        if hasattr(value, "__dlpack__"):
            where, index = value.__dlpack_device__()
            if where in _DLPACK_GPUS:
                return _view_on_gpu(value, index, what)
            return np.from_dlpack(value)
        try:
            buffer = memoryview(value)
        except TypeError:
            return None
        return np.asarray(buffer)
    except InvalidArgument:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{what} is a {type(value).__name__} that numpy and CuPy cannot view ({error}). "
            "It must be dense, on the host or a GPU, and of a bool, integer, float or complex type."
        ) from None


def _view_tensor(tensor: Any, what: str) -> Array:
    torch = sys.modules["torch"]
    plain = tensor.detach().resolve_conj().resolve_neg()
    known = plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain
    array: Array = _view_on_gpu(known, known.device.index, what) if known.is_cuda else known.numpy()
    return array.view(by_name("bfloat16")) if plain.dtype is torch.bfloat16 else array


def _view_on_gpu(value: Any, index: int, what: str) -> Array:
    gpu = this_rank.require()
    if index != gpu.index:
        raise InvalidArgument(
            f"{what} is on cuda:{index}, and this rank's device is cuda:{gpu.index}. "
            "Put it on comm.device, or name its device in connect(device=...)."
        )
    if is_cupys(value):
        return value  # type: ignore[no-any-return]
    # torch exports only from its own current device. In a thread that has not chosen one, that
    # stays 0 whatever CuPy sets.
    torchs = sys.modules["torch"].cuda.device(index) if is_tensor(value) else nullcontext()
    with gpu.current(), torchs:  # DLPack orders CuPy's current stream after the array's own.
        array: Array = gpu.cupy.from_dlpack(value)
        return array


def is_lazy(value: Any) -> bool:
    """Whether `view` has to make a copy, through which nothing can be written."""
    return is_tensor(value) and bool(value.is_conj() or value.is_neg())


def as_tensor(array: Array) -> Any:
    """A process that has not loaded a torch that reaches the array gets the array itself."""
    torch, on_gpu = sys.modules.get("torch"), is_cupys(array)
    if torch is None or (on_gpu and not torch.cuda.is_available()):
        return array
    convert = torch.from_dlpack if on_gpu else torch.from_numpy
    if is_bfloat16(array.dtype):
        return convert(array.view(np.int16)).view(torch.bfloat16)
    return convert(array)
