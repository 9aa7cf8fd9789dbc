"""Brings dense arrays to the side of the bus that a route needs. On the host they are pinned."""

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.pool import BufferPool


def on_side(array: Array, gpu: bool) -> Array:
    if gpu or not sides.on_gpu(array):
        return sides.convert(array, array.dtype, gpu)
    staged = this_rank.require().pinned(array.shape, array.dtype)
    sides.copy(staged, array)
    return staged


def room_on_side(like: Array, gpu: bool, pool: BufferPool) -> Array:
    """For what will be copied to `like`."""
    if gpu:
        return sides.empty(like.shape, like.dtype, True)
    empty = this_rank.require().pinned if sides.on_gpu(like) else pool.empty
    return empty(like.shape, like.dtype)
