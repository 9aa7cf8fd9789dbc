"""Reductions whose results are compared with numpy's, for arrays on the host or on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

import actorcomm as ac
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.kernels import combine

KERNEL_ELEMENTS = 10_007  # no multiple of a vector's or a block's length
ALL_REDUCE_ELEMENTS = 1_000_003

Place = Callable[[Array], Any]  # puts an array on the device
Fetch = Callable[[Any], Array]


def check_kernels(place: Place, fetch: Fetch) -> None:
    for dtype in ("float32", "float16"):
        rows = _rows(3, KERNEL_ELEMENTS, dtype)
        target = place(np.zeros_like(rows[0]))
        combine(target, place(rows), "sum")
        if not np.array_equal(fetch(target), rows.sum(axis=0)):
            raise ac.ActorcommError(f"the kernel gave a wrong sum of {dtype}")


def check_all_reduce(comm: ac.Communicator, place: Place, fetch: Fetch) -> str | None:
    """The algorithm that ran. It returns only if the result is right on all ranks."""
    rows = _rows(comm.size, ALL_REDUCE_ELEMENTS, "float32")
    operation = comm.all_reduce(place(rows[comm.index]))
    if not np.array_equal(fetch(operation.wait()), rows.sum(axis=0)):
        raise ac.ActorcommError(f"an all-reduce gave rank {comm.rank} a wrong sum")
    comm.barrier().wait()
    return operation.algorithm


def _rows(count: int, length: int, dtype: str) -> Array:
    """Small whole numbers, whose sum is exact in any order."""
    return np.random.default_rng(0).integers(0, 100, (count, length), np.uint8).astype(dtype)
