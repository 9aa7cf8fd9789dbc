import ctypes

import numpy as np

from cupy import _blocks, _machine, _queues
from cupy._machine import CUDARuntimeError
from cupy.cuda.device import Device as _Device
from cupy.cuda.stream import _events

memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = range(4)
memcpyDefault = 4
is_hip = False


def driverGetVersion():
    return 12090 if _machine.installed() else 0


def runtimeGetVersion():
    return 12090


def getDeviceCount():
    return len(_machine.visible())


def getDevice():
    return _machine.current_device()


def setDevice(device):
    _machine.set_device(device)


def deviceSynchronize():
    _Device().synchronize()


def deviceGetPCIBusId(device):
    return _machine.bus_id(device)


def deviceCanAccessPeer(device, peerDevice):
    return int(_machine.checked(device) != _machine.checked(peerDevice))


def memGetInfo():
    return _Device().mem_info


def getDeviceProperties(device):
    bus = _machine.bus_number(device)
    return {
        "name": b"Test Double",
        "uuid": bytes([bus]) * 16,
        "totalGlobalMem": _machine.MEMORY_BYTES,
        "major": 9,
        "minor": 0,
        "multiProcessorCount": 4,
        "maxThreadsPerBlock": 1024,
        "warpSize": 32,
        "pciDomainID": 0,
        "pciBusID": bus,
        "pciDeviceID": 0,
    }


def eventQuery(event):
    if (found := _events.get(event)) is None:
        raise _machine.misuse(f"{event!r} is not a live event", _machine.INVALID_HANDLE)
    return 0 if found.done else _machine.NOT_READY


def memcpyAsync(dst, src, size, kind, stream):
    """As in CUDA, only pinned memory is read or written after the call has returned."""
    queue = _queues.find(stream)
    if not size:
        return
    (target, to_device, _), (source, from_device, _) = ends = _end(dst, size), _end(src, size)
    if kind not in (memcpyDefault, to_device + 2 * from_device):
        raise _machine.misuse(f"kind {kind} does not fit the pointers", _machine.INVALID_VALUE)
    if to_device != from_device:
        _machine.traffic["to_device" if to_device else "to_host"] += size
    to_pageable, from_pageable = (is_pageable for _, _, is_pageable in ends)
    staged = source.copy() if from_pageable else source
    work = queue.put(lambda: np.copyto(target, staged))
    if to_pageable:
        work.wait()


def _end(address, size):
    """The bytes, whether they are on a device, and whether they are pageable."""
    if not address:
        raise _machine.misuse("a copy was given a null pointer", _machine.INVALID_VALUE)
    if (block := _blocks.find(address)) is None:
        return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8), False, True
    return _blocks.span(address, size, block.device), block.device != _blocks.HOST, False
