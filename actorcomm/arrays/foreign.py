"""Other libraries' arrays as numpy views of the same memory, and results as their kind again."""

import sys
from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array, by_name, is_bfloat16
from actorcomm.errors import InvalidArgument


def is_tensor(value: object) -> bool:
    # Without torch among the modules there can be no tensor, so it is never imported here.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def view(value: Any, what: str) -> Array | None:
    """None unless it is a torch tensor, or has the DLPack or the buffer protocol."""
    try:
        if is_tensor(value):
            return _view_tensor(value)
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
        try:
            buffer = memoryview(value)
        except TypeError:
            return None
        return np.asarray(buffer)
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{what} is a {type(value).__name__} that numpy cannot view ({error}). It must be "
            "dense, in the host's memory, and of a bool, integer, float or complex type."
        ) from None


def _view_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    plain = tensor.detach().resolve_conj().resolve_neg()
    array: Array = (plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain).numpy()
    return array.view(by_name("bfloat16")) if plain.dtype is torch.bfloat16 else array


def is_lazy(value: Any) -> bool:
    """Whether `view` has to make a copy, through which nothing can be written."""
    return is_tensor(value) and bool(value.is_conj() or value.is_neg())


def as_tensor(array: Array) -> Any:
    """A process that has not imported torch gets the array itself."""
    if (torch := sys.modules.get("torch")) is None:
        return array
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
