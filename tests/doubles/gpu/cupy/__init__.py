"""A strict stand-in for CuPy that needs no GPU. `tests.doubles.environment` puts it in place.

Streams are lazy: work runs only when somebody waits for it or polls an event behind it, so a
missing event gives stale data every time. Freed and fresh memory hold garbage.

For tests to read, `traffic` counts the bytes that have crossed "to_host" and "to_device".
"""

import numpy as _np

from cupy import _functions, cuda, linalg
from cupy._array import ndarray
from cupy._creation import (
    arange,
    array,
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    copyto,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from cupy._dlpack import from_dlpack
from cupy._functions import get_array_module, may_share_memory, shares_memory
from cupy._machine import traffic
from cupy._raw import RawKernel, RawModule

__version__ = "14.3.0"

_NUMPYS_OWN = """
    bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp float16 float32 float64 complex64
    complex128 dtype finfo iinfo issubdtype promote_types floating integer generic e pi inf nan
    newaxis
"""
globals().update({name: getattr(_np, name) for name in _NUMPYS_OWN.split()}, **_functions.BY_NAME)


def get_default_memory_pool():
    return cuda.memory._pool
