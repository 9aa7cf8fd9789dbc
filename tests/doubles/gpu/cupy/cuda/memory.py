import operator
import sys

from cupy import _blocks, _machine
from cupy.cuda.device import Device as _Device
from cupy.cuda.stream import _current_queue


class OutOfMemoryError(MemoryError):
    pass


class BaseMemory:
    ptr = size = device_id = 0

    @property
    def device(self):
        return _Device(self.device_id)


class Memory(BaseMemory):
    _block = None

    def __init__(self, size):
        self.size, self.device_id = operator.index(size), _machine.current_device()
        limit = _pool.get_limit()
        if size > _machine.MEMORY_BYTES or (limit and _pool.used_bytes() + size > limit):
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        if size:
            self._block = _blocks.allocate(self.size, self.device_id, _current_queue())
            self.ptr = self._block.start

    def __del__(self, is_finalizing=sys.is_finalizing):
        if self._block is not None and not is_finalizing():
            self._block.free()


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        if device_id < 0:
            device_id = _blocks.find(ptr).device if ptr else _machine.current_device()
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        if not isinstance(mem, BaseMemory):
            raise TypeError(f"Argument 'mem' has incorrect type ({type(mem).__name__})")
        assert mem.ptr or not offset
        self.mem, self.ptr, self.device_id = mem, mem.ptr + operator.index(offset), mem.device_id

    @property
    def device(self):
        return _Device(self.device_id)

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        assert self.ptr or not offset
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    __radd__ = __add__

    def __sub__(self, offset):
        return self + -offset


def alloc(size):
    return MemoryPointer(Memory(size), 0)


class MemoryPool:
    """Each method is about the current device."""

    def __init__(self):
        self._limits = {}

    def used_bytes(self):
        return sum(block.size for block in _blocks.of_device(_machine.current_device()))

    def total_bytes(self):
        return sum(block.capacity for block in _blocks.of_device(_machine.current_device()))

    def free_all_blocks(self, stream=None):
        """It keeps none."""

    def get_limit(self):
        return self._limits.get(_machine.current_device(), 0)

    def set_limit(self, size=None):
        self._limits[_machine.current_device()] = size or 0


_pool = MemoryPool()
