"""Puts a test's arrays where its rank computes, so that one test serves the host and the GPU."""

import importlib
import sys

import numpy as np


def library_of(comm):
    """CuPy, on a rank that has imported it and has a GPU."""
    return sys.modules["cupy"] if "cupy" in sys.modules and comm.device != "cpu" else np


def use_gpu(comm):
    importlib.import_module("cupy")
    return library_of(comm)


def is_on_gpu(value):
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_host(value):
    return value.get() if is_on_gpu(value) else value


def put(array, library):
    """No GPU has long doubles."""
    return array if array.dtype.char in "gG" else library.asarray(array)


def lay_out(array, layout):
    """The same values, lying in memory in another way."""
    library = sys.modules["cupy"] if is_on_gpu(array) else np
    if layout == "fortran" and array.ndim:
        return array.T.copy().T
    if layout == "strided":
        wide = library.zeros((*array.shape, 2), array.dtype)
        wide[..., 1] = array
        return wide[..., 1]
    if layout == "reversed" and array.ndim:
        return array[::-1].copy()[::-1]
    if layout == "swapped" and array.dtype.kind in "iufc" and library is np:
        return array.astype(array.dtype.newbyteorder())
    if layout == "misaligned" and library is np:
        moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
        moved[...] = array
        return moved
    return array.copy()
