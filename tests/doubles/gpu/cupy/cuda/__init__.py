from cupy import _driver as driver
from cupy.cuda import compiler, runtime
from cupy.cuda.device import Device, get_device_id
from cupy.cuda.memory import Memory, MemoryPointer, UnownedMemory, alloc
from cupy.cuda.pinned_memory import alloc_pinned_memory
from cupy.cuda.stream import Event, Stream, get_current_stream


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
