import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from actorcomm.arrays import pool as pools
from actorcomm.arrays.dtypes import by_name

NBYTES = pools.POOLED_FROM_BYTES


@pytest.fixture
def pool():
    return pools.BufferPool()


def lease(pool, nbytes=NBYTES):
    return pool.empty((nbytes,), by_name("uint8"))


def memory_of(array):
    """The block behind a pooled array. Addresses prove nothing, since malloc reuses them too."""
    return weakref.ref(array.base.base.obj)


@pytest.mark.parametrize("name", ["bool", "bfloat16", "float32", "clongdouble"])
@pytest.mark.parametrize("shape", [(), (3, 0), (5,), (2, NBYTES)])
def test_an_array_has_the_shape_and_dtype_asked_for(pool, shape, name):
    array = pool.empty(shape, by_name(name))
    assert (array.shape, array.dtype) == (shape, by_name(name))
    assert (array.flags.writeable, array.flags.aligned, array.flags.c_contiguous) == (True,) * 3


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array[5:][::2],
        lambda array: array.view(np.int8).reshape(2, -1).T[0],
        lambda array: memoryview(array[1:]),
        lambda array: np.frombuffer(array, np.uint8),
        lambda array: np.from_dlpack(array),
    ],
    ids=["itself", "slice", "cast", "memoryview", "frombuffer", "dlpack"],
)
def test_memory_is_reused_only_when_no_view_is_left(pool, view):
    array = lease(pool)
    array[:] = 1
    memory, kept = memory_of(array), view(array)
    del array
    other = lease(pool)
    other[:] = 2
    assert np.all(np.asarray(kept) == 1)
    del kept
    assert memory_of(pool.empty((NBYTES // 4,), by_name("float32")))() is memory()


def test_only_a_block_of_the_same_size_is_reused(pool):
    small, large = memory_of(lease(pool)), memory_of(lease(pool, 2 * NBYTES))
    assert small() is not large()
    assert memory_of(lease(pool, 2 * NBYTES))() is large()
    assert memory_of(lease(pool))() is small()


def test_a_small_array_is_not_pooled(pool):
    assert lease(pool, NBYTES - 1).flags.owndata


@pytest.mark.parametrize(
    ("limit", "value"), [("IDLE_LIMIT_BLOCKS", 2), ("IDLE_LIMIT_BYTES", 2 * NBYTES)]
)
def test_past_a_limit_the_oldest_idle_memory_is_freed(monkeypatch, limit, value):
    monkeypatch.setattr(pools, limit, value)
    pool = pools.BufferPool()
    arrays = [lease(pool) for _ in range(4)]
    memories = list(map(memory_of, arrays))
    while arrays:
        del arrays[0]
    assert [memory() is not None for memory in memories] == [False, False, True, True]


def test_memory_is_freed_after_it_has_been_idle_for_a_while(pool, monkeypatch):
    now = 100.0
    monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda: now))
    used = lease(pool)
    old = memory_of(lease(pool))
    now += pools.IDLE_LIMIT_S
    recent = memory_of(lease(pool, 2 * NBYTES))
    now += 1
    pool.release_idle()
    assert (old() is None, recent() is None) == (True, False)
    pool.release_idle(older_than_s=0)
    assert (recent() is None, memory_of(used)() is None) == (True, False)
