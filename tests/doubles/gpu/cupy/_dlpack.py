"""DLPack between the doubles. No real library accepts this capsule, as none could read it."""

from dataclasses import dataclass

import cupy
from cupy import _queues
from cupy.cuda.memory import MemoryPointer, UnownedMemory
from cupy.cuda.stream import get_current_stream

CUDA = 2
_UNORDERED = -1


@dataclass
class Capsule:
    array: object


def export(array, producer, consumer):
    """The consumer's stream waits for what the producer's has been given so far."""
    if consumer != _UNORDERED:
        device = array.data.device_id
        _queues.find(consumer or 0, device).follow(_queues.find(producer, device).mark())
    return Capsule(array)


def from_dlpack(array, *, device=None, copy=None):
    kind, index = array.__dlpack_device__()
    if kind != CUDA:
        raise BufferError("CPU arrays cannot be directly imported to CuPy.")
    stream = get_current_stream(index).ptr or _queues.LEGACY
    with cupy.cuda.Device(index):
        source = array.__dlpack__(stream=stream, max_version=(1, 0)).array
    memory = UnownedMemory(source.data.ptr, source.nbytes, source, index)
    shared = cupy.ndarray(source.shape, source.dtype, MemoryPointer(memory, 0), source.strides)
    return shared.copy() if copy else shared
