import ctypes
import functools

from cupy import _blocks, _machine


class PinnedMemoryPointer:
    """Mixed into a ctypes array, which gives it the buffer protocol."""

    def size(self):
        return ctypes.sizeof(self)

    def __del__(self):
        self._block.free()


@functools.cache
def _pointer_type(size):
    return type("PinnedMemoryPointer", (PinnedMemoryPointer, ctypes.c_ubyte * size), {})


def alloc_pinned_memory(size):
    _machine.current_device()
    rounded = max(_blocks.ALIGNMENT, 1 << (size - 1).bit_length())  # as CuPy's pool does
    block = _blocks.allocate(rounded, _blocks.HOST, None)
    pointer = _pointer_type(rounded).from_buffer(block.bytes)
    pointer.ptr, pointer._block = block.start, block
    return pointer
